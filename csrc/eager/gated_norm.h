// The gated norm, as in torch_ops/_ops/norm/gated/op.py and gated_passes.py.
#pragma once

#include "norm.h"

namespace torch_ops::eager {

struct GatedNorm {
  enum Slot { kInput, kGate, kWeight };

  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    static const NativeOp backward_into("_gated_norm_backward_into", OnRefusal::kThrow);
    const Tensor &input = saved.tensors[0], &gate = saved.tensors[1], &weight = saved.tensors[2];
    const Tensor moments = contiguous(saved.tensors[3]);
    Slots found;
    for (int slot : {kInput, kGate})
      found[slot] = new_empty(input, input.sizes(), input.scalar_type());
    if (needs[kWeight]) found[kWeight] = Norm::like_parameter(weight);
    backward_into.with_workspace(input, Norm::workspace_for(input, moments, needs[kWeight]),
                                 grads[0], input, gate, Norm::packed(weight, input.dim()), moments,
                                 saved.values[0].toTupleRef().elements().asArrayRef(),
                                 found[kInput], found[kGate], found[kWeight]);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsGatedNormBackward", "_gated_norm", backward};
};

// (input, gate, normalized_shape, weight, eps, activation, gate_first, out_dtype, weight_offset)
inline Tensors gated_norm(PyObject* const* arguments) {
  static const NativeOp norm_into("_gated_norm_into", OnRefusal::kDecline);
  Slots operands{tensor_of(arguments[0]), {}, tensor_of(arguments[3])};
  const Tensor input = operands[Norm::kInput], gate = tensor_of(arguments[1]);
  const int64_t activation = is_text(arguments[5], "silu")      ? 1
                             : is_text(arguments[5], "sigmoid") ? 2
                                                                : 0;
  require(gate.defined() && gate.dtype() == input.dtype() && activation > 0 &&
          PyBool_Check(arguments[6]));
  const int64_t dims = match_shape(arguments[2], input, {});
  const Values options{dims, eps_of(arguments[4], input, false), real_of(arguments[8]), activation,
                       arguments[6] == Py_True};
  std::optional<at::ScalarType> result = dtype_of(arguments[7]);

  const pybind11::gil_scoped_release released;
  settle_dtypes(operands, false, result);
  const auto real = compute_dtype(input.scalar_type());
  const auto written = *result == input.scalar_type() ? *result : real;
  Tensor& weight = operands[Norm::kWeight];
  if (weight.defined() && weight.scalar_type() != written) weight = weight.to(real);
  const Slots in{input, gate, weight};
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, input.dim() - dims));
  const Tensor output = new_empty(input, input.sizes(), written);
  const Tensor moments = records_grad(in) ? new_empty(input, {1, rows}, real) : Tensor();
  require(norm_into(input, gate, Norm::packed(weight, input.dim()), options, output, moments) == 0);
  if (moments.defined()) {
    Node::attach(GatedNorm::kGradient, in, output,
                 {{input, gate, Norm::to_save(weight), moments}, {tuple_of(options)}});
  }
  return {written == *result ? output : output.to(*result)};
}

}  // namespace torch_ops::eager
