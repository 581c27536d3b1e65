// Describes a dynamic scheme: the format that elements are rounded to, and the rule that derives a
// group's scale from its elements. A `Scheme` is run-time data, and a `Variant` is the part of it
// that a kernel is compiled for.
//
// torch_ops/_ops/quant/dynamic/spec.py has the same numbers for ScaleRule and Scaling.
#pragma once

#include <optional>

#include "core/element.h"

namespace torch_ops {

// How a group's qparams are found. rules.h has the arithmetic.
enum class ScaleRule {
  kAsymmetric = 0,  // the range, widened to include 0, is spread over all the codes
  kSymmetric = 1,   // the largest magnitude is spread over half of the codes
  kAbsMax = 2,      // the largest magnitude maps to the largest code of either sign
  kMinMax = 3,      // the lowest element maps to code 0 and the highest to quant_max, in float32
  kGiven = 4,       // the caller supplies each group's scale, and for integers its zero point
  kSignedMax = 5,   // the first element with the largest magnitude maps to quant_min (GGUF)
  // The MX formats, whose scales are powers of two. The first three rules round the largest
  // magnitude to a power of two, which then maps to the highest power of two in the format.
  kPowerFloor = 6,    // rounds down
  kPowerCeil = 7,     // rounds up
  kPowerEven = 8,     // rounds to the format's mantissa bits first, and then down
  kPowerOfRatio = 9,  // takes the scale of kAbsMax, and rounds that up to a power of two
  // NVFP4. Each group has an e4m3 block scale, and the whole tensor has a global scale.
  kGlobalDivisor = 10,  // scale = block scale / global scale, as in compressed-tensors
  kGlobalFactor = 11,   // scale = block scale * global scale, as in torchao
  // These two are kAbsMax as servers compute it, in the compute type and not in the input's dtype.
  kWideAbsMax = 12,
  kWidePower = 13,  // also rounds the scale up to a power of two
};

// How an element is converted to units of its scale. kReciprocal multiplies by the scale's
// reciprocal and kDivide divides by the scale, which can differ in the last bit. Both then round
// ties to even. kHalfUp multiplies by the reciprocal too, but rounds ties up.
enum class Scaling { kReciprocal = 0, kDivide = 1, kHalfUp = 2 };

// What a group's codes are counted from: zero, an integer zero point that is derived from the
// group, a zero point that the caller supplies, or the group's lowest element.
enum class Origin { kZero, kZeroPoint, kGivenZeroPoint, kMinimum };

struct ElementFormat {
  int exponent_bits, mantissa_bits;  // both are 0 for integers
  int quant_min, quant_max;

  bool is_float() const { return exponent_bits > 0; }

  // Returns the bits that a stored code takes. Two codes of 4 bits share a byte, and a code of any
  // other format has a byte to itself.
  int code_bits() const {
    const bool is_int4 = quant_min == 0 ? quant_max == 15 : quant_max == 7 && quant_min >= -8;
    return (is_float() ? exponent_bits + mantissa_bits == 3 : is_int4) ? 4 : 8;
  }
};

// A scheme, apart from the size of its groups. That is part of the GroupLayout which a kernel gets
// with the scheme.
struct Scheme {
  ElementFormat format;
  ScaleRule rule;
  Scaling scaling;
  DType scale_dtype;
  // Bounds on the scale, and on the range or largest magnitude that it is derived from.
  // kAsymmetric, kSymmetric, kAbsMax and the wide rules use all three. kMinMax uses `min_range`.
  double min_scale, min_range, max_range;
  // Whether each row is first rounded with the scheme that `float8_stage` returns.
  bool after_float8 = false;
  // Whether the rule's scale is only the first candidate of the search in search.inl.
  bool searches = false;
  DType zero_point_dtype = DType::kInt32;

  static Scheme float8_stage(DType dtype) {
    return {{4, 3, -448, 448}, ScaleRule::kAbsMax, Scaling::kDivide, dtype, 0, 1e-12, INFINITY};
  }

  // What the kernels and the bindings need to know about a scale rule.
  struct RuleTraits {
    Origin origin;
    double steps;  // the number that the range or the largest magnitude is divided by
    // Whether the rule can be used with the scheme's format and scaling. Only combinations that the
    // list in `dispatch_variant` would let through need to be ruled out here.
    bool fits = true;
    bool in_byte = false;  // whether a scale is stored as an 8-bit float
    bool has_global_scale = false;
  };

  // Returns nothing if `rule` holds a number that is not a ScaleRule.
  std::optional<RuleTraits> traits() const {
    const double all_steps = format.quant_max - format.quant_min;
    const double top = std::fmax(-format.quant_min, format.quant_max);
    const bool divides = scaling == Scaling::kDivide, multiplies = scaling == Scaling::kReciprocal;
    const bool is_float = format.is_float();
    // Torchao's symmetric integers use the kernels of its asymmetric ones, with zero point 0.
    const Origin zero = multiplies ? Origin::kZeroPoint : Origin::kZero;
    switch (rule) {
      case ScaleRule::kAsymmetric:
        return {{Origin::kZeroPoint, all_steps}};
      case ScaleRule::kSymmetric:
        return {{zero, all_steps / 2, divides || multiplies}};
      case ScaleRule::kAbsMax:
        return {{zero, top, divides || multiplies}};
      case ScaleRule::kMinMax:
        return {{Origin::kMinimum, all_steps}};
      case ScaleRule::kGiven:
        return {
            {is_float ? Origin::kZero : Origin::kGivenZeroPoint, all_steps, divides || !is_float}};
      case ScaleRule::kSignedMax:
        return {{Origin::kZero, top, scaling == Scaling::kHalfUp && format.quant_min == -top}};
      case ScaleRule::kPowerFloor:
      case ScaleRule::kPowerCeil:
      case ScaleRule::kPowerEven:
      case ScaleRule::kPowerOfRatio:
        return {{Origin::kZero, top, is_float && multiplies, true}};
      case ScaleRule::kGlobalDivisor:
        return {{Origin::kZero, top, is_float && divides, true, true}};
      case ScaleRule::kGlobalFactor:
        return {{Origin::kZero, top, is_float && multiplies, true, true}};
      case ScaleRule::kWideAbsMax:
      case ScaleRule::kWidePower:
        return {{Origin::kZero, top, divides}};
    }
    return std::nullopt;
  }
};

// The part of a scheme that a kernel is compiled for. The kernel reads the rest at run time.
template <bool kFloatFormat, Scaling kScalingOf, Origin kOriginOf>
struct Variant {
  static constexpr bool kIsFloat = kFloatFormat;
  static constexpr Scaling kScaling = kScalingOf;
  static constexpr Origin kOrigin = kOriginOf;
  // Whether the input's gradient can differ from the incoming one, and so may need a kernel.
  static constexpr bool kHasBackward =
      kOrigin != Origin::kZero || (kIsFloat && kScaling == Scaling::kDivide);
  static constexpr bool kCanSearch = kOrigin == Origin::kZero && kScaling != Scaling::kHalfUp;

  static bool serves(const Scheme& scheme) {
    const Scheme::RuleTraits traits = *scheme.traits();
    return scheme.format.is_float() == kIsFloat && scheme.scaling == kScaling &&
           traits.origin == kOrigin && traits.fits;
  }
};

using IntVariant = Variant<false, Scaling::kReciprocal, Origin::kZeroPoint>;
using FloatVariant = Variant<true, Scaling::kDivide, Origin::kZero>;

// Calls `body` with the Variant that serves the scheme, and returns its result. Returns false if no
// kernels are built for the scheme.
template <class Body>
bool dispatch_variant(const Scheme& scheme, Body body) {
  const auto first_of = [&](auto... built) {
    return ((built.serves(scheme) && body(built)) || ...);
  };
  return first_of(IntVariant{}, FloatVariant{},
                  Variant<true, Scaling::kReciprocal, Origin::kZero>{},
                  Variant<false, Scaling::kDivide, Origin::kZero>{},
                  Variant<false, Scaling::kHalfUp, Origin::kZero>{},
                  Variant<false, Scaling::kDivide, Origin::kMinimum>{},
                  Variant<false, Scaling::kReciprocal, Origin::kGivenZeroPoint>{});
}

}  // namespace torch_ops
