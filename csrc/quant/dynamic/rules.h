// The rules that turn a group's range into its qparams.
//
// Each repeats, rounding by rounding, the library that defines it. torch_ops/_ops/quant/dynamic/scales.py says
// the same in torch primitives.
#pragma once

#include <cfloat>

#include "quant/dynamic/scheme.h"
#include "quant/dynamic/small_float.h"
#include "quant/static/segments.h"

namespace torch_ops {

template <class Real>
struct GroupQParams {
  Real scale, inverse_scale, zero_point;
  Real minimum = 0;                        // for Origin::kMinimum
  Real block_scale = 0, global_scale = 0;  // the two parts of `scale`, where it has two
};

// A Scheme for elements of type T, converted on the host to what the kernels compute with.
template <class T>
struct SchemeRules {
  using Real = Compute<T>;
  using QParams = GroupQParams<Real>;

  ScaleRule rule;
  DType scale_dtype;
  Real quant_min, quant_max, steps, inverse_steps, min_scale, min_range, max_range;
  SmallFloat<Real> elements;  // if they are floats
  // In torch, arithmetic between 16-bit operands of one dtype rounds to that dtype.
  bool rounds_products, rounds_codes;
  bool has_global_scale, packs_codes;
  // Compressed-tensors adds a zero point of 0, which turns -0 into 0. Adding -0 changes nothing.
  Real added_zero;
  // Added to an integer code, it leaves the stored bits lowest. Signed ones of 4 bits count from
  // -8.
  float code_offset;

  SchemeRules(const Scheme& scheme, DType dtype)
      : rule(scheme.rule),
        scale_dtype(scheme.scale_dtype),
        quant_min(scheme.format.quant_min),
        quant_max(scheme.format.quant_max),
        steps(scheme.traits()->steps),
        inverse_steps(1 / scheme.traits()->steps),
        min_scale(rounded_to<T>(scheme.min_scale)),
        min_range(rule == ScaleRule::kMinMax ? scheme.min_range : rounded_to<T>(scheme.min_range)),
        max_range(rounded_to<T>(scheme.max_range)),
        elements(scheme.format.exponent_bits, scheme.format.mantissa_bits),
        rounds_products(scale_dtype == dtype),
        rounds_codes(rounds_products &&
                     (scheme.zero_point_dtype == dtype || !is_floating(scheme.zero_point_dtype))),
        has_global_scale(scheme.traits()->has_global_scale),
        packs_codes(scheme.format.code_bits() == 4),
        added_zero(rule == ScaleRule::kGlobalDivisor ? 0.0 : -0.0),
        code_offset(0x1.8p23f + (packs_codes && quant_min < 0 ? 8 : 0)),
        inverse_global_steps_(1 / (kTopBlockScale * scheme.traits()->steps)),
        top_exponent_(bits_as<Bits<Real>>(steps) >> kMantissaBits),
        exponent_carry_(rule == ScaleRule::kPowerCeil ? kMantissaMask
                        : rule == ScaleRule::kPowerEven
                            ? (kMantissaMask + 1) >> (scheme.format.mantissa_bits + 1)
                            : 0) {}

  // `range` is the group's lowest and highest element, and `whole` the tensor's. A NaN in either
  // must reach the scale. For kSignedMax, both ends of `range` are the element that it goes by.
  template <class Variant>
  TORCH_OPS_HOST_DEVICE QParams qparams(Pair<Real> range, Pair<Real> whole) const {
    const auto largest = [](Pair<Real> ends) { return max_nan(-ends.first, ends.second); };
    if constexpr (Variant::kOrigin == Origin::kMinimum) {
      const Real scale = over_steps(max_nan(range.second - range.first, min_range));
      return {scale, 1 / scale, (steps + 1) / 2, range.first};
    } else if constexpr (Variant::kScaling == Scaling::kHalfUp) {
      return signed_max(range.first);
    } else if constexpr (Variant::kIsFloat && Variant::kScaling == Scaling::kReciprocal) {
      return has_global_scale ? under_factor(largest(range), largest(whole))
                              : power_of_two(std::fabs(largest(range)));
    } else {
      if (Variant::kIsFloat && has_global_scale)
        return under_divisor(largest(range), largest(whole));
      if (Variant::kOrigin != Origin::kZero && rule == ScaleRule::kAsymmetric) {
        return asymmetric(range);
      }
      return qparams_of(scale_for(largest(range)), 0);
    }
  }

  // What kMinMax adds to the gradient of a group's highest element, from that of the scale.
  TORCH_OPS_HOST_DEVICE Real through_range(Pair<Real> range, Real grad_scale) const {
    return range.second - range.first >= min_range ? grad_scale * inverse_steps : 0;
  }

  // Divides a range or a largest magnitude by `steps`, within the scheme's bounds.
  TORCH_OPS_HOST_DEVICE Real scale_for(Real span) const {
    const Real bounded = min_nan(max_nan(span, min_range), max_range);
    return max_nan(rounded_to<T>(over_steps(bounded)), min_scale);
  }

  // Rounds to `scale_dtype`. The inverse stays finite, so that zeros stay zeros.
  TORCH_OPS_HOST_DEVICE QParams qparams_of(Real scale, Real zero_point) const {
    scale = rounded_to(scale_dtype, scale);
    return {scale, min_nan(rounded_to(scale_dtype, 1 / scale), kLargest), zero_point};
  }

  // Of a scale that is stored in a byte: in e4m3 under a global scale, and else in e8m0.
  TORCH_OPS_HOST_DEVICE uint8_t code_of_scale(const QParams& qparams) const {
    return has_global_scale ? SmallFloat<Real>(4, 3).code_of(std::fabs(qparams.block_scale))
                            : bits_as<uint32_t>(float(qparams.scale)) >> 23;
  }

 private:
  static constexpr Real kLargest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;
  static constexpr Real kTopBlockScale = 448;
  static constexpr int kMantissaBits = sizeof(Real) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(Real) == 4 ? 127 : 1023;
  static constexpr Bits<Real> kMantissaMask = (Bits<Real>{1} << kMantissaBits) - 1;

  TORCH_OPS_HOST_DEVICE QParams asymmetric(Pair<Real> range) const {
    const Real low = min_nan(range.first, Real{0}), high = max_nan(range.second, Real{0});
    const Real scale = scale_for(rounded_to<T>(high - low));
    const Real zero_point = quant_min - std::rint(rounded_to<T>(low / scale));
    // fmax drops the NaN of 0/0, where the scale has underflowed.
    return qparams_of(scale, std::fmin(std::fmax(zero_point, quant_min), quant_max));
  }

  // The codes go by the scale as it was before it became a float16.
  TORCH_OPS_HOST_DEVICE QParams signed_max(Real peak) const {
    const Real scale =
        std::fabs(peak) <= kLargest ? rounded_product(peak, -inverse_steps) : Real(NAN);
    return {rounded_to<Half>(float(scale)), min_nan(max_nan(1 / scale, -kLargest), kLargest), 0};
  }

  TORCH_OPS_HOST_DEVICE static Real two_to_the(int exponent) {
    return bits_as<Real>(Bits<Real>(exponent + kBias) << kMantissaBits);
  }

  TORCH_OPS_HOST_DEVICE QParams power_of_two(Real largest) const {
    int exponent =
        int((bits_as<Bits<Real>>(largest) + exponent_carry_) >> kMantissaBits) - top_exponent_;
    if (rule == ScaleRule::kPowerOfRatio) {
      // Torchao rounds up a logarithm that is itself rounded, and so whole just above a power of
      // two. The doubling keeps 2^-127 a normal number.
      const auto ratio = bits_as<Bits<Real>>(2 * over_steps(largest));
      const Real excess = bits_as<Real>((ratio & kMantissaMask) | bits_as<Bits<Real>>(Real{1})) - 1;
      exponent = int(ratio >> kMantissaBits) - kBias - 1;
      exponent += Real(exponent) + excess * Real(M_LOG2E) > Real(exponent);
    }
    exponent = exponent < -127 ? -127 : exponent > 126 ? 126 : exponent;
    const Real scale = largest <= kLargest ? two_to_the(exponent + 1) / 2 : Real(NAN);
    return {scale, two_to_the(-exponent), 0};
  }

  TORCH_OPS_HOST_DEVICE static Real to_block_scale(Real value) {
    return SmallFloat<Real>(4, 3).round(min_nan(value, kTopBlockScale));
  }

  TORCH_OPS_HOST_DEVICE QParams under_divisor(Real largest, Real whole) const {
    Real global = rounded_product(1 / whole, kTopBlockScale * steps);
    if (std::fabs(global) == INFINITY) global = 1;
    Real block = to_block_scale(rounded_product(global, largest / steps));
    if (block == 0) block = 0.125;
    return {block / global, 0, 0, 0, block, global};
  }

  TORCH_OPS_HOST_DEVICE QParams under_factor(Real largest, Real whole) const {
    Real global = over(whole, kTopBlockScale * steps, inverse_global_steps_);
    if (global == 0) global = 1;
    const Real block = to_block_scale(max_nan(over_steps(largest) / global, Real{0x1p-6}));
    const Real inverse = min_nan(1 / global / block, kLargest);
    return {rounded_product(global, block), inverse, 0, 0, block, global};
  }

  // Torch's CUDA kernel divides by a Python number through its reciprocal.
  TORCH_OPS_HOST_DEVICE static Real over(Real value, Real number, Real reciprocal) {
#ifdef __CUDA_ARCH__
    return rounded_product(value, reciprocal);
#else
    return value / number;
#endif
  }

  TORCH_OPS_HOST_DEVICE Real over_steps(Real value) const {
    return over(value, steps, inverse_steps);
  }

  Real inverse_global_steps_;
  int top_exponent_;  // of quant_max, with its bias
  Bits<Real> exponent_carry_;
};

}  // namespace torch_ops
