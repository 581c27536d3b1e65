// Qparams (a scale and a zero point), and how each element finds its own.
#pragma once

#include "core/layout.h"

namespace torch_ops {

// After merging. Torch's own CUDA kernels have the same limit.
constexpr int kMaxQuantDims = 25;

// How a value becomes a code. torch_ops/_ops/quant/static/options.py has the same numbers.
enum class Rounding {
  kTorch = 0,       // rne(x * (1/s)) + rne(z)
  kOnnx = 1,        // rne(x / s) + rne(z)
  kMegEngine = 2,   // round_half_away(x / s) + z
  kFractional = 3,  // rne(fma(x, 1/s, z))
};

// A flag that stays on the device, so that nothing has to wait for its value.
struct Switch {
  const uint8_t* low_byte;  // of an integer of any width, or null for "on"

  TORCH_OPS_HOST_DEVICE bool is_on() const { return !low_byte || *low_byte; }
};

// A scale or a zero point: a tensor of any dtype, or a number.
struct QParamTensor {
  const void* data;
  DType dtype;
  int bytes;  // of an element, or 0 for `number`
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

// The values that an element can take: (q - zero_point) * scale for each code q in range.
template <class Real>
struct QParams {
  Real scale, zero_point;
};

// Of the scale, then of the zero point.
using QParamOffsets = Offsets<2>;

struct QParamTable {
  QParamTensor scale, zero_point;
  int64_t quant_min, quant_max;
  Rounding rounding;
  Switch enabled;  // off, values and gradients pass unchanged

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

// Finds the qparams of the element with a given number.
struct QParamMap {
  Layout<2, kMaxQuantDims> layout;

  // A dimension whose last group is short, which strides cannot express. `layout` has it with
  // strides of zero.
  struct Ragged {
    Divider inner, size, group;  // `inner` counts the elements of one index
    QParamOffsets strides;       // from group to group
  };
  bool is_ragged = false;
  Ragged ragged;

  // Elements whose offsets go up by `step()`.
  using Run = Layout<2, kMaxQuantDims>::Run;

  TORCH_OPS_HOST_DEVICE const QParamOffsets& step() const { return layout.strides(0); }
  TORCH_OPS_HOST_DEVICE bool is_constant(int dim = 0) const {
    return layout.strides(dim)[0] == 0 && layout.strides(dim)[1] == 0;
  }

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

  // After how many of `count` elements the qparams start over.
  int64_t period(int64_t count) const {
    const int outermost = layout.rank() - 1;
    return !is_ragged && is_constant(outermost) ? count / layout.size(outermost) : count;
  }

  // Whether the qparams are the same within each aligned set of `count` elements.
  bool is_constant_over(int count) const {
    const auto fits = [&](const Divider& size) {
      return size.divisor() * ragged.inner.divisor() % count == 0;
    };
    if (is_ragged && !(fits(ragged.size) && fits(ragged.group))) return false;
    return is_constant() && (layout.rank() == 1 || layout.size(0) % count == 0);
  }
};

}  // namespace torch_ops
