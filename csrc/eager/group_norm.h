// The group norm. The Python twins of this file are in torch_ops/_ops/norm/group/.
#pragma once

#include "norm_common.h"

namespace torch_ops::eager::group_norm {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.group_norm", input, num_groups, weight, bias,
                 eps, activation, out_dtype);
TORCH_OPS_RECORD(kOptions, "torch_ops._ops.norm.group.reference:Options", num_groups, eps, silu);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.norm.group.passes:INPUTS", input, weight, bias);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.norm.group.passes:Saved", input, weight, bias, statistics,
                 options);

// Returns the input's memory format. It declines one that is neither contiguous nor channels-last.
inline at::MemoryFormat format_of(const Tensor& input) {
  if (input.is_contiguous()) return at::MemoryFormat::Contiguous;
  const auto format =
      input.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
  require(input.is_contiguous(format));
  return format;
}

inline Tensor new_like(const Tensor& input, at::ScalarType dtype, at::MemoryFormat format) {
  return at::empty(input.sizes(), at::TensorOptions(input.device()).dtype(dtype), format);
}

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_group_norm_backward_into", OnRefusal::kThrow);
  const Tensor& input = saved.tensor(kSaved.input);
  const Tensor &weight = saved.tensor(kSaved.weight), &bias = saved.tensor(kSaved.bias);
  const auto format = format_of(input);
  const bool channels_last = format != at::MemoryFormat::Contiguous;
  Slots result;
  if (needs[kInputs.input]) result[kInputs.input] = new_like(input, input.scalar_type(), format);
  result[kInputs.weight] = new_grad(weight, needs[kInputs.weight]);
  result[kInputs.bias] = new_grad(bias, needs[kInputs.bias]);
  backward_into.with_workspace(input, 0, grads[0].contiguous(format), input, packed(weight),
                               packed(bias), contiguous(saved.tensor(kSaved.statistics)),
                               saved.tuple(kSaved.options), channels_last, result[kInputs.input],
                               result[kInputs.weight], result[kInputs.bias]);
  return result;
}

inline const Gradient kGradient{"TorchOpsGroupNormBackward",
                                "torch_ops._ops.norm.group.passes:GRADIENT", backward};

inline Tensors serve(Arguments arguments) {
  static const NativeOp norm_into("_group_norm_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  Tensor& weight = inputs[kInputs.weight] = tensor_of(arguments[kCall.weight]);
  Tensor& bias = inputs[kInputs.bias] = tensor_of(arguments[kCall.bias]);
  const int64_t groups = integer_of(arguments[kCall.num_groups]);
  const bool silu = is_text(arguments[kCall.activation], "silu");
  require(input.dim() > 1 && groups > 0 && groups <= input.size(1) &&
          (silu || arguments[kCall.activation] == Py_None));
  Fields options(kOptions.layout.size);
  options[kOptions.num_groups] = groups;
  options[kOptions.eps] = eps_of(arguments[kCall.eps], input, /*centered=*/true);
  options[kOptions.silu] = silu;
  const auto out_dtype = dtype_of(arguments[kCall.out_dtype]);
  const auto format = format_of(input);
  const bool channels_last = format != at::MemoryFormat::Contiguous;

  const pybind11::gil_scoped_release released;
  const auto [written, returned] =
      settle_dtypes(input, {}, weight, bias, /*centered=*/true, out_dtype);
  const Tensor output = new_like(input, written, format);
  const Tensor statistics =
      new_empty(input, {input.size(0), groups, 3}, compute_dtype(input.scalar_type()));
  norm_into.with_workspace(input, 0, input, packed(weight), packed(bias), options, channels_last,
                           output, statistics);
  if (records_grad(inputs)) {
    Saved saved(kSaved.layout);
    saved.tensor(kSaved.input) = input;
    saved.tensor(kSaved.weight) = to_save(weight);
    saved.tensor(kSaved.bias) = to_save(bias);
    saved.tensor(kSaved.statistics) = statistics;
    saved.value(kSaved.options) = tuple_of(options);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {written == returned ? output : output.to(returned)};
}

}  // namespace torch_ops::eager::group_norm
