// The dynamic schemes, as in torch_ops/_ops/quant/dynamic/passes.py.
#pragma once

#include "quant.h"

namespace torch_ops::eager {

// torch_ops/_ops/quant/dynamic/spec.py.
struct Spec {
  static constexpr std::string_view kTypes = "IiiiiiiIRrrbIb";
  enum {
    kGroupSize,
    kExponentBits,
    kScaleRule = 5,
    kScaling,
    kScaleDType,
    kMaxRange = 10,
    kTileRows = 12,
    kPerTensor
  };
  static constexpr int kMinMax = 3, kReciprocal = 0;
  c10::ArrayRef<IValue> fields;

  c10::ArrayRef<IValue> native() const { return fields.slice(0, kPerTensor); }

  bool passes_every_gradient() const {
    if (fields[kExponentBits].toInt() > 0) return fields[kMaxRange].toDouble() == INFINITY;
    return fields[kScaling].toInt() != kReciprocal && fields[kScaleRule].toInt() != kMinMax;
  }

  at::ScalarType dtype_of_scales(const Tensor& input) const {
    if (fields[kScaleDType].isNone() || input.scalar_type() == at::kDouble)
      return input.scalar_type();
    const int64_t number = fields[kScaleDType].toInt();
    return number == 0 ? at::kHalf : number == 1 ? at::kBFloat16 : at::kFloat;
  }

  // The whole tensor's range, if the scheme needs it and no `amax` stands for it.
  Tensor find_range(const Tensor& input, const Tensor& amax) const {
    static const NativeOp range_into("_range_into", OnRefusal::kThrow);
    if (!fields[kPerTensor].toBool() || amax.defined()) return {};
    const Tensor range = new_empty(input, 2, compute_dtype(input.scalar_type()));
    range_into.with_workspace(input, reduction_workspace(input, 1), input, range);
    return range;
  }
};

// The gradients from the input. Without a saved input, the incoming one passes unchanged.
struct Dynamic {
  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    static const NativeOp backward_into("_scheme_backward_into", OnRefusal::kThrow);
    const Tensor& input = saved.tensors[0];
    if (!input.defined()) return {grads[0]};
    const Tensor scale = contiguous(saved.tensors[1]), zero_point = contiguous(saved.tensors[2]);
    const Tensor amax = contiguous(saved.tensors[3]);
    const Spec spec{saved.values[1].toTupleRef().elements()};
    Slots found{empty_with_strides(input, saved.values[0])};
    for (int slot : {1, 2}) {
      if (needs[slot])
        found[slot] = new_empty(input, scale.sizes(), compute_dtype(input.scalar_type()));
    }
    backward_into(grads[0], input, spec.find_range(input, amax), amax, scale, zero_point,
                  spec.native(), found[0], found[1], found[2]);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsDynamicFakeQuantizeBackward",
                                      "_dynamic_fake_quantize", backward};
};

// (input, spec, scale, zero_point, found, amax). Unless `found` is None, the groups' scales and
// zero points follow the output. It says whether they have a last dimension that counts the groups.
inline Tensors dynamic(PyObject* const* arguments) {
  static const NativeOp scheme_into("_scheme_into", OnRefusal::kDecline);
  const Slots in{tensor_of(arguments[0]), tensor_of(arguments[2]), tensor_of(arguments[3])};
  const Tensor &input = in[0], &scale = in[1], &zero_point = in[2];
  const Tensor amax = tensor_of(arguments[5]);
  const Values fields = fields_of(arguments[1], Spec::kTypes);
  const Spec spec{fields};
  require(input.dim() > 0);
  const int64_t members = fields[Spec::kGroupSize].toOptional<int64_t>().value_or(input.size(-1));
  require(members > 0);

  const pybind11::gil_scoped_release released;
  Tensor found_scale, found_zero_point;
  if (arguments[4] != Py_None) {
    at::DimVector shape(input.sizes());
    shape.back() /= members;
    if (arguments[4] == Py_False) shape.pop_back();
    found_scale = new_empty(input, shape, spec.dtype_of_scales(input));
    found_zero_point = new_empty(input, shape, at::kInt);
  }
  const Tensor output = empty_like(input, input.scalar_type());
  const bool records = records_grad(in), keeps_nothing = spec.passes_every_gradient();
  const bool uses_mask = records && !keeps_nothing && !records_grad({scale, zero_point}) &&
                         fields[Spec::kScaleRule].toInt() != Spec::kMinMax &&
                         fields[Spec::kTileRows].isNone() && output.stride(-1) == 1 &&
                         members % 8 == 0;
  const Tensor mask = uses_mask ? Masked::allocate(input) : Tensor();
  scheme_into(input, spec.find_range(input, amax), amax, scale, zero_point, spec.native(), output,
              mask, found_scale, found_zero_point);

  if (uses_mask) {
    Masked::attach(input, output, mask);
  } else if (records) {
    Saved saved{{input, scale, zero_point, amax}, {tuple_of(output.strides()), tuple_of(fields)}};
    if (keeps_nothing) saved.tensors.assign(4, Tensor());
    Node::attach(Dynamic::kGradient, in, output, std::move(saved));
  }
  if (found_scale.defined()) return {output, found_scale, found_zero_point};
  return {output};
}

// (tensor, headroom, running, outliers), as `amax_of` in torch_ops/_ops/quant/dynamic/magnitudes.py.
inline Tensors amax(PyObject* const* arguments) {
  static const NativeOp amax_into("_amax_into", OnRefusal::kDecline);
  const Tensor input = tensor_of(arguments[0]);
  const int64_t headroom = integer_of(arguments[1]);
  const Tensor running = tensor_of(arguments[2]), outliers = tensor_of(arguments[3]);

  const pybind11::gil_scoped_release released;
  const Tensor found = new_empty(input, {}, compute_dtype(input.scalar_type()));
  for (const Tensor& state : {running, outliers}) {
    if (state.defined()) state.mutable_data_ptr();  // which ends copy-on-write
  }
  amax_into.with_workspace(input, reduction_workspace(input, 1), input, headroom, found, running,
                           outliers);
  return {found};
}

}  // namespace torch_ops::eager
