// The qparams (scales and zero points) of static fake quantization: how kernels read them, and how
// each element finds its own.
#pragma once

#include "core/layout.h"

namespace torch_ops {

// The most dimensions that a layout may have once neighbouring ones have been merged. Torch's own
// CUDA kernels have the same limit.
constexpr int kMaxQuantDims = 25;

// How a value x becomes a code, given a scale s and a zero point z. `rne` rounds to the nearest
// integer, with ties to even. torch_ops/_ops/quant/static/options.py has the same numbers.
enum class Rounding {
  kTorch = 0,       // rne(x * (1/s)) + rne(z)
  kOnnx = 1,        // rne(x / s) + rne(z)
  kMegEngine = 2,   // round_half_away(x / s) + z
  kFractional = 3,  // rne(fma(x, 1/s, z))
};

// A flag in the device's memory. The kernels read it, so that the host never waits for its value.
struct Switch {
  // Points to the lowest byte of an integer of any width. A null pointer means "on".
  const uint8_t* low_byte;

  TORCH_OPS_HOST_DEVICE bool is_on() const { return !low_byte || *low_byte; }
};

// The scales or the zero points of a call. They are a tensor of any dtype, or a single number.
struct QParamTensor {
  const void* data;
  DType dtype;
  int bytes;  // the size of one element, or 0 if `number` stands in for the tensor
  double number;

  template <class T>
  TORCH_OPS_HOST_DEVICE T stored(int64_t offset) const {
    return static_cast<const T*>(data)[offset];
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE Real at(int64_t offset) const {
    if (bytes == 0) return number;
    switch (dtype) {
      case DType::kFloat16:
        return widen(stored<Half>(offset));
      case DType::kBFloat16:
        return widen(stored<BFloat16>(offset));
      case DType::kFloat32:
        return stored<float>(offset);
      case DType::kFloat64:
        return stored<double>(offset);
      case DType::kUInt8:
        return stored<uint8_t>(offset);
      case DType::kInt8:
        return stored<int8_t>(offset);
      case DType::kInt16:
        return stored<int16_t>(offset);
      case DType::kInt32:
        return stored<int32_t>(offset);
      case DType::kInt64:
        break;
    }
    return stored<int64_t>(offset);
  }
};

// One scale and its zero point. An element can take the value (q - zero_point) * scale for each
// code q in [quant_min, quant_max].
template <class Real>
struct QParams {
  Real scale, zero_point;
};

// The offset of a scale, and then that of its zero point.
using QParamOffsets = Offsets<2>;

// All the qparams of a call, and the settings that they share.
struct QParamTable {
  QParamTensor scale, zero_point;
  int64_t quant_min, quant_max;
  Rounding rounding;
  Switch enabled;  // while it is off, values and gradients pass through unchanged

  // Makes qparams of the stored values, and rounds the zero point if the convention asks for that.
  template <class Real>
  TORCH_OPS_HOST_DEVICE QParams<Real> of(Real stored_scale, Real stored_zero_point) const {
    const bool is_whole = rounding == Rounding::kTorch || rounding == Rounding::kOnnx;
    return {stored_scale, is_whole ? std::rint(stored_zero_point) : stored_zero_point};
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE QParams<Real> at(QParamOffsets offsets) const {
    return of(scale.at<Real>(offsets[0]), zero_point.at<Real>(offsets[1]));
  }
};

// Maps an element's number to the offsets of its qparams.
struct QParamMap {
  Layout<2, kMaxQuantDims> layout;

  // Describes a dimension whose last group is shorter than the others. Strides cannot express that,
  // so `layout` gives the dimension strides of zero, and `run_at` adds the group's offsets.
  struct Ragged {
    // The number of elements in one index of the dimension, its size, and the group size.
    Divider inner, size, group;
    QParamOffsets strides;  // from one group's qparams to the next group's
  };
  bool is_ragged = false;
  Ragged ragged;

  // Consecutive elements, from one to the next of which the qparams' offsets grow by `step()`.
  using Run = Layout<2, kMaxQuantDims>::Run;

  TORCH_OPS_HOST_DEVICE const QParamOffsets& step() const { return layout.strides(0); }
  // Returns whether the qparams stay the same along a dimension, by default the innermost.
  TORCH_OPS_HOST_DEVICE bool is_constant(int dim = 0) const {
    return layout.strides(dim)[0] == 0 && layout.strides(dim)[1] == 0;
  }

  // Returns the run that starts at the element with this number.
  TORCH_OPS_HOST_DEVICE Run run_at(int64_t index) const {
    Run run = layout.run_within(index);
    if (is_ragged) {
      const Divider::Result outer = ragged.inner.divide(index);
      const int64_t column = ragged.size.divide(outer.quotient).remainder;
      const Divider::Result group = ragged.group.divide(column);
      run.offsets.advance(group.quotient, ragged.strides);
      const int64_t columns =
          smaller(ragged.group.divisor() - group.remainder, ragged.size.divisor() - column);
      run.length = smaller(run.length, columns * ragged.inner.divisor() - outer.remainder);
    }
    return run;
  }

  // Returns the number of elements after which the qparams repeat, in a tensor of `count` elements.
  int64_t period(int64_t count) const {
    const int outermost = layout.rank() - 1;
    return !is_ragged && is_constant(outermost) ? count / layout.size(outermost) : count;
  }

  // Returns whether any `count` consecutive elements that start at a multiple of `count` share
  // their qparams.
  bool is_constant_over(int count) const {
    const auto fits = [&](const Divider& size) {
      return size.divisor() * ragged.inner.divisor() % count == 0;
    };
    if (is_ragged && !(fits(ragged.size) && fits(ragged.group))) return false;
    return is_constant() && (layout.rank() == 1 || layout.size(0) % count == 0);
  }
};

}  // namespace torch_ops
