// Searches for a scale that gives a group less squared error than the plain rule does, weighted by
// each element's importance. The CPU and CUDA share this code, and include it after codec.inl.
// torch_ops/_ops/quant/dynamic/search.py states the same search in torch primitives.
//
// A kernel first applies the plain rule. `challenger_of` then picks one other scale with cheap
// trials. That scale is used if `improves` finds that the values it would write have less error.
//
// Each back end supplies a `Group` with two methods, which call `terms` on each vector of the
// group:
//
// - `sums<N>(terms)` calls `terms(slice)`, and returns N sums. A slice has its elements in `x` and
//   their weights in `importance`. Its method `add(n, values)` adds to sum number n, and
//   `add_exact_product(n, a, b)` adds a * b.
// - `compare(first, second, terms)` calls `terms(slice, a, b)`, and returns one sum. Here a and b
//   are the values that a kernel would write with each of the two codecs.
//
// All devices must choose the same scale. They therefore add in the order that `kSearchRun`
// describes, and fuse a product into a sum only if that product is exact.

#ifdef __CUDACC__
#define TORCH_OPS_UNROLL _Pragma("unroll")
#else
#define TORCH_OPS_UNROLL _Pragma("GCC unroll 16")
#endif

template <class Real, int N>
struct Sums {
  Real of[N];
};

// Returns whether the values that `second` writes have less weighted error than those of `first`.
// It sums the differences of the squared errors: (x - a)^2 - (x - b)^2 = (b - a) (2x - a - b).
template <class T, class Variant, class Group, class Real = Compute<T>>
TORCH_OPS_DEVICE bool improves(const Codec<T, Variant>& first, const Codec<T, Variant>& second,
                               Group& group) {
  const Real gain = group.compare(first, second, [&](auto slice, auto a, auto b) {
    slice.add(0, (a - b) * (add_exact_product(a, slice.x, Real{-2}) + b) * slice.importance);
  });
  return gain > 0 && gain < INFINITY;
}

// The trials work on short numbers, so that all their products are exact. Elements become whole
// numbers of up to kTrialRange (12 bits), importances keep 5 bits, and a level has at most 7.
constexpr int kTrialRange = 4096, kImportanceBits = 5;

// The rounding of a trial for integers. It puts the largest magnitude near the code that is
// farthest from zero, or some steps beyond it.
struct IntegerTrials {
  static constexpr int kCount = 5;

  template <class T, class V, class Real = Compute<T>>
  TORCH_OPS_DEVICE static V levels(const SchemeRules<T>& rules, V whole, int trial) {
    constexpr Real kShift = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;
    constexpr Real kOffsets[kCount] = {-0.875, -0.125, 0.375, 1, 3.625};
    const Real reach = kOffsets[trial] - rules.quant_min;
    V levels = add_exact_product(V{} + kShift, whole, reach * (Real{1} / kTrialRange)) - kShift;
    // The first trial cannot leave the range of codes, and the next two can do so only at the top.
    if (trial > 0) levels = at_most(levels, rules.quant_max);
    return trial > 2 ? at_least(levels, rules.quant_min) : levels;
  }
};

// The rounding of a trial for NVFP4. It puts the largest magnitude at a number below 7, so that
// none rounds beyond 6. The levels are doubled, which makes them whole numbers.
struct BlockTrials {
  static constexpr int kCount = 3;

  template <class T, class V, class Real = Compute<T>>
  TORCH_OPS_DEVICE static V levels(const SchemeRules<T>&, V whole, int trial) {
    constexpr Real kShift = sizeof(Real) == 4 ? 0x1p22 : 0x1p51;
    constexpr Real kReaches[kCount] = {4, 5.5, 6.75};
    // This rounds as `SmallFloat::round` does, but a number of so few bits needs no mask.
    const V units = whole * (2 * kReaches[trial] / kTrialRange), size = at_least(units, Real{2});
    return add_exact_product(add_exact_product(units, size, kShift), size, -kShift);
  }
};

// Rounds the group once for each trial, and fits a scale to each set of levels by least squares.
// Returns the fit that leaves the least error after `storable` has rounded it, or `fallback` if
// none is of any use. `peak` is the largest magnitude with the scale's sign, and the fits are
// multiplied by `factor`.
template <class Trials, class T, class Group, class Storable, class Real = Compute<T>>
TORCH_OPS_DEVICE Real best_fit(const SchemeRules<T>& rules, Group& group, Real peak, Real factor,
                               Real fallback, Storable storable) {
  const Real inverse = kTrialRange / peak;
  const auto sums = group.template sums<2 * Trials::kCount>([&](auto slice) {
    constexpr Real kShift = Real(sizeof(Real) == 4 ? 0x1p24 : 0x1p53) / (1 << kImportanceBits);
    const auto x = std::is_same_v<Trials, BlockTrials> ? magnitude(slice.x) : slice.x;
    const auto whole = round_to_level(x * inverse);
    const auto lifted = add_exact_product(slice.importance, slice.importance, kShift);
    const auto weights = add_exact_product(lifted, slice.importance, -kShift);
    TORCH_OPS_UNROLL
    for (int trial = 0; trial < Trials::kCount; ++trial) {
      const auto levels = Trials::levels(rules, whole, trial), weighted = levels * weights;
      slice.add_exact_product(2 * trial, weighted, whole);
      slice.add_exact_product(2 * trial + 1, weighted, levels);
    }
  });
  const Real unit = rounded_product(rounded_product(peak, factor), Real{1} / kTrialRange);
  Real best = fallback, best_gain = 0;
  TORCH_OPS_UNROLL
  for (int trial = 0; trial < Trials::kCount; ++trial) {
    const Real correlation = rounded_product(sums.of[2 * trial], unit);
    const Real energy = sums.of[2 * trial + 1], scale = storable(correlation / energy);
    // The gain is what this scale takes off the weighted sum of the elements' squares.
    const Real gain =
        rounded_product(scale, correlation + correlation - rounded_product(scale, energy));
    if (gain > best_gain) best = scale, best_gain = gain;
  }
  return best;
}

// Returns the range from which the group with this number gets its global scale, if it has one.
template <class Variant, class T, class Real = Compute<T>>
TORCH_OPS_DEVICE Pair<Real> global_range(const SchemePass& pass, const SchemeRules<T>& rules,
                                         int64_t number) {
  const bool has_one = Variant::kIsFloat && rules.has_global_scale;
  return has_one ? pass.whole_range(rules, number) : Pair<Real>{};
}

// Returns the qparams that compete with `plain`. `range` is the group's lowest and highest element,
// although for a float format only their largest magnitude matters.
template <class Variant, class T, class Group, class Real = Compute<T>>
TORCH_OPS_DEVICE GroupQParams<Real> challenger_of(const SchemeRules<T>& rules,
                                                  GroupQParams<Real> plain, Pair<Real> range,
                                                  Group& group) {
  const Real largest = max_nan(-range.first, range.second);
  if constexpr (!Variant::kIsFloat) {
    // If there are more negative codes than positive ones, the largest magnitude gets one of those.
    const bool flips = -rules.quant_min > rules.quant_max && range.second > -range.first;
    const auto storable = [&](Real fit) { return rules.qparams_near(fit).scale; };
    return {best_fit<IntegerTrials>(rules, group, flips ? -largest : largest, Real{1}, plain.scale,
                                    storable)};
  } else if (Variant::kScaling == Scaling::kDivide || rules.has_global_scale) {
    // A block scale at most doubles, so that the headroom of the global scale is at most halved.
    constexpr bool kDivides = Variant::kScaling == Scaling::kDivide;
    const auto storable = [&](Real fit) {
      const Real least = kDivides ? 0x1p-9 : 0x1p-6;
      return rules.to_block_scale(max_nan(min_nan(fit, 2 * plain.block_scale), least));
    };
    const Real factor = kDivides ? 2 * plain.global_scale : 2 / plain.global_scale;
    const Real block =
        best_fit<BlockTrials>(rules, group, largest, factor, plain.block_scale, storable);
    return rules.qparams_of_block(kDivides, block, plain.global_scale);
  } else {
    // MX needs no trials. Twice its scale has no level within the plain range that the plain scale
    // lacks, so that can only help if the largest magnitude is clipped. Otherwise half the scale
    // is tried. Only the rule that rounds down clips so often that it pays to compare the two.
    const auto times = [&](Real factor) {
      const Real top = rounded_product(largest, factor);
      return rules.template qparams<Variant>({-top, top}, {});
    };
    bool doubles =
        rules.elements.round(rounded_product(largest, plain.inverse_scale)) > rules.quant_max;
    if (rules.rule == ScaleRule::kPowerFloor) {
      doubles = improves<T, Variant>({rules, times(0.5)}, {rules, times(2)}, group);
    }
    return times(doubles ? 2 : 0.5);
  }
}
