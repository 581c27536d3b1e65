// Searches for the scale that gives a group the least squared error, weighted by each element's
// importance. The CPU and CUDA share this code, and include it after codec.inl.
// torch_ops/_ops/quant/dynamic/search.py states the same search in torch primitives.
//
// Each back end supplies a `Group` whose method `sums<N>(terms)` calls `terms(x, importance)` on
// vectors of the group, and adds up each of the N results. All devices must choose the same scale,
// so they add in the order that `kSearchRun` describes, and fuse no product into a sum.

// Each candidate takes hundreds of instructions, so a GPU's loop over them is not unrolled.
#ifdef __CUDACC__
#define TORCH_OPS_KEEP_LOOP _Pragma("unroll 1")
#else
#define TORCH_OPS_KEEP_LOOP
#endif

template <class Value, int N>
struct Sums {
  Value of[N];
};

// Returns the weighted squared error of the values that a kernel would write with these qparams.
template <class Variant, class T, class Group, class Real = Compute<T>>
TORCH_OPS_DEVICE Real error_with(const SchemeRules<T>& rules, GroupQParams<Real> qparams,
                                 Group& group) {
  using V = typename Group::V;
  const Codec<T, Variant> codec(rules, qparams);
  const auto terms = [&](V x, V importance) {
    const V error = x - round_lanes_to<T>(codec.decode(codec.encode(x).levels));
    return Sums<V, 1>{{error * error * importance}};
  };
  return group.template sums<1>(terms).of[0];
}

// Rounds the group to integers with several scales, fits a scale to each set of codes by least
// squares, and returns the fit that leaves the least error. If there are more negative codes than
// positive ones, the scale takes the sign that gives the largest magnitude a negative code.
template <class T, class Group, class Real = Compute<T>>
TORCH_OPS_DEVICE Real fitted_scale(const SchemeRules<T>& rules, Pair<Real> range, Group& group) {
  using V = typename Group::V;
  constexpr int kTrials = 5;
  constexpr Real kFirstOffset = -1, kOffsetStep = 0.75;
  const Real largest = max_nan(-range.first, range.second);
  const bool flips = -rules.quant_min > rules.quant_max && range.second > -range.first;
  Real best = 0, best_gain = 0;
  TORCH_OPS_KEEP_LOOP
  for (int trial = 0; trial < kTrials; ++trial) {
    // The largest magnitude is this many steps from zero, before it is clipped.
    const Real reach = kFirstOffset - rules.quant_min + kOffsetStep * trial;
    const Real inverse = min_nan(reach / largest, SchemeRules<T>::kLargest) * (flips ? -1 : 1);
    const Sums<Real, 2> sums = group.template sums<2>([&](V x, V importance) {
      const V codes =
          round_to_level(at_most(at_least(x * inverse, rules.quant_min), rules.quant_max));
      const V weighted = codes * importance;
      return Sums<V, 2>{{weighted * x, weighted * codes}};
    });
    // The gain is what the fit takes off the weighted sum of the elements' squares.
    const Real fit = sums.of[0] / sums.of[1], gain = fit * sums.of[0];
    if (gain > best_gain) best = fit, best_gain = gain;
  }
  return best;
}

// Returns the best qparams for the group with this number. The first candidate is that of the plain
// rule, and another replaces it only if its error is less. `range` is the group's lowest and
// highest element, although for a float format only their largest magnitude matters.
template <class Variant, class T, class Group, class Real = Compute<T>>
TORCH_OPS_DEVICE GroupQParams<Real> search(const SchemePass& pass, const SchemeRules<T>& rules,
                                           int64_t number, Pair<Real> range, Group& group) {
  const Pair<Real> whole = rules.has_global_scale ? pass.whole_range(rules, number) : Pair<Real>{};
  const Real largest = max_nan(-range.first, range.second);
  const int others = !Variant::kIsFloat ? 1 : rules.has_global_scale ? 6 : 2;
  GroupQParams<Real> best{};
  Real least = 0;
  TORCH_OPS_KEEP_LOOP
  for (int i = 0; i <= others; ++i) {
    GroupQParams<Real> candidate;
    if (!Variant::kIsFloat && i > 0) {
      candidate = rules.qparams_near(fitted_scale(rules, range, group));
    } else {
      // A float format applies its own rule to a multiple of the largest magnitude. NVFP4 thus maps
      // that magnitude to 4, 4.5, 5, 5.5, 6.5 and 7, and MX tries the two neighbouring exponents.
      const Real factor = i == 0                   ? 1
                          : rules.has_global_scale ? 12 / Real(7 + i + (i > 4))
                          : i == 1                 ? Real{0.5}
                                                   : 2;
      const Real top = rounded_product(largest, factor);
      candidate = rules.template qparams<Variant>({-top, top}, whole);
    }
    const Real error = error_with<Variant>(rules, candidate, group);
    if (i == 0 || error < least) best = candidate, least = error;
  }
  return best;
}
