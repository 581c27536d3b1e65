// The scale rules of the dynamic schemes, which turn a group's range into its qparams. The CPU and
// CUDA share this code.
//
// Each rule rounds at the same steps as the library that defines it, and so gives the same bits.
// torch_ops/_ops/quant/dynamic/scales.py states the same rules in torch primitives.
#pragma once

#include <cfloat>

#include "quant/dynamic/scheme.h"
#include "quant/dynamic/small_float.h"
#include "quant/static/segments.h"

namespace torch_ops {

template <class Real>
struct GroupQParams {
  Real scale, inverse_scale, zero_point;
  // The group's lowest element. Only Origin::kMinimum uses it.
  Real minimum = 0;
  // The two parts that `scale` is made of in NVFP4.
  Real block_scale = 0, global_scale = 0;
};

// A Scheme for inputs of type T. The host converts its fields once, to the types and constants that
// the kernels compute with.
template <class T>
struct SchemeRules {
  using Real = Compute<T>;
  using QParams = GroupQParams<Real>;
  static constexpr Real kLargest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;

  ScaleRule rule;
  DType scale_dtype;
  Real quant_min, quant_max, steps, inverse_steps, min_scale, min_range, max_range;
  SmallFloat<Real> elements;  // the element format, if it is a float format
  // In torch, arithmetic on two 16-bit operands of one dtype rounds to that dtype. These say
  // whether that happens when the input is scaled, and again when the zero point is added.
  bool rounds_products, rounds_codes;
  bool has_global_scale, packs_codes;
  // A zero that is added to each quotient of a float format. Compressed-tensors adds a zero point
  // of +0, which turns -0 into +0. The other rules add -0, which changes nothing.
  Real added_zero;
  // Adding this float to an integer code leaves the bits to be stored at the low end of the sum's
  // mantissa. A signed code of 4 bits is stored as code + 8.
  float code_offset;

  SchemeRules(const Scheme& scheme, DType dtype)
      : rule(scheme.rule),
        scale_dtype(scheme.scale_dtype),
        quant_min(scheme.format.quant_min),
        quant_max(scheme.format.quant_max),
        steps(scheme.traits()->steps),
        inverse_steps(1 / scheme.traits()->steps),
        min_scale(bound(scheme.min_scale)),
        min_range(bound(scheme.min_range)),
        max_range(bound(scheme.max_range)),
        elements(scheme.format.exponent_bits, scheme.format.mantissa_bits),
        rounds_products(scale_dtype == dtype),
        rounds_codes(rounds_products &&
                     (scheme.zero_point_dtype == dtype || !is_floating(scheme.zero_point_dtype))),
        has_global_scale(scheme.traits()->has_global_scale),
        packs_codes(scheme.format.code_bits() == 4),
        added_zero(rule == ScaleRule::kGlobalDivisor ? 0.0 : -0.0),
        code_offset(0x1.8p23f + (packs_codes && quant_min < 0 ? 8 : 0)),
        searches_(scheme.searches),
        inverse_global_steps_(1 / (kTopBlockScale * scheme.traits()->steps)),
        top_exponent_(bits_as<Bits<Real>>(steps) >> kMantissaBits),
        exponent_carry_(rule == ScaleRule::kPowerCeil ? kMantissaMask
                        : rule == ScaleRule::kPowerEven
                            ? (kMantissaMask + 1) >> (scheme.format.mantissa_bits + 1)
                            : 0) {}

  // Returns a group's qparams. `range` is the group's lowest and highest element, and `whole` is
  // the same for the whole tensor. A NaN in either must make the scale NaN. For kSignedMax, both
  // ends of `range` hold the first element with the largest magnitude.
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
      if (Variant::kOrigin == Origin::kZero && is_wide()) return wide(largest(range));
      return qparams_of(scale_for(largest(range)), 0);
    }
  }

  // For kMinMax, turns the scale's gradient into that of the group's highest element. The lowest
  // element gets the negative of this. It is zero if `min_range` determined the scale.
  TORCH_OPS_HOST_DEVICE Real through_range(Pair<Real> range, Real grad_scale) const {
    return range.second - range.first >= min_range ? grad_scale * inverse_steps : 0;
  }

  // Returns the scale for a range or a largest magnitude: `span / steps`, within the scheme's
  // bounds.
  TORCH_OPS_HOST_DEVICE Real scale_for(Real span) const {
    const Real bounded = min_nan(max_nan(span, min_range), max_range);
    return max_nan(rounded_to<T>(over_steps(bounded)), min_scale);
  }

  // Rounds the scale and its reciprocal to `scale_dtype`. The reciprocal is kept finite, so that an
  // input of zero stays zero even if the scale is zero.
  TORCH_OPS_HOST_DEVICE QParams qparams_of(Real scale, Real zero_point) const {
    scale = rounded_to(scale_dtype, scale);
    return {scale, min_nan(rounded_to(scale_dtype, 1 / scale), kLargest), zero_point};
  }

  // Returns the qparams for the nearest scale that the rule could store. It keeps its sign.
  TORCH_OPS_HOST_DEVICE QParams qparams_near(Real scale) const {
    const Real size = max_nan(rounded_to<T>(std::fabs(scale)), min_scale);
    return qparams_of(scale < 0 ? -size : size, 0);
  }

  // Rounds to e4m3, the format of NVFP4's block scales.
  TORCH_OPS_HOST_DEVICE static Real to_block_scale(Real value) {
    return SmallFloat<Real>(4, 3).round(min_nan(value, kTopBlockScale));
  }

  // Returns NVFP4's qparams from their two parts, for kGlobalDivisor or else for kGlobalFactor.
  TORCH_OPS_HOST_DEVICE static QParams qparams_of_block(bool divides, Real block, Real global) {
    if (divides) return {block / global, 0, 0, 0, block, global};
    const Real inverse = min_nan(1 / global / block, kLargest);
    return {rounded_product(global, block), inverse, 0, 0, block, global};
  }

  // Returns the byte that stores a block format's scale. It is an e4m3 number in NVFP4, and an e8m0
  // number (a bare exponent) in the MX formats.
  TORCH_OPS_HOST_DEVICE uint8_t code_of_scale(const QParams& qparams) const {
    return has_global_scale ? SmallFloat<Real>(4, 3).code_of(std::fabs(qparams.block_scale))
                            : bits_as<uint32_t>(float(qparams.scale)) >> 23;
  }

 private:
  static constexpr Real kTopBlockScale = 448;
  static constexpr int kMantissaBits = sizeof(Real) == 4 ? 23 : 52;
  static constexpr int kBias = sizeof(Real) == 4 ? 127 : 1023;
  static constexpr Bits<Real> kMantissaMask = (Bits<Real>{1} << kMantissaBits) - 1;

  TORCH_OPS_HOST_DEVICE bool is_wide() const { return rule >= ScaleRule::kWideAbsMax; }

  // Converts a bound to the precision in which the rule applies it.
  Real bound(double value) const {
    return is_wide() || rule == ScaleRule::kMinMax ? Real(value) : rounded_to<T>(value);
  }

  TORCH_OPS_HOST_DEVICE QParams wide(Real largest) const {
    Real scale = max_nan(over_steps(min_nan(max_nan(largest, min_range), max_range)), min_scale);
    if (rule == ScaleRule::kWidePower && scale <= kLargest) {
      scale = bits_as<Real>((bits_as<Bits<Real>>(scale) + kMantissaMask) & ~kMantissaMask);
    }
    return qparams_of(scale, 0);
  }

  TORCH_OPS_HOST_DEVICE QParams asymmetric(Pair<Real> range) const {
    const Real low = min_nan(range.first, Real{0}), high = max_nan(range.second, Real{0});
    const Real scale = scale_for(rounded_to<T>(high - low));
    const Real zero_point = quant_min - std::rint(rounded_to<T>(low / scale));
    // If the scale has underflowed to 0, the quotient can be 0/0. fmax turns that NaN into
    // quant_min.
    return qparams_of(scale, std::fmin(std::fmax(zero_point, quant_min), quant_max));
  }

  // GGUF stores the scale as a float16, but computes the codes with the unrounded scale. The
  // reciprocal is therefore that of the unrounded scale.
  TORCH_OPS_HOST_DEVICE QParams signed_max(Real peak) const {
    const Real scale =
        std::fabs(peak) <= kLargest ? rounded_product(peak, -inverse_steps) : Real(NAN);
    return {rounded_to<Half>(float(scale)), min_nan(max_nan(1 / scale, -kLargest), kLargest), 0};
  }

  TORCH_OPS_HOST_DEVICE static Real two_to_the(int exponent) {
    return bits_as<Real>(Bits<Real>(exponent + kBias) << kMantissaBits);
  }

  // Returns the qparams of the four MX rules.
  TORCH_OPS_HOST_DEVICE QParams power_of_two(Real largest) const {
    int exponent =
        int((bits_as<Bits<Real>>(largest) + exponent_carry_) >> kMantissaBits) - top_exponent_;
    if (rule == ScaleRule::kPowerOfRatio) {
      // Torchao computes ceil(log2(ratio)) in floating point. Just above a power of two the
      // logarithm rounds to a whole number, and so is not raised. The sum below rounds in the same
      // way. The ratio is doubled, so that 2^-127 is a normal number and has an exponent to read.
      const auto ratio = bits_as<Bits<Real>>(2 * over_steps(largest));
      const Real excess = bits_as<Real>((ratio & kMantissaMask) | bits_as<Bits<Real>>(Real{1})) - 1;
      exponent = int(ratio >> kMantissaBits) - kBias - 1;
      exponent += Real(exponent) + excess * Real(M_LOG2E) > Real(exponent);
    }
    exponent = exponent < -127 ? -127 : exponent > 126 ? 126 : exponent;
    const Real scale = largest <= kLargest ? two_to_the(exponent + 1) / 2 : Real(NAN);
    return {scale, two_to_the(-exponent), 0};
  }

  // Returns NVFP4's qparams for kGlobalDivisor. `largest` is the group's largest magnitude, and
  // `whole` is the tensor's.
  TORCH_OPS_HOST_DEVICE QParams under_divisor(Real largest, Real whole) const {
    Real global = rounded_product(1 / whole, kTopBlockScale * steps);
    if (std::fabs(global) == INFINITY) global = 1;
    Real block = to_block_scale(rounded_product(global, largest / steps));
    if (block == 0) block = 0.125;
    return qparams_of_block(true, block, global);
  }

  // Returns NVFP4's qparams for kGlobalFactor, from the same two magnitudes.
  TORCH_OPS_HOST_DEVICE QParams under_factor(Real largest, Real whole) const {
    Real global = over(whole, kTopBlockScale * steps, inverse_global_steps_);
    if (global == 0) global = 1;
    const Real block = to_block_scale(max_nan(over_steps(largest) / global, Real{0x1p-6}));
    return qparams_of_block(false, block, global);
  }

  // Divides as torch divides a tensor by a Python number. On CUDA, torch multiplies by the number's
  // reciprocal. A search does that on the CPU too, so that every device finds the same scale.
  TORCH_OPS_HOST_DEVICE Real over(Real value, Real number, Real reciprocal) const {
#ifdef __CUDA_ARCH__
    return rounded_product(value, reciprocal);
#else
    return searches_ ? value * reciprocal : value / number;
#endif
  }

  TORCH_OPS_HOST_DEVICE Real over_steps(Real value) const {
    return over(value, steps, inverse_steps);
  }

  bool searches_;
  Real inverse_global_steps_;
  int top_exponent_;  // the exponent field of quant_max, which includes the bias
  // This is added to the bits of a magnitude. It carries into the exponent where an MX rule rounds
  // up.
  Bits<Real> exponent_carry_;
};

}  // namespace torch_ops
