// The arithmetic of static fake quantization, on the elements that a CUDA thread holds in
// registers.
#pragma once

#include "quant/static/qparams.h"

namespace torch_ops::cuda {

// The settings that all the qparams of a launch share, converted to the compute type.
template <class Real>
struct CodeRange {
  Real quant_min, quant_max;
  Rounding rounding;

  TORCH_OPS_HOST_DEVICE explicit CodeRange(const QParamTable& qparams)
      : quant_min(qparams.quant_min), quant_max(qparams.quant_max), rounding(qparams.rounding) {}
};

// One scale and its zero point, with the scale's reciprocal.
template <class Real>
struct Quantizer {
  Real scale, inverse_scale, zero_point;

  TORCH_OPS_DEVICE static Quantizer of(QParams<Real> qparams) {
    return {qparams.scale, 1 / qparams.scale, qparams.zero_point};
  }

  // Returns whether `divide` and `divide_finite` may be used. They need a float32 scale that is so
  // far from overflow and underflow that neither can change a code.
  TORCH_OPS_DEVICE bool can_divide() const {
    return std::is_same_v<Real, float> && fabs(scale) > 0x1p-60f && fabs(scale) < 0x1p60f;
  }

  // Returns value / scale, correctly rounded, if that is finite. These are the steps of CUDA's own
  // division, except that the reciprocal is computed once for many values. The estimate's excess is
  // subtracted, rather than its shortfall added, so that a quotient of -0 keeps its sign.
  TORCH_OPS_DEVICE Real divide_finite(Real value) const {
    const Real estimate = value * inverse_scale;
    return fma(-fma(estimate, scale, -value), inverse_scale, estimate);
  }

  // Returns value / scale where that may be infinite. The correction would turn an infinite
  // quotient into NaN, so the uncorrected estimate is returned in that case.
  TORCH_OPS_DEVICE Real divide(Real value) const {
    const Real corrected = divide_finite(value);
    return corrected == corrected ? corrected : value * inverse_scale;
  }
};

// The ordinary division, for float64 and for scales that are far from 1. It is not inlined, because
// it is long and rarely needed.
template <class Real>
__device__ __noinline__ Real divide_slowly(Real value, Real scale) {
  return value / scale;
}

// The codes of N values, before and after clipping. The two compare unequal where a value was
// clipped, and also where it is NaN.
template <class Real, int N>
struct Codes {
  Real unclamped[N], clamped[N];

  // `quantizers` holds either one quantizer for all the values, or one for each.
  template <class Values, int kQuantizers>
  TORCH_OPS_DEVICE Codes(const Values& x, const Quantizer<Real> (&quantizers)[kQuantizers],
                         const CodeRange<Real>& range) {
    const auto each = [&](auto code) {
#pragma unroll
      for (int i = 0; i < N; ++i) unclamped[i] = code(x[i], quantizers[i % kQuantizers]);
    };
    using By = const Quantizer<Real>&;
    if (range.rounding == Rounding::kTorch) {
      each([](Real value, By by) { return rint(value * by.inverse_scale) + by.zero_point; });
    } else if (range.rounding == Rounding::kFractional) {
      each([](Real value, By by) { return rint(fma(value, by.inverse_scale, by.zero_point)); });
    } else {
      bool can_divide = true;
#pragma unroll
      for (By by : quantizers) can_divide &= by.can_divide();
      if (can_divide) {
        each([](Real value, By by) { return by.divide(value); });
      } else {
        each([](Real value, By by) { return divide_slowly(value, by.scale); });
      }
      const bool ties_to_even = range.rounding == Rounding::kOnnx;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Real even = rint(unclamped[i]), tie = copysign(Real{0.5}, unclamped[i]);
        unclamped[i] = ties_to_even || unclamped[i] - even != tie ? even : unclamped[i] + tie;
        unclamped[i] += quantizers[i % kQuantizers].zero_point;
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      clamped[i] = min_nan(max_nan(unclamped[i], range.quant_min), range.quant_max);
    }
  }

  TORCH_OPS_DEVICE bool is_inside(int i) const { return clamped[i] == unclamped[i]; }

  // Returns the bits of the mask: bit i is set if value i was not clipped.
  TORCH_OPS_DEVICE uint32_t inside_bits() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (is_inside(i)) bits |= 1 << i;
    }
    return bits;
  }
};

}  // namespace torch_ops::cuda
