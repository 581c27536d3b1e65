// The one `encode` and the one `decode` of the dynamic schemes, for the CPU and for CUDA.
//
// They work on a vector V of one group's elements. Each back end defines the functions that are
// called on V here, and `Divisor`, and then includes this file in its namespace.

template <class V>
struct Encoded {
  V levels;            // each element's code minus the zero point, or its value in a float format
  uint32_t unclipped;  // a bit for each element; a NaN counts as clipped
};

template <class T, class Variant>
struct Codec {
  using Real = Compute<T>;
  static constexpr Origin kOrigin = Variant::kOrigin;
  const SchemeRules<T>& rules;
  const GroupQParams<Real> qparams;
  const Divisor<Real> by_scale;

  TORCH_OPS_DEVICE Codec(const SchemeRules<T>& rules, GroupQParams<Real> qparams)
      : rules(rules),
        qparams(qparams),
        by_scale(Variant::kIsFloat && qparams.scale == 0 ? 1 : qparams.scale) {}

  // Each element in units of the scale. `kFinite` promises that none of them overflows.
  template <bool kFinite = false, class V>
  TORCH_OPS_DEVICE V scaled(V x) const {
    if constexpr (kOrigin == Origin::kMinimum) x = x - qparams.minimum;
    if constexpr (Variant::kScaling == Scaling::kDivide) {
      return by_scale.template divide<kFinite>(x);
    } else {
      x = x * qparams.inverse_scale;
      return sizeof(T) == 2 && rules.rounds_products ? round_lanes_to<T>(x) : x;
    }
  }

  template <class V>
  TORCH_OPS_DEVICE Encoded<V> encode(V x) const {
    if constexpr (Variant::kIsFloat) {
      // Without max_range, only the scale's own rounding takes an element past quant_max.
      const bool clips = rules.max_range < INFINITY;
      V units = magnitude(x);
      uint32_t unclipped = ~0u;
      if (clips) {
        units = scaled(units);
        unclipped = equal_lanes(at_most(units, rules.quant_max), units);
      } else {
        units = scaled<true>(units);
      }
      units = at_most(units, rules.quant_max);
      const V power = at_least(power_of_two_below(units), rules.smallest_normal);
      const V shifted = add_exact_product(units, power, rules.shift);
      return {with_sign_of(add_exact_product(shifted, power, -rules.shift), x), unclipped};
    } else if constexpr (kOrigin == Origin::kMinimum) {
      return {round_even(scaled<true>(x)) - qparams.zero_point, ~0u};
    } else if constexpr (kOrigin == Origin::kGivenZeroPoint) {
      V codes = round_even(scaled(x)) + qparams.zero_point;
      if (sizeof(T) == 2 && rules.rounds_codes) codes = round_lanes_to<T>(codes);
      const V clamped = at_most(at_least(codes, rules.quant_min), rules.quant_max);
      return {round_lanes_to<T>(round_lanes_to<T>(clamped) - rounded_to<T>(qparams.zero_point)),
              equal_lanes(clamped, codes)};
    } else {
      // The zero point is whole, so it can move the two bounds instead of every code.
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
