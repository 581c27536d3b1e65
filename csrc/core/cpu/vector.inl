// Loads, stores, loops and sums over SIMD vectors, built on the primitives of the isa_*.cpp file
// that includes this one.

// A `count` argument has one of these two types, which say how many lanes of a vector hold
// elements. Only the last vector of a loop is Partial, so the others need no masking.
struct Full {};
struct Partial {
  int lanes;
};

template <class T, class Count>
int lanes_in(Count count) {
  if constexpr (std::is_same_v<Count, Partial>) return count.lanes;
  return kLanes<T>;
}

template <class Real>
Lanes<Real> broadcast(Real value) {
  return value - Lanes<Real>{};
}

// Returns a * b + c, as a fused multiply-add if the instruction set has one.
template <class V>
V multiply_add(V a, V b, V c) {
  return kHasFusedMultiplyAdd ? fused_multiply_add(a, b, c) : a * b + c;
}

// These two clamp `x` from one side, and leave a NaN in `x` as it is. The bound can be a number or
// a vector.
constexpr auto at_least = [](auto x, auto bound) { return x < bound ? bound : x; };
constexpr auto at_most = [](auto x, auto bound) { return x > bound ? bound : x; };

// Adding this to a float32 number rounds it to an integer n. It leaves n + 127 in the low bits of
// the sum, which a shift by 23 bits then turns into the number 2^n.
constexpr float kExponentShifter = 0x1.8p23f + 127;

// Computes exp(x) as 2^n * exp(r), where n is the integer nearest to x / ln(2). Then |r| <= ln(2) /
// 2, so the Taylor series of exp(r) up to r^7 is accurate to half an ulp. Results near the
// subnormal range are flushed to zero.
inline Floats exponential(Floats x) {
  const Floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(kExponentShifter));
  const Floats n = shifted - kExponentShifter;
  const Floats r =
      multiply_add(n, broadcast(2.12194440e-4f), multiply_add(n, broadcast(-0.693359375f), x));
  Floats series = broadcast(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, r, broadcast(term));
  }
  const Floats power = series * (Floats)((Words)shifted << 23);
  return x > 88.0f ? broadcast(INFINITY) : x < -87.0f ? Floats{} : power;
}

// The same in double, where the series needs the terms up to r^13.
inline Doubles exponential(Doubles x) {
  using Longs = Vector<uint64_t, kLanes<double>>;
  const Doubles within = at_most(at_least(x, -708.0), 709.0),
                shifted = within * 1.4426950408889634 + 0x1.8p52;
  const Doubles n = shifted - 0x1.8p52;
  const Doubles r = multiply_add(n, broadcast(-1.9082149292705877e-10),
                                 multiply_add(n, broadcast(-0x1.62e42feep-1), within));
  Doubles series = broadcast(1.0 / 6227020800);
  for (double term : {1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
                      1.0 / 5040, 1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0, 1.0}) {
    series = multiply_add(series, r, broadcast(term));
  }
  const Doubles power = series * (Doubles)(((Longs)shifted + 1023) << 52);
  return x > 709.0 ? broadcast(double{INFINITY}) : x < -708.0 ? Doubles{} : power;
}

// Computes exp(x) for x <= 0, with an error of up to about |x| + 2 ulps. Here r is what remains of
// x / ln(2), and the polynomial is a minimax fit that is within 1e-7 of 2^r.
inline Floats fast_exponential(Floats x) {
  const Floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(kExponentShifter));
  const Floats r = multiply_add(x, broadcast(1.44269504f), kExponentShifter - shifted);
  Floats series = broadcast(0.00132647273f);
  for (float term : {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1.0f}) {
    series = multiply_add(series, r, broadcast(term));
  }
  return x < -87.0f ? Floats{} : series * (Floats)((Words)shifted << 23);
}
inline Doubles fast_exponential(Doubles x) {
  return exponential(x);
}

// The GPU has a faster and less exact form of this (see core/cuda/math.cuh).
template <class V>
V reciprocal(V x) {
  return 1 / x;
}

template <class V>
V absolute(V x) {
  using Bit = Bits<std::decay_t<decltype(x[0])>>;
  return (V)((Vector<Bit, sizeof(V) / sizeof(Bit)>)x & (~Bit{} >> 1));
}

template <class V>
V sigmoid(V x) {
  return 1 / (1 + exponential(-x));
}

// A vector of elements in their stored type, before they are widened.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, Shorts, Lanes<T>>;

template <class T>
Stored<T> load_stored(const T* from, Full) {
  Stored<T> stored;
  memcpy(&stored, from, sizeof(stored));
  return stored;
}

template <class T>
Stored<T> load_stored(const T* from, Partial count) {
  const Words words = load_bytes(from, count.lanes * sizeof(T));
  return load_stored(reinterpret_cast<const T*>(&words), Full{});
}

template <class T>
void store_stored(T* to, Stored<T> stored, Full) {
  memcpy(to, &stored, sizeof(stored));
}

template <class T>
void store_stored(T* to, Stored<T> stored, Partial count) {
  Words words{};
  memcpy(&words, &stored, sizeof(stored));
  store_bytes(to, words, count.lanes * sizeof(T));
}

// Loads a vector and widens it to the compute type. The lanes past `count` are zero.
template <class T, class Count>
Lanes<T> load(const T* from, Count count) {
  const Stored<T> stored = load_stored(from, count);
  if constexpr (std::is_same_v<T, Half>) {
    return from_half(stored);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return (Floats)(zero_extend(stored) << 16);
  } else {
    return stored;
  }
}

// Rounds a vector to T, half to even, and stores its first `count` lanes.
template <class T, class Count>
void store(T* to, Lanes<T> values, Count count) {
  if constexpr (std::is_same_v<T, Half>) {
    store_stored(to, to_half(values), count);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const Words bits = (Words)values;
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store_stored(to, truncate(values == values ? rounded : Words{} + kBFloat16NaN), count);
  } else {
    store_stored(to, values, count);
  }
}

// Returns `values` with lane i set to zero wherever bit i of `bits` is clear.
template <class V>
V keep_lanes(V values, uint32_t bits) {
  using Bit = std::conditional_t<sizeof(values[0]) == 2, uint16_t, Bits<decltype(values[0])>>;
  static constexpr Bit kBits[] = {1 << 0,  1 << 1,  1 << 2,  1 << 3, 1 << 4,  1 << 5,
                                  1 << 6,  1 << 7,  1 << 8,  1 << 9, 1 << 10, 1 << 11,
                                  1 << 12, 1 << 13, 1 << 14, 1 << 15};
  Vector<Bit, sizeof(V) / sizeof(Bit)> lane_bits;
  memcpy(&lane_bits, kBits, sizeof(lane_bits));
  return (lane_bits & static_cast<Bit>(bits)) != 0 ? values : V{};
}

// Returns `values` with the lanes past `count` set to zero.
template <class V, class Count>
V keep_first(V values, Count count) {
  if constexpr (std::is_same_v<Count, Partial>) return keep_lanes(values, (1u << count.lanes) - 1);
  return values;
}

// Steps through `size` elements a vector at a time, and calls `body(index, count)` for each vector.
template <class T, class Body>
void for_each_vector(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kLanes<T> <= size; index += kLanes<T>) body(index, Full{});
  if (index < size) body(index, Partial{static_cast<int>(size - index)});
}

template <class Real, int kCount>
Real sum_lanes(Vector<Real, kCount> values) {
  if constexpr (kCount == 2) {
    return values[0] + values[1];
  } else {
    Vector<Real, kCount / 2> halves[2];
    memcpy(halves, &values, sizeof(values));
    return sum_lanes<Real, kCount / 2>(halves[0] + halves[1]);
  }
}

// Computes N sums over `size` elements. `add(index, count, sums)` must add the terms of one vector
// to each of the N `sums`. Only short blocks are summed in `Real`. The blocks' totals are added in
// double, so the rounding error does not grow with the size.
template <class Real, int N, class Add>
std::array<double, N> sum_vectors(int64_t size, Add add) {
  constexpr int kChains = 4;  // independent accumulators, which hide the latency of an addition
  constexpr int kStep = kChains * kLanes<Real>;
  constexpr int kBlock = 16 * kStep;
  std::array<double, N> totals{};
  for (int64_t index = 0; index < size;) {
    const int64_t end = std::min(size, index + kBlock);
    Lanes<Real> a[N] = {}, b[N] = {}, c[N] = {}, d[N] = {};
    for (; index + kStep <= end; index += kStep) {
      add(index, Full{}, a);
      add(index + kLanes<Real>, Full{}, b);
      add(index + 2 * kLanes<Real>, Full{}, c);
      add(index + 3 * kLanes<Real>, Full{}, d);
    }
    for_each_vector<Real>(end - index, [&](int64_t i, auto count) { add(index + i, count, a); });
    index = end;
    for (int i = 0; i < N; ++i) {
      totals[i] += sum_lanes<Real, kLanes<Real>>((a[i] + b[i]) + (c[i] + d[i]));
    }
  }
  return totals;
}
