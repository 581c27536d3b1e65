// The gated activation. The Python twins of this file are in torch_ops/_ops/activation/.
#pragma once

#include "node.h"

namespace torch_ops::eager::act_and_mul {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.act_and_mul", input, up, activation,
                 gate_first);
TORCH_OPS_RECORD(kOptions, "torch_ops._ops.activation.reference:Options", activation, gate_first);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.activation.passes:INPUTS", input, up);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.activation.passes:Forward", input, up, options);
inline Constant kSilu{"torch_ops._ops.activation.reference:SILU"};
inline Constant kGelu{"torch_ops._ops.activation.reference:GELU"};
inline Constant kGeluTanh{"torch_ops._ops.activation.reference:GELU_TANH"};

// Returns one half of the last dimension. Only a native op sees this view, so it is made without
// the dispatcher and without autograd's bookkeeping.
inline Tensor half_of(const Tensor& whole, bool is_first) {
  at::DimVector sizes(whole.sizes());
  sizes.back() /= 2;
  const int64_t start = whole.storage_offset() + (is_first ? 0 : sizes.back() * whole.stride(-1));
  Tensor half = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(whole.storage()), whole.key_set(), whole.dtype());
  half.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), whole.strides(), start);
  return half;
}

inline std::pair<Tensor, Tensor> halves_of(const Tensor& whole, bool gate_first) {
  return {half_of(whole, gate_first), half_of(whole, !gate_first)};
}

// Allocates a tensor that has the strides of `like` if that is dense, and else is contiguous.
inline Tensor new_like(const Tensor& like) {
  const bool is_permuted = !like.is_contiguous() && like.is_non_overlapping_and_dense();
  return is_permuted ? empty_like(like, like.scalar_type())
                     : new_empty(like, like.sizes(), like.scalar_type());
}

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_act_and_mul_backward_into", OnRefusal::kThrow);
  const Tensor &input = saved.tensor(kSaved.input), &up = saved.tensor(kSaved.up);
  const auto options = saved.tuple(kSaved.options);
  const IValue& activation = options[kOptions.activation];
  Slots result;
  if (needs[kInputs.input]) result[kInputs.input] = new_like(input);
  if (needs[kInputs.up]) {
    // Memory peaks here, at the start of a transformer's backward pass.
    const bool is_reused = is_unshared(grads[0]) && grads[0].is_contiguous() && up.is_contiguous();
    result[kInputs.up] = is_reused ? grads[0] : new_like(up);
  }
  if (up.defined()) {
    backward_into(grads[0], input, up, activation, result[kInputs.input], result[kInputs.up]);
  } else if (needs[kInputs.input]) {
    const bool gate_first = options[kOptions.gate_first].toBool();
    const auto [gate, other] = halves_of(input, gate_first);
    const auto [grad_gate, grad_other] = halves_of(result[kInputs.input], gate_first);
    backward_into(grads[0], gate, other, activation, grad_gate, grad_other);
  }
  return result;
}

inline const Gradient kGradient{"TorchOpsActAndMulBackward",
                                "torch_ops._ops.activation.passes:GRADIENT", backward};

inline int64_t activation_of(PyObject* name) {
  if (is_text(name, "silu")) return *kSilu;
  if (is_text(name, "gelu")) return *kGelu;
  require(is_text(name, "gelu_tanh"));
  return *kGeluTanh;
}

inline Tensors serve(Arguments arguments) {
  static const NativeOp multiply_into("_act_and_mul_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  const Tensor& up = inputs[kInputs.up] = tensor_of(arguments[kCall.up]);
  require(up.defined() || (input.dim() > 0 && input.size(-1) % 2 == 0));
  const bool gate_first = up.defined() || bool_of(arguments[kCall.gate_first]);
  Fields options(kOptions.layout.size);
  options[kOptions.activation] = activation_of(arguments[kCall.activation]);
  options[kOptions.gate_first] = gate_first;

  const pybind11::gil_scoped_release released;
  const auto [gate, other] = up.defined() ? std::pair(input, up) : halves_of(input, gate_first);
  const Tensor output = new_like(gate);
  multiply_into(gate, other, options[kOptions.activation], output);
  if (records_grad(inputs)) {
    Saved saved(kSaved.layout);
    saved.tensor(kSaved.input) = input;
    saved.tensor(kSaved.up) = up;
    saved.value(kSaved.options) = tuple_of(options);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {output};
}

}  // namespace torch_ops::eager::act_and_mul
