// Dynamic fake quantization, a group at a time. csrc/quant/dynamic/cuda/codec.cuh has the same
// steps.

// These keep a NaN in `value`.
template <class V>
V at_least(V value, V bound) {
  return value < bound ? bound : value;
}

template <class V>
V at_most(V value, V bound) {
  return value > bound ? bound : value;
}

template <class T>
Lanes<T> round_lanes_to(Lanes<T> values) {
  T stored[kLanes<T>];
  store(stored, values, Full{});
  return load(stored, Full{});
}

template <class Real, int kCount>
Pair<Real> merge_lane_ranges(Vector<Real, kCount> lows, Vector<Real, kCount> highs) {
  if constexpr (kCount == 2) {
    return {std::min(lows[0], lows[1]), std::max(highs[0], highs[1])};
  } else {
    Vector<Real, kCount / 2> low[2], high[2];
    memcpy(low, &lows, sizeof(lows));
    memcpy(high, &highs, sizeof(highs));
    return merge_lane_ranges<Real, kCount / 2>(at_most(low[0], low[1]), at_least(high[0], high[1]));
  }
}

// One group, with its members adjacent: in place if they are so already, and else in buffers.
template <class T>
class DenseGroup {
 public:
  using Real = Compute<T>;
  using V = Lanes<T>;

  struct Rounded {
    V values;
    uint32_t inside;
  };

  // `scratch` has room for a group of each tensor whose members are apart.
  DenseGroup(const SchemePass& pass, const GroupLayout& layout, int64_t group, T* scratch)
      : pass_(pass), layout_(layout), start_(layout.start_of(group)), scratch_(scratch) {
    input = read(GroupLayout::kInput, pass.input);
    grad = pass.grad ? read(GroupLayout::kGrad, pass.grad) : nullptr;
  }

  const T* input;
  const T* grad;

  int64_t number() const { return start_[GroupLayout::kNumber]; }
  int64_t size() const { return layout_.members; }

  Pair<Real> range() const {
    if (pass_.range) return *static_cast<const Pair<Real>*>(pass_.range);
    const V first = broadcast<Real>(widen(input[0]));
    V low = first, high = first;
    uint32_t numbers = ~0u;
    for_each_vector<T>(size(), [&](int64_t i, auto count) {
      const V x = keep_first(broadcast<Real>(1), count) != 0 ? load(input + i, count) : first;
      low = at_most(low, x);
      high = at_least(high, x);
      numbers &= equal_lanes(x, x);
    });
    if (numbers != (1u << kLanes<T>)-1) return {NAN, NAN};
    return merge_lane_ranges<Real, kLanes<T>>(low, high);
  }

  // Stores `make(index, count)` for each vector.
  template <class Make>
  void write(Make make) {
    const int64_t step = layout_.steps[GroupLayout::kWritten];
    T* const place = static_cast<T*>(pass_.written) + start_[GroupLayout::kWritten];
    T* const dense = step == 1 ? place : scratch_;
    uint8_t* mask = pass_.mask ? pass_.mask + start_[GroupLayout::kWritten] / 8 : nullptr;
    uint32_t bits = 0, filled = 0;
    for_each_vector<T>(size(), [&](int64_t i, auto count) {
      const Rounded y = make(i, count);
      store(dense + i, y.values, count);
      if (!mask) return;
      bits |= y.inside << filled;
      for (filled += lanes_in<T>(count); filled >= 8; filled -= 8, bits >>= 8) *mask++ = bits;
    });
    for (int64_t i = 0; step != 1 && i < size(); ++i) place[i * step] = dense[i];
  }

  // The output, or in a backward pass the gradient where the output was not clipped.
  template <class Round>
  void write_through(Round round) {
    write([&](int64_t i, auto count) {
      const Rounded y = round(load(input + i, count));
      return grad ? Rounded{keep_lanes(load(grad + i, count), y.inside)} : y;
    });
  }

 private:
  const T* read(GroupLayout::Role role, const void* data) {
    const T* const place = static_cast<const T*>(data) + start_[role];
    const int64_t step = layout_.steps[role];
    if (step == 1) return place;
    for (int64_t i = 0; i < size(); ++i) scratch_[i] = place[i * step];
    scratch_ += size();
    return scratch_ - size();
  }

  const SchemePass& pass_;
  const GroupLayout& layout_;
  const GroupLayout::Start start_;
  T* scratch_;
};

template <class T>
class SchemeSteps {
 public:
  using Real = Compute<T>;
  using V = Lanes<T>;
  using Group = DenseGroup<T>;
  using Rounded = typename Group::Rounded;

  SchemeSteps(const SchemePass& pass, const Scheme& scheme)
      : pass_(pass), rules_(scheme, pass.dtype) {}

  __attribute__((flatten)) void to_int(Group& group) const {
    const IntQParams<Real> qparams = rules_.int_qparams(group.range());
    const V lowest = broadcast(rules_.quant_min - qparams.zero_point);
    const V highest = broadcast(rules_.quant_max - qparams.zero_point);
    group.write_through([&](V x) {
      const V unclamped = count_steps(x, qparams),
              clamped = at_most(at_least(unclamped, lowest), highest);
      return Rounded{(clamped + 0) * qparams.scale, equal_lanes(clamped, unclamped)};
    });
    if (!group.grad) pass_.store_qparams(group.number(), qparams, rules_.scale_dtype);
  }

  __attribute__((flatten)) void to_given(Group& group) const {
    const IntQParams<Real> qparams = rules_.with_inverse(pass_.scale.at<Real>(group.number()),
                                                         pass_.zero_point.at<Real>(group.number()));
    const auto find_steps = [&](V x) {
      V unclamped = count_steps(x, qparams) + qparams.zero_point;
      if (pass_.rounds_codes()) unclamped = round_lanes_to<T>(unclamped);
      const V clamped =
          at_most(at_least(unclamped, broadcast(rules_.quant_min)), broadcast(rules_.quant_max));
      const V steps = round_lanes_to<T>(clamped) - rounded_to<T>(qparams.zero_point);
      return Rounded{round_lanes_to<T>(steps), equal_lanes(clamped, unclamped)};
    };
    group.write_through([&](V x) {
      const Rounded steps = find_steps(x);
      return Rounded{steps.values * qparams.scale, steps.inside};
    });
    if (!pass_.scale_result && !pass_.zero_point_result) return;
    const auto sums = sum_vectors<Real, 2>(group.size(), [&](int64_t i, auto count, V* sums) {
      const V x = load(group.input + i, count), grad = load(group.grad + i, count);
      const auto [steps, inside] = find_steps(x);
      const uint32_t clipped = equal_lanes(steps, steps) & ~inside;
      const V residual = multiply_add(steps, broadcast(qparams.scale), -x) / qparams.scale;
      sums[0] += keep_lanes(grad * residual, inside) + keep_lanes(grad * steps, clipped);
      sums[1] += keep_lanes(grad, clipped);
    });
    pass_.store_grads<Real>(group.number(), sums[0], 0 - sums[1] * qparams.scale);
  }

  __attribute__((flatten)) void to_min_max(Group& group) const {
    const Pair<Real> range = group.range();
    const Real low = range.first, high = range.second, scale = rules_.min_max_scale(range);
    if (!group.grad) {
      const Real middle = rules_.middle_code(), offset = low + scale * middle;
      return group.write_through(
          [&](V x) { return Rounded{(round_even((x - low) / scale) - middle) * scale + offset}; });
    }
    const auto sums = sum_vectors<Real, 3>(group.size(), [&](int64_t i, auto count, V* sums) {
      const V x = load(group.input + i, count), steps = (x - low) / scale;
      const V one = keep_first(broadcast<Real>(1), count);
      sums[0] += keep_first(load(group.grad + i, count) * (round_even(steps) - steps), count);
      sums[1] += x == low ? one : V{};
      sums[2] += x == high ? one : V{};
    });
    const Real by_range = rules_.through_range(range, sums[0]);
    const V for_lowest = broadcast<Real>(-by_range / sums[1]);
    const V for_highest = broadcast<Real>(by_range / sums[2]);
    group.write([&](int64_t i, auto count) {
      const V x = load(group.input + i, count), grad = load(group.grad + i, count);
      const V moved = grad + (x == low ? for_lowest : x == high ? for_highest : V{});
      return Rounded{scale < INFINITY ? moved : V{}};
    });
  }

  __attribute__((flatten)) void to_float8(Group& group) const {
    using Bits = Vector<std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>, kLanes<T>>;
    const Bits sign = (Bits)broadcast<Real>(-0.0), exponent = (Bits)broadcast<Real>(INFINITY);
    const Real scale = rules_.float8_scale(group.range()), divisor = scale == 0 ? 1 : scale;
    group.write_through([&](V x) {
      const V unclamped = (V)((Bits)x & ~sign) / divisor;
      const V clamped = at_most(unclamped, broadcast(rules_.steps));
      const V power = (V)((Bits)clamped & exponent);
      const V shift =
          at_least(power, broadcast(rules_.float8_smallest_normal)) * rules_.float8_shift;
      const V magnitude = (clamped + shift - shift) * scale;
      return Rounded{
          (V)((Bits)magnitude | ((Bits)x & sign)),
          rules_.ceiling == INFINITY ? ~0u >> (32 - kLanes<T>) : equal_lanes(clamped, unclamped)};
    });
  }

 private:
  V count_steps(V x, const IntQParams<Real>& qparams) const {
    const V steps = x * qparams.inverse_scale;
    return round_even(rules_.rounds_products ? round_lanes_to<T>(steps) : steps);
  }

  const SchemePass& pass_;
  const SchemeRules<T> rules_;
};

void scheme_pass(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                 int64_t begin, int64_t end, void* scratch) {
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    using Steps = SchemeSteps<T>;
    const Steps steps(pass, scheme);
    const auto step = scheme.codec <= Codec::kSymmetric ? &Steps::to_int
                      : scheme.codec == Codec::kMinMax  ? &Steps::to_min_max
                      : scheme.codec == Codec::kGiven   ? &Steps::to_given
                                                        : &Steps::to_float8;
    for (int64_t number = begin; number < end; ++number) {
      DenseGroup<T> group(pass, layout, number, static_cast<T*>(scratch));
      (steps.*step)(group);
    }
  });
}
