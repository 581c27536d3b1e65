// Rounds elements to a dynamic scheme's format (`encode`), and turns them back into values
// (`decode`). Every kernel of the CPU and of CUDA uses this code.
//
// The functions work on a vector V that holds elements of one group. Each back end defines
// `Divisor` and the functions that are called on V here, and then includes this file in its own
// namespace.

template <class V>
struct Encoded {
  // For integers, each element's code minus the zero point. For a float format, its rounded value
  // in units of the scale.
  V levels;
  // One bit for each element, which is set if the gradient passes. Where clipping is tracked, a NaN
  // counts as clipped.
  uint32_t unclipped;
};

// Encodes and decodes with the qparams of one group.
template <class T, class Variant>
struct Codec {
  using Real = Compute<T>;
  static constexpr Origin kOrigin = Variant::kOrigin;
  static constexpr bool kDivides = Variant::kScaling == Scaling::kDivide;
  static constexpr bool kHalfUp = Variant::kScaling == Scaling::kHalfUp;
  const SchemeRules<T>& rules;
  const GroupQParams<Real> qparams;
  const Divisor<Real> by_scale;

  TORCH_OPS_DEVICE Codec(const SchemeRules<T>& rules, GroupQParams<Real> qparams)
      : rules(rules),
        qparams(qparams),
        by_scale(kOrigin == Origin::kZero && qparams.scale == 0 ? 1 : qparams.scale) {}

  // Returns each element in units of the scale. With `kFinite`, the caller promises that no result
  // overflows, which allows a shorter division.
  template <bool kFinite = false, class V>
  TORCH_OPS_DEVICE V scaled(V x) const {
    if constexpr (kOrigin == Origin::kMinimum) x = x - qparams.minimum;
    if constexpr (kDivides) {
      x = by_scale.template divide<kFinite>(x);
    } else {
      x = x * qparams.inverse_scale;
    }
    constexpr bool kIsTorchsInt = !Variant::kIsFloat && kOrigin != Origin::kMinimum && !kHalfUp;
    return kIsTorchsInt && sizeof(T) == 2 && rules.rounds_products ? round_lanes_to<T>(x) : x;
  }

  // The variants that divide and clip do the clipping first, at the last level times the scale, so
  // that no quotient overflows. Dividing that bound by the scale gives the last level up to a
  // rounding error, which the rounding to the format removes.
  template <class V>
  TORCH_OPS_DEVICE Encoded<V> encode(V x) const {
    if constexpr (Variant::kIsFloat) {
      uint32_t unclipped = ~0u;
      if constexpr (kDivides) {
        if (rules.max_range < INFINITY) {
          const V exact = scaled(magnitude(x));
          unclipped = equal_lanes(at_most(exact, rules.quant_max), exact);
        }
        x = scaled<true>(within(x, rules.quant_max * qparams.scale)) + rules.added_zero;
      } else {
        x = within(scaled(x), rules.quant_max);
      }
      // This rounds to the format in the way that `SmallFloat::round` explains.
      const V units = magnitude(x);
      const Real shift = rules.elements.shift;
      const V power = at_least(power_of_two_below(x), rules.elements.smallest_normal);
      const V shifted = add_exact_product(units, power, shift);
      return {with_sign_of(add_exact_product(shifted, power, -shift), x), unclipped};
    } else if constexpr (kHalfUp) {
      const V codes = round_down(scaled(x) + (Real{0.5} - rules.quant_min));
      return {at_most(codes + rules.quant_min, rules.quant_max), ~0u};
    } else if constexpr (kOrigin == Origin::kZero) {
      const Real first = rules.quant_min * qparams.scale, last = rules.quant_max * qparams.scale;
      const bool flips = qparams.scale < 0;  // Only a searched scale can be negative.
      x = at_most(at_least(x, flips ? last : first), flips ? first : last);
      return {round_to_level(scaled<true>(x)), ~0u};
    } else if constexpr (kOrigin == Origin::kMinimum) {
      return {round_even(scaled<true>(x)) - qparams.zero_point, ~0u};
    } else if constexpr (kOrigin == Origin::kGivenZeroPoint) {
      V codes = round_even(scaled(x)) + qparams.zero_point;
      if (sizeof(T) == 2 && rules.rounds_codes) codes = round_lanes_to<T>(codes);
      const V clamped = at_most(at_least(codes, rules.quant_min), rules.quant_max);
      return {round_lanes_to<T>(round_lanes_to<T>(clamped) - rounded_to<T>(qparams.zero_point)),
              equal_lanes(clamped, codes)};
    } else {
      // The zero point is a whole number, so we subtract it from the two bounds rather than add it
      // to every code.
      const V levels = round_to_level(scaled(x));
      const V clamped = at_most(at_least(levels, rules.quant_min - qparams.zero_point),
                                rules.quant_max - qparams.zero_point);
      return {clamped, equal_lanes(clamped, levels)};
    }
  }

  template <class V>
  TORCH_OPS_DEVICE V decode(V levels) const {
    V values = levels * qparams.scale;
    if constexpr (kOrigin == Origin::kMinimum) {
      values = values + (qparams.minimum + rounded_product(qparams.scale, qparams.zero_point));
    }
    return values;
  }
};
