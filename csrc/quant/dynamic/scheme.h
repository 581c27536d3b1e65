// A dynamic scheme as data, and the part of it that kernels are compiled for.
//
// torch_ops/_ops/quant/dynamic/spec.py has the same numbers for the two enums.
#pragma once

#include <optional>

#include "core/element.h"

namespace torch_ops {

enum class ScaleRule {
  kAsymmetric = 0,  // the range, widened to hold 0, covers all the codes
  kSymmetric = 1,   // the largest magnitude covers half of the codes
  kAbsMax = 2,      // the largest magnitude maps to the largest code of either sign
  kMinMax = 3,      // the lowest element maps to code 0 and the highest to quant_max, in float32
  kGiven = 4,       // the caller has a scale and a zero point for each group
  kSignedMax = 5,   // the first element of the largest magnitude maps to quant_min (GGUF)
  // MX. The largest magnitude is rounded to a power of two, which maps to the format's highest.
  kPowerFloor = 6,
  kPowerCeil = 7,
  kPowerEven = 8,     // down, after it has been rounded to the format's mantissa
  kPowerOfRatio = 9,  // kAbsMax's scale, rounded up to a power of two
  // NVFP4. A group's scale is an e4m3 number under a global scale for the whole tensor.
  kGlobalDivisor = 10,  // as in compressed-tensors
  kGlobalFactor = 11,   // as in torchao
};

// How an element is expressed in units of its scale. The first two differ in the last bit, and
// round ties to even. The third multiplies by the reciprocal too, but rounds ties up.
enum class Scaling { kReciprocal = 0, kDivide = 1, kHalfUp = 2 };

// A group's codes count from 0, an integer zero point, the caller's, or its lowest element.
enum class Origin { kZero, kZeroPoint, kGivenZeroPoint, kMinimum };

struct ElementFormat {
  int exponent_bits, mantissa_bits;  // both 0 for integers
  int quant_min, quant_max;

  bool is_float() const { return exponent_bits > 0; }

  // Codes of 4 bits share a byte. Any other has one to itself.
  int code_bits() const {
    const bool is_int4 = quant_min == 0 ? quant_max == 15 : quant_max == 7 && quant_min >= -8;
    return (is_float() ? exponent_bits + mantissa_bits == 3 : is_int4) ? 4 : 8;
  }
};

// The group's size is part of the layout that comes with a scheme.
struct Scheme {
  ElementFormat format;
  ScaleRule rule;
  Scaling scaling;
  DType scale_dtype;
  double min_scale, min_range, max_range;  // of the first three rules; kMinMax uses min_range
  bool after_float8 = false;               // whether `float8_stage` rounds each row first
  DType zero_point_dtype = DType::kInt32;

  static Scheme float8_stage(DType dtype) {
    return {{4, 3, -448, 448}, ScaleRule::kAbsMax, Scaling::kDivide, dtype, 0, 1e-12, INFINITY};
  }

  struct RuleTraits {
    Origin origin;
    double steps;          // what the range is divided by
    bool fits = true;      // the format and the scaling, as far as a Variant does not tell
    bool in_byte = false;  // whether a scale is stored as an 8-bit float
    bool has_global_scale = false;
  };

  // Empty for a number that is no ScaleRule.
  std::optional<RuleTraits> traits() const {
    const double all_steps = format.quant_max - format.quant_min;
    const double top = std::fmax(-format.quant_min, format.quant_max);
    const bool divides = scaling == Scaling::kDivide, multiplies = scaling == Scaling::kReciprocal;
    const bool is_float = format.is_float();
    // Torchao's integers with a zero point of 0 share the kernels of those with any.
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
        return {{Origin::kGivenZeroPoint, all_steps}};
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
  // Whether its gradient may differ from the incoming one.
  static constexpr bool kHasBackward =
      kOrigin != Origin::kZero || (kIsFloat && kScaling == Scaling::kDivide);

  static bool serves(const Scheme& scheme) {
    const Scheme::RuleTraits traits = *scheme.traits();
    return scheme.format.is_float() == kIsFloat && scheme.scaling == kScaling &&
           traits.origin == kOrigin && traits.fits;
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
                  Variant<true, Scaling::kReciprocal, Origin::kZero>{},
                  Variant<false, Scaling::kDivide, Origin::kZero>{},
                  Variant<false, Scaling::kHalfUp, Origin::kZero>{},
                  Variant<false, Scaling::kDivide, Origin::kMinimum>{},
                  Variant<false, Scaling::kReciprocal, Origin::kGivenZeroPoint>{});
}

}  // namespace torch_ops
