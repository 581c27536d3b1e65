// The RMS norm with RoPE. The Python twins of this file are in torch_ops/_ops/norm/rope/.
#pragma once

#include "norm_common.h"
#include "rope.h"

namespace torch_ops::eager::rms_norm_rope {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.rms_norm_rope", input, cos, sin, dims, weight,
                 eps, weight_offset, interleaved, per_pair, out_dtype, normalized_shape);
TORCH_OPS_RECORD(kOptions, "torch_ops._ops.norm.options:RopeOptions", dims, eps, weight_offset,
                 interleaved, per_pair);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.norm.rope.passes:INPUTS", input, cos, sin, weight);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.norm.rope.passes:Saved", input, cos, sin, weight, moments,
                 options);

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_rms_norm_rope_backward_into", OnRefusal::kThrow);
  const Tensor &input = saved.tensor(kSaved.input), &weight = saved.tensor(kSaved.weight);
  const Tensor moments = contiguous(saved.tensor(kSaved.moments));
  Slots result;
  result[kInputs.input] = empty_like(input, input.scalar_type());
  result[kInputs.weight] = new_grad(weight, needs[kInputs.weight]);
  backward_into.with_workspace(input, workspace_for(input, moments, needs[kInputs.weight]),
                               grads[0], input, saved.tensor(kSaved.cos), saved.tensor(kSaved.sin),
                               packed(weight), moments, saved.tuple(kSaved.options),
                               result[kInputs.input], result[kInputs.weight]);
  return result;
}

inline const Gradient kGradient{"TorchOpsRmsNormRopeBackward",
                                "torch_ops._ops.norm.rope.passes:GRADIENT", backward};

inline Tensors serve(Arguments arguments) {
  static const NativeOp norm_into("_rms_norm_rope_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  Tensor& weight = inputs[kInputs.weight] = tensor_of(arguments[kCall.weight]);
  Tensor cos = tensor_of(arguments[kCall.cos]), sin = tensor_of(arguments[kCall.sin]);
  PyObject* shape = arguments[kCall.normalized_shape];
  const int64_t dims =
      shape == Py_None ? integer_of(arguments[kCall.dims]) : match_shape(shape, input, {});
  require((dims == 1 || dims == 2) && dims <= input.dim() &&
          (!weight.defined() || weight.dim() == dims));
  Fields options(kOptions.layout.size);
  options[kOptions.dims] = dims;
  options[kOptions.eps] = eps_of(arguments[kCall.eps], input, /*centered=*/false);
  options[kOptions.weight_offset] = real_of(arguments[kCall.weight_offset]);
  options[kOptions.interleaved] = bool_of(arguments[kCall.interleaved]);
  options[kOptions.per_pair] = bool_of(arguments[kCall.per_pair]);
  const auto dtype = rope::output_dtype(input, arguments[kCall.out_dtype]);

  const pybind11::gil_scoped_release released;
  Tensor no_bias;
  settle_dtypes(input, {}, weight, no_bias, /*centered=*/false, dtype);
  rope::settle_tables(input, cos, sin);
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - dims));
  const auto real = compute_dtype(input.scalar_type());
  const Tensor output = empty_like(input, dtype);
  const Tensor moments = records_grad(inputs) ? new_empty(input, {1, rows}, real) : Tensor();
  require(norm_into(input, cos, sin, packed(weight), options, output, moments) == 0);
  if (moments.defined()) {
    Saved saved(kSaved.layout);
    saved.tensor(kSaved.input) = input;
    saved.tensor(kSaved.cos) = cos;
    saved.tensor(kSaved.sin) = sin;
    saved.tensor(kSaved.weight) = to_save(weight);
    saved.tensor(kSaved.moments) = moments;
    saved.value(kSaved.options) = tuple_of(options);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {output};
}

}  // namespace torch_ops::eager::rms_norm_rope
