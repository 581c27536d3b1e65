// The gated add without a norm. The Python twins of this file are in torch_ops/_ops/gated_add/.
#pragma once

#include "node.h"

namespace torch_ops::eager::gated_add {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.gated_add", input, gate, residual);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.gated_add.passes:INPUTS", input, gate, residual);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.gated_add.passes:Saved", input, gate);

// Returns the dtype of the sum. It declines operands whose dtypes do not go together.
inline at::ScalarType sum_dtype(const Tensor& input, const Tensor& gate, const Tensor& residual) {
  require(gate.defined() && residual.defined() && is_floating(residual.scalar_type()));
  const at::ScalarType own = input.scalar_type(), other = residual.scalar_type();
  require(gate.scalar_type() == own || gate.scalar_type() == at::kFloat);
  if (own == other) return own;
  require(compute_dtype(own) == other || compute_dtype(other) == own);
  return at::kFloat;
}

// Returns the input, or an undefined tensor if the backward pass can do without it. Only the gate's
// gradient needs the input's values, and otherwise any tensor of its shape and dtype will do.
inline Tensor input_to_save(const Tensor& input, const Tensor& gate, const Tensor& summed) {
  return gate.requires_grad() || input.dtype() != summed.dtype() ? input : Tensor();
}

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_gated_add_backward_into", OnRefusal::kThrow);
  const Tensor &grad = grads[0], &gate = saved.tensor(kSaved.gate);
  const Tensor& input = saved.tensor(kSaved.input).defined() ? saved.tensor(kSaved.input) : grad;
  Slots result;
  result[kInputs.residual] = grad;
  if (!needs[kInputs.input] && !needs[kInputs.gate]) return result;
  result[kInputs.input] = new_grad(input, needs[kInputs.input]);
  result[kInputs.gate] = new_grad(gate, needs[kInputs.gate]);
  backward_into.with_workspace(input, 0, grad, input, gate, result[kInputs.input],
                               result[kInputs.gate]);
  return result;
}

inline const Gradient kGradient{"TorchOpsGatedAddBackward",
                                "torch_ops._ops.gated_add.passes:GRADIENT", backward};

inline Tensors serve(Arguments arguments) {
  static const NativeOp add_into("_gated_add_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  const Tensor& gate = inputs[kInputs.gate] = tensor_of(arguments[kCall.gate]);
  const Tensor& residual = inputs[kInputs.residual] = tensor_of(arguments[kCall.residual]);
  const auto dtype = sum_dtype(input, gate, residual);

  const pybind11::gil_scoped_release released;
  const Tensor output = new_empty(input, input.sizes(), dtype);
  add_into(input, gate, residual, output);
  if (records_grad(inputs)) {
    Saved saved(kSaved.layout);
    saved.tensor(kSaved.input) = input_to_save(input, gate, output);
    saved.tensor(kSaved.gate) = gate;
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {output};
}

}  // namespace torch_ops::eager::gated_add
