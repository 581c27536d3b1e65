// Fake quantization by a dynamic scheme. The Python twins of this file are in
// torch_ops/_ops/quant/dynamic/.
#pragma once

#include "quant.h"

namespace torch_ops::eager {

TORCH_OPS_PART_OF_RECORD(kSpec, "torch_ops._ops.quant.dynamic.spec:Spec", group_size, exponent_bits,
                         scale_rule, scaling, scale_dtype, max_range, tile_rows, per_tensor);
inline Constant kMinMaxRule{"torch_ops._ops.quant.dynamic.spec:MIN_MAX"};
inline Constant kReciprocalScaling{"torch_ops._ops.quant.dynamic.spec:RECIPROCAL"};

// The fields of a Python `Spec`, with those of its methods that the layer needs.
struct Spec {
  c10::ArrayRef<IValue> fields;

  // Returns the fields that the native ops take.
  c10::ArrayRef<IValue> native() const { return fields.slice(0, kSpec.per_tensor); }

  bool is_min_max() const { return fields[kSpec.scale_rule].toInt() == *kMinMaxRule; }

  bool passes_every_gradient() const {
    if (fields[kSpec.exponent_bits].toInt() > 0) {
      return fields[kSpec.max_range].toDouble() == INFINITY;
    }
    return fields[kSpec.scaling].toInt() != *kReciprocalScaling && !is_min_max();
  }

  at::ScalarType dtype_of_scales(const Tensor& input) const {
    const IValue& scale_dtype = fields[kSpec.scale_dtype];
    if (scale_dtype.isNone() || input.scalar_type() == at::kDouble) return input.scalar_type();
    const int64_t index = scale_dtype.toInt();  // into `SCALE_DTYPES` of spec.py
    return index == 0 ? at::kHalf : index == 1 ? at::kBFloat16 : at::kFloat;
  }

  // Returns the input's minimum and maximum, or an undefined tensor if the call does not need them.
  Tensor find_range(const Tensor& input, const Tensor& amax) const {
    static const NativeOp range_into("_range_into", OnRefusal::kThrow);
    if (!fields[kSpec.per_tensor].toBool() || amax.defined()) return {};
    const Tensor range = new_empty(input, 2, compute_dtype(input.scalar_type()));
    range_into.with_workspace(input, reduction_workspace(input, 1), input, range);
    return range;
  }
};

namespace dynamic {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.dynamic", input, spec, scale, zero_point,
                 qparams_have_group_dim, amax, importance);
// The `mask` stays undefined here, because a call that makes one uses the node of `masked`.
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.quant.dynamic.passes:Saved", mask, input, scale,
                 zero_point, amax, strides, spec);

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp backward_into("_scheme_backward_into", OnRefusal::kThrow);
  const Tensor& input = saved.tensor(kSaved.input);
  Slots result;
  if (!input.defined()) {  // The scheme passes every gradient through unchanged.
    result[kQuantInputs.input] = grads[0];
    return result;
  }
  const Tensor scale = contiguous(saved.tensor(kSaved.scale));
  const Tensor zero_point = contiguous(saved.tensor(kSaved.zero_point));
  const Tensor amax = contiguous(saved.tensor(kSaved.amax));
  const Spec spec{saved.tuple(kSaved.spec)};
  const auto real = compute_dtype(input.scalar_type());
  result[kQuantInputs.input] = empty_with_strides(input, saved.tuple(kSaved.strides));
  for (Position slot : {kQuantInputs.scale, kQuantInputs.zero_point}) {
    if (needs[slot]) result[slot] = new_empty(input, scale.sizes(), real);
  }
  backward_into(grads[0], input, spec.find_range(input, amax), amax, scale, zero_point,
                spec.native(), result[kQuantInputs.input], result[kQuantInputs.scale],
                result[kQuantInputs.zero_point]);
  return result;
}

inline const Gradient kGradient{"TorchOpsDynamicFakeQuantizeBackward",
                                "torch_ops._ops.quant.dynamic.passes:GRADIENT", backward};

inline Tensors serve(Arguments arguments) {
  static const NativeOp scheme_into("_scheme_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kQuantInputs.input] = tensor_of(arguments[kCall.input]);
  const Tensor& scale = inputs[kQuantInputs.scale] = tensor_of(arguments[kCall.scale]);
  const Tensor& zero_point = inputs[kQuantInputs.zero_point] =
      tensor_of(arguments[kCall.zero_point]);
  const Tensor amax = tensor_of(arguments[kCall.amax]);
  const Tensor importance = tensor_of(arguments[kCall.importance]);
  const Fields fields = fields_of(arguments[kCall.spec], kSpec.layout);
  const Spec spec{fields};
  require(input.dim() > 0);
  const int64_t group_size =
      fields[kSpec.group_size].toOptional<int64_t>().value_or(input.size(-1));
  require(group_size > 0);

  const pybind11::gil_scoped_release released;
  Tensor found_scale, found_zero_point;
  if (PyObject* have_group_dim = arguments[kCall.qparams_have_group_dim];
      have_group_dim != Py_None) {
    at::DimVector shape(input.sizes());
    shape.back() /= group_size;
    if (have_group_dim == Py_False) shape.pop_back();
    found_scale = new_empty(input, shape, spec.dtype_of_scales(input));
    found_zero_point = new_empty(input, shape, at::kInt);
  }
  const Tensor output = empty_like(input, input.scalar_type());
  const bool records = records_grad(inputs), saves_tensors = !spec.passes_every_gradient();
  const bool uses_mask = records && saves_tensors && !records_grad({scale, zero_point}) &&
                         !spec.is_min_max() && fields[kSpec.tile_rows].isNone() &&
                         output.stride(-1) == 1 && group_size % 8 == 0;
  const Tensor mask = uses_mask ? masked::new_mask(input) : Tensor();
  scheme_into(input, spec.find_range(input, amax), amax, scale, zero_point, importance,
              spec.native(), output, mask, found_scale, found_zero_point);

  if (uses_mask) {
    masked::attach(input, output, mask);
  } else if (records) {
    Saved saved(kSaved.layout);
    if (saves_tensors) {
      saved.tensor(kSaved.input) = input;
      saved.tensor(kSaved.scale) = scale;
      saved.tensor(kSaved.zero_point) = zero_point;
      saved.tensor(kSaved.amax) = amax;
    }
    saved.value(kSaved.strides) = tuple_of(output.strides());
    saved.value(kSaved.spec) = tuple_of(fields);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  if (found_scale.defined()) return {output, found_scale, found_zero_point};
  return {output};
}

}  // namespace dynamic

// The twin of `amax_of` in magnitudes.py.
namespace amax {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.amax", input, headroom, running, outliers);

inline Tensors serve(Arguments arguments) {
  static const NativeOp amax_into("_amax_into", OnRefusal::kDecline);
  const Tensor input = tensor_of(arguments[kCall.input]);
  const int64_t headroom = integer_of(arguments[kCall.headroom]);
  const Tensor running = tensor_of(arguments[kCall.running]);
  const Tensor outliers = tensor_of(arguments[kCall.outliers]);

  const pybind11::gil_scoped_release released;
  const Tensor result = new_empty(input, {}, compute_dtype(input.scalar_type()));
  for (const Tensor& state : {running, outliers}) {
    if (state.defined()) state.mutable_data_ptr();  // This ends copy-on-write.
  }
  amax_into.with_workspace(input, reduction_workspace(input, 1), input, headroom, result, running,
                           outliers);
  return {result};
}

}  // namespace amax

}  // namespace torch_ops::eager
