// The CPU kernel of the dynamic schemes, which works on one group at a time. The file first defines
// the vector functions that codec.inl needs, and then the passes over a group.

// Adding 0 turns -0 into +0, as a conversion to an integer would.
constexpr auto round_to_level = [](auto x) { return round_even(x) + 0; };
constexpr auto round_down = [](auto x) {
  return round_even(x) > x ? round_even(x) - 1 : round_even(x);
};
constexpr auto add_exact_product = [](auto x, auto y, auto z) {
  return multiply_add(y, broadcast(z), x);
};

// Takes from `x` the bits that are set in the floating-point number `pattern`, and the other bits
// from `rest`.
template <class V>
V select_bits(double pattern, V x, V rest) {
  using Real = std::decay_t<decltype(x[0])>;
  using Integers = Vector<Bits<Real>, kLanes<Real>>;
  const Bits<Real> mask = bits_as<Bits<Real>>(static_cast<Real>(pattern));
  return (V)(((Integers)x & mask) | ((Integers)rest & ~mask));
}

constexpr auto with_sign_of = [](auto x, auto sign) { return select_bits(-0.0, sign, x); };
constexpr auto magnitude = [](auto x) { return with_sign_of(x, decltype(x){}); };
constexpr auto within = [](auto x, auto bound) {
  return with_sign_of(at_most(magnitude(x), bound), x);
};
constexpr auto power_of_two_below = [](auto x) { return select_bits(INFINITY, x, decltype(x){}); };

template <class Real>
struct Divisor {
  Real value;

  explicit Divisor(Real value) : value(value) {}
  template <bool kFinite>
  Lanes<Real> divide(Lanes<Real> x) const {
    return x / value;
  }
};

template <class T>
Lanes<T> round_lanes_to(Lanes<T> values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // This rounds as `store` does, but spares packing the results and widening them again.
    const Words bits = (Words)values;
    const Floats rounded = (Floats)((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
    return values == values ? rounded : broadcast<float>(NAN);
  }
  T stored[kLanes<T>];
  store(stored, values, Full{});
  return load(stored, Full{});
}

#include "quant/dynamic/codec.inl"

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

template <class Integer, int kCount>
Integer highest_lane(Vector<Integer, kCount> values) {
  if constexpr (kCount == 2) {
    return std::max(values[0], values[1]);
  } else {
    Vector<Integer, kCount / 2> halves[2];
    memcpy(halves, &values, sizeof(values));
    return highest_lane<Integer, kCount / 2>(at_least(halves[0], halves[1]));
  }
}

// Returns the code that is stored for each level. For floats, it is `SmallFloat::code_of` on a
// vector.
template <class T, class Variant>
Vector<int32_t, kLanes<T>> codes_of(const Codec<T, Variant>& codec, Lanes<T> wide) {
  using Codes = Vector<int32_t, kLanes<T>>;
  const auto levels = __builtin_convertvector(wide, Vector<float, kLanes<T>>);
  if constexpr (Variant::kIsFloat) {
    const SmallFloat<Compute<T>>& format = codec.rules.elements;
    const auto size = (decltype(levels))((Codes)levels & INT32_MAX);
    const Codes sum = (Codes)(size + at_least(size, float(format.smallest_normal)));
    const Codes codes = (sum >> format.dropped_bits) - int(format.code_of_smallest);
    return at_most(codes, int(format.sign_bit) - 1) | ((Codes)levels >> 31 & int(format.sign_bit));
  } else {
    const float offset = float(codec.qparams.zero_point) + codec.rules.code_offset;
    return (Codes)(levels + offset) & (codec.rules.packs_codes ? 0xf : 0xff);
  }
}

// Gives dense access to one group. Its members are used in place if they are adjacent in memory,
// and otherwise pass through scratch memory.
template <class T>
class DenseGroup {
 public:
  using Real = Compute<T>;
  using V = Lanes<T>;

  struct Rounded {
    V values;
    uint32_t unclipped;
  };

  // `scratch` must have room for one group of each tensor whose members are not adjacent.
  DenseGroup(const SchemePass& pass, const GroupLayout& layout, int64_t group, T* scratch)
      : pass_(pass), layout_(layout), start_(layout.start_of(group)), scratch_(scratch) {
    input = read(GroupLayout::kInput, pass.input);
    grad = pass.grad ? read(GroupLayout::kGrad, pass.grad) : nullptr;
  }

  const T* input;
  const T* grad;

  int64_t number() const { return start_[GroupLayout::kNumber]; }
  int64_t size() const { return layout_.members * layout_.rows; }

  // Returns the lowest and the highest element. Both are NaN if any element is.
  Pair<Real> range() const {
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

  // Returns the largest magnitude. It compares the bits as integers, which keeps the order of
  // magnitudes and puts a NaN above them all.
  Real largest() const {
    using Integer = std::make_signed_t<Bits<Real>>;
    Vector<Integer, kLanes<T>> highest{};
    for_each_vector<T>(size(), [&](int64_t i, auto count) {
      highest = at_least(highest, (decltype(highest))magnitude(load(input + i, count)));
    });
    return bits_as<Real>(highest_lane<Integer, kLanes<T>>(highest));
  }

  // Returns the first element that has the largest magnitude, with its sign.
  Real peak() const {
    const auto [low, high] = range();
    if (-low != high) return -low > high ? low : high;
    return widen(*std::find_if(input, input + size(),
                               [top = high](T x) { return std::fabs(widen(x)) == top; }));
  }

  // Returns the range that `SchemeRules::qparams` expects. A rule that needs only the largest
  // magnitude gets {-largest, largest}, which is faster to find.
  template <class Variant>
  Pair<Real> measure(ScaleRule rule) const {
    if (Variant::kScaling == Scaling::kHalfUp) {
      const Real element = peak();
      return {element, element};
    }
    if (rule == ScaleRule::kAsymmetric || Variant::kOrigin == Origin::kMinimum) return range();
    const Real top = largest();
    return {-top, top};
  }

  // Stores the values and the mask's bits that `make(index, count)` returns for each vector.
  template <class Make>
  void write(Make make) {
    T* const place = static_cast<T*>(pass_.written) + start_[GroupLayout::kWritten];
    T* const dense = layout_.is_adjacent(GroupLayout::kWritten) ? place : scratch_;
    uint8_t* mask = pass_.mask ? pass_.mask + start_[GroupLayout::kWritten] / 8 : nullptr;
    uint32_t bits = 0, filled = 0;
    for_each_vector<T>(size(), [&](int64_t i, auto count) {
      const Rounded y = make(i, count);
      store(dense + i, y.values, count);
      if (!mask) return;
      bits |= y.unclipped << filled;
      for (filled += lanes_in<T>(count); filled >= 8; filled -= 8, bits >>= 8) *mask++ = bits;
    });
    if (dense != place) scatter(dense, place);
  }

  template <class Variant>
  void write_codes(const Codec<T, Variant>& codec) {
    const bool packs = codec.rules.packs_codes;
    uint8_t* const place =
        static_cast<uint8_t*>(pass_.written) + (start_[GroupLayout::kWritten] >> packs);
    uint8_t* const dense = layout_.rows == 1 ? place : reinterpret_cast<uint8_t*>(scratch_);
    for_each_vector<T>(size(), [&](int64_t i, auto count) {
      const auto codes = codes_of(codec, codec.encode(load(input + i, count)).levels);
      Words words{};
      memcpy(&words, &codes, sizeof(codes));
      const Shorts shorts = truncate(words);
      const auto bytes = __builtin_convertvector(shorts, Vector<uint8_t, kLanes<float>>);
      if (packs) {
        const auto pairs = (Vector<uint16_t, kLanes<float> / 2>)bytes;
        const auto nibbles =
            __builtin_convertvector(pairs | pairs >> 4, Vector<uint8_t, kLanes<float> / 2>);
        memcpy(dense + i / 2, &nibbles, lanes_in<T>(count) / 2);
      } else {
        memcpy(dense + i, &bytes, lanes_in<T>(count));
      }
    });
    if (dense != place) scatter(dense, place);
  }

 private:
  template <class Element>
  void copy_rows(const Element* from, int64_t from_step, int64_t from_row_step, Element* to,
                 int64_t to_step, int64_t to_row_step) const {
    const int64_t members = layout_.members;
    for (int64_t row = 0; row < layout_.rows; ++row, from += from_row_step, to += to_row_step) {
      if (from_step == 1 && to_step == 1) {
        std::copy_n(from, members, to);
      } else {
        for (int64_t i = 0; i < members; ++i) to[i * to_step] = from[i * from_step];
      }
    }
  }

  template <class Element>
  void scatter(const Element* dense, Element* place) const {
    constexpr int kRole = GroupLayout::kWritten;
    copy_rows(dense, 1, layout_.members, place, layout_.steps[kRole], layout_.row_steps[kRole]);
  }

  const T* read(GroupLayout::Role role, const void* data) {
    const T* const place = static_cast<const T*>(data) + start_[role];
    if (layout_.is_adjacent(role)) return place;
    copy_rows(place, layout_.steps[role], layout_.row_steps[role], scratch_, 1, layout_.members);
    scratch_ += size();
    return scratch_ - size();
  }

  const SchemePass& pass_;
  const GroupLayout& layout_;
  const GroupLayout::Start start_;
  T* scratch_;
};

// The backward pass of kMinMax. The scale depends on the group's lowest and highest element, so
// those receive its gradient on top of their own. Elements that tie for one end share it equally.
template <class T, class Variant, class Real = Compute<T>, class V = Lanes<T>>
void differentiate_range(const Codec<T, Variant>& codec, Pair<Real> range, DenseGroup<T>& group) {
  const Real low = range.first, high = range.second;
  const auto sums = sum_vectors<Real, 3>(group.size(), [&](int64_t i, auto count, V* sums) {
    const V x = load(group.input + i, count), units = codec.scaled(x);
    const V one = keep_first(broadcast<Real>(1), count);
    sums[0] += keep_first(load(group.grad + i, count) * (round_even(units) - units), count);
    sums[1] += x == low ? one : V{};
    sums[2] += x == high ? one : V{};
  });
  const Real by_range = codec.rules.through_range(range, sums[0]);
  const V for_lowest = broadcast<Real>(-by_range / sums[1]);
  const V for_highest = broadcast<Real>(by_range / sums[2]);
  group.write([&](int64_t i, auto count) -> typename DenseGroup<T>::Rounded {
    const V x = load(group.input + i, count), grad = load(group.grad + i, count);
    const V moved = grad + (x == low ? for_lowest : x == high ? for_highest : V{});
    return {codec.qparams.scale < INFINITY ? moved : V{}};
  });
}

// Computes and stores the gradients of a given scale and zero point, as in LSQ.
template <class T, class Variant, class Real = Compute<T>, class V = Lanes<T>>
void differentiate_given(const Codec<T, Variant>& codec, const SchemePass& pass,
                         const DenseGroup<T>& group) {
  const Real scale = codec.qparams.scale;
  const auto sums = sum_vectors<Real, 2>(group.size(), [&](int64_t i, auto count, V* sums) {
    const V x = load(group.input + i, count), grad = load(group.grad + i, count);
    const auto [levels, unclipped] = codec.encode(x);
    const uint32_t clipped = equal_lanes(levels, levels) & ~unclipped;
    const V residual = multiply_add(levels, broadcast(scale), -x) / scale;
    sums[0] += keep_lanes(grad * residual, unclipped) + keep_lanes(grad * levels, clipped);
    sums[1] += keep_lanes(grad, clipped);
  });
  pass.store_grads<Real>(group.number(), sums[0], 0 - sums[1] * scale);
}

// Writes everything that the pass produces for one group.
template <class Variant, class T>
void write_group(const SchemePass& pass, const Codec<T, Variant>& codec, Pair<Compute<T>> range,
                 DenseGroup<T>& group) {
  constexpr Origin kOrigin = Variant::kOrigin;
  const bool is_backward = Variant::kHasBackward && group.grad;
  if (kOrigin == Origin::kMinimum && is_backward) return differentiate_range(codec, range, group);
  if (kOrigin != Origin::kGivenZeroPoint && pass.writes_codes) {
    group.write_codes(codec);
  } else {
    group.write([&](int64_t i, auto count) -> typename DenseGroup<T>::Rounded {
      const auto [levels, unclipped] = codec.encode(load(group.input + i, count));
      if (is_backward) return {keep_lanes(load(group.grad + i, count), unclipped)};
      return {codec.decode(levels), unclipped};
    });
  }
  if (!pass.scale_result && !pass.zero_point_result) return;
  if (kOrigin == Origin::kGivenZeroPoint) return differentiate_given(codec, pass, group);
  pass.store_qparams<Variant>(codec.rules, group.number(), codec.qparams);
}

// Runs the pass on the groups [begin, end). Finding a scale is a long chain of dependent
// instructions, so short groups are taken in batches, whose chains the processor can overlap. The
// arguments are passed by value, so that the compiler knows that no store changes them.
template <class Variant, class T>
__attribute__((flatten)) void pass_groups(const SchemePass pass, const SchemeRules<T> rules,
                                          const GroupLayout layout, int64_t begin, int64_t end,
                                          T* scratch) {
  constexpr int kBatch = 16, kShortGroup = 256;
  const int batch = !scratch && layout.members <= kShortGroup ? kBatch : 1;
  std::optional<DenseGroup<T>> groups[kBatch];
  Pair<Compute<T>> ranges[kBatch] = {};
  GroupQParams<Compute<T>> qparams[kBatch];
  for (int64_t first = begin; first < end; first += batch) {
    const int count = smaller(batch, end - first);
    for (int i = 0; i < count; ++i) {
      const DenseGroup<T>& group = groups[i].emplace(pass, layout, first + i, scratch);
      const auto measure = [&] { return group.template measure<Variant>(rules.rule); };
      qparams[i] = pass.qparams<Variant>(rules, group.number(), measure, ranges[i]);
    }
    for (int i = 0; i < count; ++i) {
      write_group(pass, Codec<T, Variant>(rules, qparams[i]), ranges[i], *groups[i]);
    }
  }
}

void scheme_pass(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                 int64_t begin, int64_t end, void* scratch) {
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    dispatch_variant(scheme, [&](auto variant) {
      pass_groups<decltype(variant)>(pass, SchemeRules<T>(scheme, pass.dtype), layout, begin, end,
                                     static_cast<T*>(scratch));
      return true;
    });
  });
}
