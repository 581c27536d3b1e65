// The group norm, as in torch_ops/_ops/norm/group/op.py and passes.py.
#pragma once

#include "norm.h"

namespace torch_ops::eager {

struct GroupNorm {
  enum Slot { kInput, kWeight, kBias };

  // It declines an input that is dense in neither format.
  static at::MemoryFormat format_of(const Tensor& input) {
    if (input.is_contiguous()) return at::MemoryFormat::Contiguous;
    const auto format =
        input.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
    require(input.is_contiguous(format));
    return format;
  }

  static Tensor allocate(const Tensor& input, at::ScalarType dtype, at::MemoryFormat format) {
    return at::empty(input.sizes(), at::TensorOptions(input.device()).dtype(dtype), format);
  }

  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    static const NativeOp backward_into("_group_norm_backward_into", OnRefusal::kThrow);
    const Tensor &input = saved.tensors[0], &weight = saved.tensors[1], &bias = saved.tensors[2];
    const auto format = format_of(input);
    Slots found;
    if (needs[kInput]) found[kInput] = allocate(input, input.scalar_type(), format);
    if (needs[kWeight]) found[kWeight] = Norm::like_parameter(weight);
    if (needs[kBias]) found[kBias] = Norm::like_parameter(bias);
    backward_into.with_workspace(
        input, 0, grads[0].contiguous(format), input, Norm::packed(weight), Norm::packed(bias),
        contiguous(saved.tensors[3]), saved.values[0].toTupleRef().elements().asArrayRef(),
        format != at::MemoryFormat::Contiguous, found[kInput], found[kWeight], found[kBias]);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsGroupNormBackward", "_group_norm", backward};
};

// (input, num_groups, weight, bias, eps, activation, out_dtype)
inline Tensors group_norm(PyObject* const* arguments) {
  static const NativeOp norm_into("_group_norm_into", OnRefusal::kDecline);
  Slots operands{tensor_of(arguments[0]), {}, tensor_of(arguments[2]), tensor_of(arguments[3])};
  const Tensor input = operands[Norm::kInput];
  const int64_t groups = integer_of(arguments[1]);
  const bool silu = is_text(arguments[5], "silu");
  require(input.dim() > 1 && groups > 0 && groups <= input.size(1) &&
          (silu || arguments[5] == Py_None));
  const Values options{groups, eps_of(arguments[4], input, true), silu};
  std::optional<at::ScalarType> result = dtype_of(arguments[6]);
  const auto format = GroupNorm::format_of(input);

  const pybind11::gil_scoped_release released;
  const at::ScalarType written = settle_dtypes(operands, true, result);
  const Tensor &weight = operands[Norm::kWeight], &bias = operands[Norm::kBias];
  const Tensor output = GroupNorm::allocate(input, written, format);
  const Tensor statistics =
      new_empty(input, {input.size(0), groups, 3}, compute_dtype(input.scalar_type()));
  norm_into.with_workspace(input, 0, input, Norm::packed(weight), Norm::packed(bias), options,
                           format != at::MemoryFormat::Contiguous, output, statistics);
  if (const Slots in{input, weight, bias}; records_grad(in)) {
    Node::attach(
        GroupNorm::kGradient, in, output,
        {{input, Norm::to_save(weight), Norm::to_save(bias), statistics}, {tuple_of(options)}});
  }
  return {written == *result ? output : output.to(*result)};
}

}  // namespace torch_ops::eager
