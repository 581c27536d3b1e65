// The layer norm and the RMS norm, with or without a fused add. The Python twins of this file are
// op.py, passes.py, from_output.py and gated_add.py in torch_ops/_ops/norm/.
#pragma once

#include "gated_add.h"
#include "kept_columns.h"
#include "norm_common.h"

namespace torch_ops::eager::norm {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.norm", input, residual, normalized_shape,
                 weight, bias, eps, dim, out_dtype, weight_offset, save_output, gate, centered);
TORCH_OPS_RECORD(kOptions, "torch_ops._ops.norm.options:Options", dim, dims, eps, weight_offset,
                 centered, trailing);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.norm.passes:INPUTS", input, residual, weight, bias);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.norm.passes:Saved", normalized, weight, bias, moments,
                 options, narrow_term, narrow_is_bfloat16);

struct Options {
  c10::ArrayRef<IValue> fields;

  // Returns the fields that the native ops take.
  c10::ArrayRef<IValue> native() const { return fields.slice(0, kOptions.trailing); }

  // Allocates a tensor of the input's shape, with the strides that the norm's results have.
  Tensor new_like(const Tensor& input, at::ScalarType dtype) const {
    // Torch's rms_norm keeps channels-last, and no other format.
    const bool keeps_format = !fields[kOptions.trailing].toBool() ||
                              (!fields[kOptions.centered].toBool() && input.stride(-1) != 1 &&
                               input.suggest_memory_format() != at::MemoryFormat::Contiguous);
    return keeps_format ? empty_like(input, dtype) : new_empty(input, input.sizes(), dtype);
  }

  Tensor new_moments(const Tensor& input, int64_t rows) const {
    const int64_t per_row = 1 + fields[kOptions.centered].toBool();
    return new_empty(input, {per_row, rows}, compute_dtype(input.scalar_type()));
  }
};

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_norm_backward_into", OnRefusal::kThrow);
  const Tensor &input = saved.tensor(kSaved.normalized), &weight = saved.tensor(kSaved.weight);
  const Options options{saved.tuple(kSaved.options)};
  Slots result;
  Tensor grad_wide, grad_narrow;
  if (needs[kInputs.input] || needs[kInputs.residual]) {
    grad_wide = options.new_like(input, input.scalar_type());
  }
  result[kInputs.input] = result[kInputs.residual] = grad_wide;
  if (const IValue& term = saved.value(kSaved.narrow_term); !term.isNone() && needs[term.toInt()]) {
    const auto dtype = saved.value(kSaved.narrow_is_bfloat16).toBool() ? at::kBFloat16 : at::kHalf;
    result[term.toInt()] = grad_narrow = options.new_like(input, dtype);
  }
  result[kInputs.weight] = new_grad(weight, needs[kInputs.weight]);
  result[kInputs.bias] = new_grad(saved.tensor(kSaved.bias), needs[kInputs.bias]);

  const Tensor moments = contiguous(saved.tensor(kSaved.moments));
  const int64_t workspace =
      workspace_for(input, moments, needs[kInputs.weight] || needs[kInputs.bias]);
  backward_into.with_workspace(input, workspace, grads[0], grads.size() > 1 ? grads[1] : Tensor(),
                               input, packed(weight, input.dim()), moments, options.native(),
                               grad_wide, grad_narrow, result[kInputs.weight],
                               result[kInputs.bias]);
  return result;
}

inline const Gradient kGradient{"TorchOpsNormBackward", "torch_ops._ops.norm.passes:GRADIENT",
                                backward};

// Returns the output, and with a residual also the sum.
inline Tensors forward(const Slots& inputs, at::ScalarType dtype, Options options, int64_t rows) {
  static const NativeOp norm_into("_norm_into", OnRefusal::kDecline);
  const Tensor &input = inputs[kInputs.input], &residual = inputs[kInputs.residual];
  const Tensor &weight = inputs[kInputs.weight], &bias = inputs[kInputs.bias];
  const bool adds = residual.defined(), records = records_grad(inputs);
  // The native op takes the wider of the two terms first.
  const bool swaps = adds && residual.itemsize() > input.itemsize();
  const Tensor &wider = swaps ? residual : input, &addend = swaps ? input : residual;
  Tensors outputs{options.new_like(input, dtype)};
  const Tensor summed = adds ? options.new_like(input, wider.scalar_type()) : Tensor();
  const Tensor moments = records ? options.new_moments(input, rows) : Tensor();
  norm_into.with_workspace(input, 0, wider, addend, packed(weight, input.dim()),
                           packed(bias, input.dim()), options.native(), outputs[0], summed,
                           moments);
  if (adds) outputs.push_back(summed);
  if (!records) return outputs;

  Saved saved(kSaved.layout);
  saved.tensor(kSaved.normalized) = adds ? summed : input;
  saved.tensor(kSaved.weight) = to_save(weight);
  saved.tensor(kSaved.bias) = to_save(bias);
  saved.tensor(kSaved.moments) = moments;
  saved.value(kSaved.options) = tuple_of(options.fields);
  const bool is_narrow = adds && addend.dtype() != wider.dtype();
  if (is_narrow) {
    saved.value(kSaved.narrow_term) = int64_t(swaps ? kInputs.input : kInputs.residual);
  }
  saved.value(kSaved.narrow_is_bfloat16) = is_narrow && addend.scalar_type() == at::kBFloat16;
  const bool sum_needs_grad = adds && (requires_grad(input) || requires_grad(residual));
  Node::attach(kGradient, inputs, {outputs.data(), 1u + sum_needs_grad}, std::move(saved));
  return outputs;
}

// The passes of a norm that saves its output for the backward pass, and not its input.
namespace from_output {

TORCH_OPS_RECORD(kInputs, "torch_ops._ops.norm.from_output:INPUTS", input, weight, bias);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.norm.from_output:Saved", output, weight, bias, moments,
                 slots, kept, anchor, options);
inline Constant kWidest{"torch_ops._ops.norm.from_output:WIDEST"};

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_norm_backward_from_output_into", OnRefusal::kThrow);
  require(grads.size() == 1 || !grads[1].defined());  // Python adds a gradient of the anchor.
  const Tensor& output = saved.tensor(kSaved.output);
  const Tensor &weight = saved.tensor(kSaved.weight), &bias = saved.tensor(kSaved.bias);
  const Tensor moments = contiguous(saved.tensor(kSaved.moments));
  const Options options{saved.tuple(kSaved.options)};
  Slots result;
  if (needs[kInputs.input]) {
    const auto dtype = output.scalar_type();
    const bool is_wide_enough = saved.tensor(kSaved.anchor).itemsize() <= output.itemsize();
    result[kInputs.input] = options.new_like(output, is_wide_enough ? dtype : compute_dtype(dtype));
  }
  result[kInputs.weight] = new_grad(weight, needs[kInputs.weight]);
  result[kInputs.bias] = new_grad(bias, needs[kInputs.bias]);
  const int64_t workspace =
      workspace_for(output, moments, needs[kInputs.weight] || needs[kInputs.bias]);
  backward_into.with_workspace(output, workspace, grads[0], output, packed(weight), packed(bias),
                               moments, contiguous(saved.tensor(kSaved.slots)),
                               contiguous(saved.tensor(kSaved.kept)), options.native(),
                               result[kInputs.input], result[kInputs.weight], result[kInputs.bias]);
  return result;
}

// Keeps `kept` from being shrunk while the backward pass reads it. Autograd runs a backward pass on
// the stream of its forward pass, so the current stream is the one that knows the tensor.
inline void hold_kept(const Saved& saved) {
  const Tensor& kept = saved.tensor(kSaved.kept);
  if (kept.is_cuda()) Untrimmed::on_current_stream(kept).hold(kept);
}

inline const Gradient kGradient{"TorchOpsNormFromOutputBackward",
                                "torch_ops._ops.norm.from_output:GRADIENT", backward, hold_kept};

// Returns the output, or an undefined tensor if the call has to save its input or saves nothing.
inline Tensor forward(const Tensor& input, const Tensor& own_weight, const Tensor& own_bias,
                      at::ScalarType dtype, Options options, int64_t rows, bool trims_later) {
  static const NativeOp norm_into("_norm_into", OnRefusal::kDecline),
      keep_columns_into("_keep_columns_into", OnRefusal::kDecline);
  Slots inputs;
  inputs[kInputs.input] = input;
  Tensor& weight = inputs[kInputs.weight] = own_weight;
  Tensor& bias = inputs[kInputs.bias] = own_bias;
  const int64_t width = input.numel() / rows, dims = options.fields[kOptions.dims].toInt();
  const auto broadcasts = [&](const Tensor& tensor) {
    return tensor.defined() && tensor.dim() > dims;
  };
  if (!records_grad(inputs) || broadcasts(weight) || broadcasts(bias) || width > *kWidest)
    return {};

  // The backward pass must undo the values that this pass applies, even if someone then writes to
  // the parameters through `.data`. The copies are also aligned and contiguous.
  for (Tensor* parameter : {&weight, &bias}) {
    if (parameter->defined()) *parameter = parameter->clone(at::MemoryFormat::Contiguous);
  }
  const Tensor moments = options.new_moments(input, rows);
  const Tensor slots = new_empty(input, width, at::kInt);
  const Tensor outputs[] = {
      options.new_like(input, dtype),
      at::empty_strided(input.sizes(), at::DimVector(input.dim(), 0), input.options())};
  const auto& [output, anchor] = outputs;
  norm_into.with_workspace(input, 0, input, Tensor(), weight, bias, options.native(), output,
                           Tensor(), moments);
  const auto keep_columns = [&](int64_t columns) {
    const Tensor kept = new_empty(input, {rows, columns}, dtype);
    keep_columns_into(input, weight, bias, moments, options.native(), slots, kept);
    return kept;
  };
  // The CPU pays for each fresh page that it touches, so it first tries a sixteenth of the columns.
  Tensor kept = keep_columns(input.is_cpu() ? std::min(width, width / 16 + 8) : width);
  if (input.is_cpu()) {
    const int64_t count = count_kept(slots);
    kept = used_part(count > kept.size(1) ? keep_columns(count) : kept, count);
  } else if (trims_later) {
    Untrimmed::on_current_stream(input).add(kept, slots);
  }

  Saved saved(kSaved.layout);
  saved.tensor(kSaved.output) = output;
  saved.tensor(kSaved.weight) = weight;
  saved.tensor(kSaved.bias) = bias;
  saved.tensor(kSaved.moments) = moments;
  saved.tensor(kSaved.slots) = slots;
  saved.tensor(kSaved.kept) = kept;
  saved.tensor(kSaved.anchor) = anchor;
  saved.value(kSaved.options) = tuple_of(options.fields);
  Node::attach(kGradient, inputs, {outputs, 1u + requires_grad(input)}, std::move(saved));
  return output;
}

}  // namespace from_output

// The passes of a norm whose fused add has a gate.
namespace with_gate {

TORCH_OPS_RECORD(kInputs, "torch_ops._ops.norm.gated_add:INPUTS", input, gate, residual, weight,
                 bias);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.norm.gated_add:Saved", input, gate, summed, weight, bias,
                 moments, options);

// The native ops of this fusion normalize the last dimensions, and so take no `dim`.
inline c10::ArrayRef<IValue> native_fields(Options options) {
  return options.native().slice(kOptions.dims);
}

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_gated_add_norm_backward_into", OnRefusal::kThrow);
  require(needs[kInputs.input] || needs[kInputs.gate]);  // Otherwise the plain pass does less work.
  const Tensor &summed = saved.tensor(kSaved.summed), &gate = saved.tensor(kSaved.gate);
  const Tensor& input = saved.tensor(kSaved.input).defined() ? saved.tensor(kSaved.input) : summed;
  const Tensor& weight = saved.tensor(kSaved.weight);
  const Tensor moments = contiguous(saved.tensor(kSaved.moments));
  const Options options{saved.tuple(kSaved.options)};
  Slots result;
  result[kInputs.input] = options.new_like(summed, input.scalar_type());
  result[kInputs.residual] = options.new_like(summed, summed.scalar_type());
  result[kInputs.gate] = new_grad(gate, needs[kInputs.gate]);
  result[kInputs.weight] = new_grad(weight, needs[kInputs.weight]);
  result[kInputs.bias] = new_grad(saved.tensor(kSaved.bias), needs[kInputs.bias]);
  const bool sums = needs[kInputs.gate] || needs[kInputs.weight] || needs[kInputs.bias];
  backward_into.with_workspace(
      input, workspace_for(input, moments, sums), grads[0], grads.size() > 1 ? grads[1] : Tensor(),
      input, packed(gate, input.dim()), summed, packed(weight, input.dim()), moments,
      native_fields(options), result[kInputs.input], result[kInputs.residual], result[kInputs.gate],
      result[kInputs.weight], result[kInputs.bias]);
  return result;
}

inline const Gradient kGradient{"TorchOpsGatedAddNormBackward",
                                "torch_ops._ops.norm.gated_add:GRADIENT", backward};

// Returns the output and the sum. `plain` holds the inputs of the same norm without the gate. A
// call whose gate or residual has to be cast or expanded first is left to Python.
inline Tensors forward(const Slots& plain, const Tensor& gate, at::ScalarType dtype,
                       Options options, int64_t rows) {
  static const NativeOp norm_into("_gated_add_norm_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = plain[norm::kInputs.input];
  const Tensor& residual = inputs[kInputs.residual] = plain[norm::kInputs.residual];
  const Tensor& weight = inputs[kInputs.weight] = plain[norm::kInputs.weight];
  const Tensor& bias = inputs[kInputs.bias] = plain[norm::kInputs.bias];
  inputs[kInputs.gate] = gate;
  const auto sum_dtype = gated_add::sum_dtype(input, gate, residual);
  const int64_t rank = input.dim(), dims = options.fields[kOptions.dims].toInt();
  const int64_t dim = options.fields[kOptions.dim].toInt();
  require(residual.scalar_type() == sum_dtype && gate.itemsize() >= input.itemsize() &&
          (dim == -dims || dim == rank - dims) && (gate.dim() == dims || gate.dim() == rank) &&
          gate.sizes().slice(gate.dim() - dims) == input.sizes().slice(rank - dims));

  const bool records = records_grad(inputs);
  const Tensors outputs{options.new_like(input, dtype), options.new_like(input, sum_dtype)};
  const Tensor& summed = outputs[1];
  const Tensor moments = records ? options.new_moments(input, rows) : Tensor();
  require(norm_into(input, packed(gate, rank), residual, packed(weight, rank), packed(bias, rank),
                    native_fields(options), outputs[0], summed, moments) == 0);
  if (!records) return outputs;

  Saved saved(kSaved.layout);
  saved.tensor(kSaved.input) = gated_add::input_to_save(input, gate, summed);
  saved.tensor(kSaved.gate) = gate;
  saved.tensor(kSaved.summed) = summed;
  saved.tensor(kSaved.weight) = to_save(weight);
  saved.tensor(kSaved.bias) = to_save(bias);
  saved.tensor(kSaved.moments) = moments;
  saved.value(kSaved.options) = tuple_of(options.fields);
  const bool sum_needs_grad =
      requires_grad(input) || requires_grad(gate) || requires_grad(residual);
  Node::attach(kGradient, inputs, {outputs.data(), 1u + sum_needs_grad}, std::move(saved));
  return outputs;
}

}  // namespace with_gate

inline Tensors serve(Arguments arguments) {
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  const Tensor& residual = inputs[kInputs.residual] = tensor_of(arguments[kCall.residual]);
  Tensor& weight = inputs[kInputs.weight] = tensor_of(arguments[kCall.weight]);
  Tensor& bias = inputs[kInputs.bias] = tensor_of(arguments[kCall.bias]);
  const Tensor gate = tensor_of(arguments[kCall.gate]);
  const bool centered = arguments[kCall.centered] == Py_True;
  std::optional<int64_t> first;
  if (arguments[kCall.dim] != Py_None) first = integer_of(arguments[kCall.dim]);
  if (first && *first < 0) *first += input.dim();
  const int64_t dims = match_shape(arguments[kCall.normalized_shape], input, first);
  const int64_t width =
      c10::multiply_integers(input.sizes().slice(first.value_or(input.dim() - dims), dims));
  Fields options(kOptions.layout.size);
  options[kOptions.dim] = first.value_or(-dims);
  options[kOptions.dims] = dims;
  options[kOptions.eps] = eps_of(arguments[kCall.eps], input, centered);
  options[kOptions.weight_offset] = real_of(arguments[kCall.weight_offset]);
  options[kOptions.centered] = centered;
  options[kOptions.trailing] = !first;
  const auto out_dtype = dtype_of(arguments[kCall.out_dtype]);
  const bool saves_output = bool_of(arguments[kCall.save_output]);
  const bool trims_later = saves_output && input.is_cuda() && may_trim_later();

  const pybind11::gil_scoped_release released;
  const auto [written, returned] =
      settle_dtypes(input, residual, weight, bias, centered, out_dtype);
  const int64_t rows = input.numel() / width;
  if (saves_output && written == returned) {
    const Tensor output =
        from_output::forward(input, weight, bias, written, {options}, rows, trims_later);
    if (output.defined()) return {output};
  }
  Tensors outputs = gate.defined() ? with_gate::forward(inputs, gate, written, {options}, rows)
                                   : forward(inputs, written, {options}, rows);
  if (written != returned) outputs[0] = outputs[0].to(returned);
  return outputs;
}

}  // namespace torch_ops::eager::norm
