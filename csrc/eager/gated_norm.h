// The gated RMS norm. The Python twins of this file are in torch_ops/_ops/norm/gated/.
#pragma once

#include "norm_common.h"

namespace torch_ops::eager::gated_norm {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.gated_norm", input, gate, normalized_shape,
                 weight, eps, activation, gate_first, out_dtype, weight_offset);
TORCH_OPS_RECORD(kOptions, "torch_ops._ops.norm.options:GateOptions", dims, eps, weight_offset,
                 activation, gate_first);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.norm.gated.passes:INPUTS", input, gate, weight);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.norm.gated.passes:Saved", input, gate, weight, moments,
                 options);
inline Constant kSilu{"torch_ops._ops.norm.options:SILU"};
inline Constant kSigmoid{"torch_ops._ops.norm.options:SIGMOID"};

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_gated_norm_backward_into", OnRefusal::kThrow);
  const Tensor &input = saved.tensor(kSaved.input), &weight = saved.tensor(kSaved.weight);
  const Tensor moments = contiguous(saved.tensor(kSaved.moments));
  Slots result;
  result[kInputs.input] = new_empty(input, input.sizes(), input.scalar_type());
  result[kInputs.gate] = new_empty(input, input.sizes(), input.scalar_type());
  result[kInputs.weight] = new_grad(weight, needs[kInputs.weight]);
  backward_into.with_workspace(input, workspace_for(input, moments, needs[kInputs.weight]),
                               grads[0], input, saved.tensor(kSaved.gate),
                               packed(weight, input.dim()), moments, saved.tuple(kSaved.options),
                               result[kInputs.input], result[kInputs.gate], result[kInputs.weight]);
  return result;
}

inline const Gradient kGradient{"TorchOpsGatedNormBackward",
                                "torch_ops._ops.norm.gated.passes:GRADIENT", backward};

inline int64_t activation_of(PyObject* name) {
  if (is_text(name, "silu")) return *kSilu;
  require(is_text(name, "sigmoid"));
  return *kSigmoid;
}

inline Tensors serve(Arguments arguments) {
  static const NativeOp norm_into("_gated_norm_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  const Tensor& gate = inputs[kInputs.gate] = tensor_of(arguments[kCall.gate]);
  Tensor& weight = inputs[kInputs.weight] = tensor_of(arguments[kCall.weight]);
  require(gate.defined() && gate.dtype() == input.dtype());
  const int64_t dims = match_shape(arguments[kCall.normalized_shape], input, {});
  Fields options(kOptions.layout.size);
  options[kOptions.dims] = dims;
  options[kOptions.eps] = eps_of(arguments[kCall.eps], input, /*centered=*/false);
  options[kOptions.weight_offset] = real_of(arguments[kCall.weight_offset]);
  options[kOptions.activation] = activation_of(arguments[kCall.activation]);
  options[kOptions.gate_first] = bool_of(arguments[kCall.gate_first]);
  const auto out_dtype = dtype_of(arguments[kCall.out_dtype]);

  const pybind11::gil_scoped_release released;
  Tensor no_bias;
  const auto returned =
      settle_dtypes(input, {}, weight, no_bias, /*centered=*/false, out_dtype).returned;
  const auto real = compute_dtype(input.scalar_type());
  const auto written = returned == input.scalar_type() ? returned : real;
  if (weight.defined() && weight.scalar_type() != written) weight = weight.to(real);
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - dims));
  const Tensor output = new_empty(input, input.sizes(), written);
  const Tensor moments = records_grad(inputs) ? new_empty(input, {1, rows}, real) : Tensor();
  require(norm_into(input, gate, packed(weight, input.dim()), options, output, moments) == 0);
  if (moments.defined()) {
    Saved saved(kSaved.layout);
    saved.tensor(kSaved.input) = input;
    saved.tensor(kSaved.gate) = gate;
    saved.tensor(kSaved.weight) = to_save(weight);
    saved.tensor(kSaved.moments) = moments;
    saved.value(kSaved.options) = tuple_of(options);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {written == returned ? output : output.to(returned)};
}

}  // namespace torch_ops::eager::gated_norm
