// A dynamic scheme as data, and the rules that turn a group's range into its qparams.
//
// The arithmetic repeats torchao's eager code rounding by rounding. torch_ops/dynamic/reference.py
// says the same in torch primitives, and has the same numbers for the two enums.
#pragma once

#include <cfloat>
#include <optional>

#include "quant/static/segments.h"

namespace torch_ops {

enum class ScaleRule {
  kAsymmetric = 0,  // the range, widened to hold 0, covers all the codes
  kSymmetric = 1,   // the largest magnitude covers half of the codes
  kAbsMax = 2,      // the largest magnitude maps to the largest code of either sign
  kMinMax = 3,      // the lowest element maps to code 0 and the highest to quant_max, in float32
  kGiven = 4,       // the caller has a scale and a zero point for each group
};

// How an element is expressed in units of its scale. The two differ in the last bit.
enum class Scaling { kReciprocal = 0, kDivide = 1 };

// A group's codes count from 0, an integer zero point, the caller's, or its lowest element.
enum class Origin { kZero, kZeroPoint, kGivenZeroPoint, kMinimum };

struct ElementFormat {
  int exponent_bits, mantissa_bits;  // both 0 for integers
  int quant_min, quant_max;

  bool is_float() const { return exponent_bits > 0; }
};

// The group's size is part of the layout that comes with a scheme.
struct Scheme {
  ElementFormat format;
  ScaleRule rule;
  Scaling scaling;
  DType scale_dtype;
  double min_scale, min_range, max_range;  // kMinMax uses only min_range, and kGiven none
  bool after_float8 = false;               // whether `float8_stage` rounds each row first
  DType zero_point_dtype = DType::kInt32;

  static Scheme float8_stage(DType dtype) {
    return {{4, 3, -448, 448}, ScaleRule::kAbsMax, Scaling::kDivide, dtype, 0, 1e-12, INFINITY};
  }

  struct RuleTraits {
    Origin origin;
    double steps;  // what the range is divided by
  };

  // Empty for a number that is no ScaleRule.
  std::optional<RuleTraits> traits() const {
    const double all_steps = format.quant_max - format.quant_min;
    // Integers with a zero point of 0 share the kernels of those with any.
    const Origin zero = format.is_float() ? Origin::kZero : Origin::kZeroPoint;
    switch (rule) {
      case ScaleRule::kAsymmetric:
        return {{Origin::kZeroPoint, all_steps}};
      case ScaleRule::kSymmetric:
        return {{zero, all_steps / 2}};
      case ScaleRule::kAbsMax:
        return {{zero, std::fmax(-format.quant_min, format.quant_max)}};
      case ScaleRule::kMinMax:
        return {{Origin::kMinimum, all_steps}};
      case ScaleRule::kGiven:
        return {{Origin::kGivenZeroPoint, all_steps}};
    }
    return std::nullopt;
  }
};

// The part of a scheme that a kernel is compiled for. It reads the rest at run time.
template <bool kFloatFormat, Scaling kScalingOf, Origin kOriginOf>
struct Variant {
  static constexpr bool kIsFloat = kFloatFormat;
  static constexpr Scaling kScaling = kScalingOf;
  static constexpr Origin kOrigin = kOriginOf;

  static bool serves(const Scheme& scheme) {
    return scheme.format.is_float() == kIsFloat && scheme.scaling == kScaling &&
           scheme.traits()->origin == kOrigin;
  }
};

using IntVariant = Variant<false, Scaling::kReciprocal, Origin::kZeroPoint>;
using FloatVariant = Variant<true, Scaling::kDivide, Origin::kZero>;

// Returns `body(Variant{})`, or false if no kernels are built for the scheme.
template <class Body>
bool dispatch_variant(const Scheme& scheme, Body body) {
  const auto first_of = [&](auto... built) {
    return ((built.serves(scheme) && body(built)) || ...);
  };
  return first_of(IntVariant{}, FloatVariant{},
                  Variant<false, Scaling::kDivide, Origin::kMinimum>{},
                  Variant<false, Scaling::kReciprocal, Origin::kGivenZeroPoint>{});
}

template <class Real>
struct GroupQParams {
  Real scale, inverse_scale, zero_point;
  Real minimum = 0;  // for Origin::kMinimum
};

// A Scheme for elements of type T, converted on the host to what the kernels compute with.
template <class T>
struct SchemeRules {
  using Real = Compute<T>;

  ScaleRule rule;
  DType scale_dtype;
  Real quant_min, quant_max, steps, inverse_steps, min_scale, min_range, max_range;
  // For float formats. Adding and subtracting `shift` times a power of two drops the extra bits.
  Real shift, smallest_normal;
  // In torch, arithmetic between 16-bit operands of one dtype rounds to that dtype.
  bool rounds_products, rounds_codes;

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
        shift((sizeof(Real) == 4 ? 0x1p23 : 0x1p52) / (1 << scheme.format.mantissa_bits)),
        smallest_normal(4.0 / (1 << (1 << scheme.format.exponent_bits) / 2)),
        rounds_products(scale_dtype == dtype),
        rounds_codes(rounds_products &&
                     (scheme.zero_point_dtype == dtype || !is_floating(scheme.zero_point_dtype))) {}

  // `range` is the group's lowest and highest element. A NaN in it must reach the scale.
  TORCH_OPS_HOST_DEVICE GroupQParams<Real> qparams(Pair<Real> range) const {
    switch (rule) {
      case ScaleRule::kAsymmetric: {
        const Real low = min_nan(range.first, Real{0}), high = max_nan(range.second, Real{0});
        const Real scale = scale_for(rounded_to<T>(high - low));
        const Real zero_point = quant_min - std::rint(rounded_to<T>(low / scale));
        // fmax drops the NaN of 0/0, where the scale has underflowed.
        return qparams_of(scale, std::fmin(std::fmax(zero_point, quant_min), quant_max));
      }
      case ScaleRule::kSymmetric:
      case ScaleRule::kAbsMax:
        return qparams_of(scale_for(max_nan(-range.first, range.second)), 0);
      case ScaleRule::kMinMax:  // which has kernels of its own, and those call `min_max_qparams`
      case ScaleRule::kGiven:
        break;
    }
    return {};
  }

  TORCH_OPS_HOST_DEVICE GroupQParams<Real> min_max_qparams(Pair<Real> range) const {
    const Real scale = over_steps(max_nan(range.second - range.first, min_range));
    return {scale, 1 / scale, (steps + 1) / 2, range.first};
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
  TORCH_OPS_HOST_DEVICE GroupQParams<Real> qparams_of(Real scale, Real zero_point) const {
    constexpr Real kLargest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;
    scale = rounded_to(scale_dtype, scale);
    return {scale, min_nan(rounded_to(scale_dtype, 1 / scale), kLargest), zero_point};
  }

 private:
  // Torch's CUDA kernel divides by a Python number through its reciprocal.
  TORCH_OPS_HOST_DEVICE Real over_steps(Real value) const {
#ifdef __CUDA_ARCH__
    return rounded_product(value, inverse_steps);
#else
    return value / steps;
#endif
  }
};

}  // namespace torch_ops
