// The arithmetic of the dynamic schemes, on the eight neighbours that fill a byte of the mask.
//
// A codec is built from the range of its group. `round` gives the values and the mask's bits.
#pragma once

#include "core/cuda/device.h"
#include "core/cuda/half2.cuh"
#include "quant/dynamic/scheme.h"
#include "quant/static/cuda/quantizer.cuh"

namespace torch_ops::cuda {

constexpr int kVecSize = 8;

template <class Real>
__device__ __forceinline__ Pair<Real> merge_ranges(Pair<Real> a, Pair<Real> b) {
  return {min_nan(a.first, b.first), max_nan(a.second, b.second)};
}

template <class T>
struct Vec8 {
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>, kPacks = kVecSize / N;
  Pack<T, N> packs[kPacks];

  __device__ __forceinline__ static Vec8 of(const Real (&values)[kVecSize]) {
    Vec8 vec;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) vec.packs[i] = Pack<T, N>::of(values + i * N);
    return vec;
  }

  __device__ __forceinline__ Real operator[](int i) const { return packs[i / N][i % N]; }
  __device__ __forceinline__ Half2<T> half2(int i) const { return {packs[0].words[i]}; }

  __device__ __forceinline__ Pair<Real> range() const {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(T) == 2) {
      Half2<T> low = half2(0), high = low;
#pragma unroll
      for (int i = 1; i < kVecSize / 2; ++i) {
        low = low.at_most(half2(i));
        high = high.at_least(half2(i));
      }
      const Pack<T, 4> ends{low.word, high.word};
      return {min_nan(ends[0], ends[1]), max_nan(ends[2], ends[3])};
    }
#endif
    Pair<Real> range{(*this)[0], (*this)[0]};
#pragma unroll
    for (int i = 1; i < kVecSize; ++i) range = merge_ranges(range, {(*this)[i], (*this)[i]});
    return range;
  }
};

template <class T>
struct Rounded {
  Vec8<T> values;
  uint32_t inside;
};

template <class T>
__device__ __forceinline__ void round_each_to(Compute<T> (&values)[kVecSize]) {
  const Vec8<T> rounded = Vec8<T>::of(values);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = rounded[i];
}

// Not fused with an addition that follows.
__device__ __forceinline__ float product(float a, float b) {
  return __fmul_rn(a, b);
}

__device__ __forceinline__ double product(double a, double b) {
  return __dmul_rn(a, b);
}

// Correctly rounded quotients by one divisor.
template <class Real>
class Divisor {
 public:
  __device__ __forceinline__ explicit Divisor(Real value) : by_(Quantizer<Real>::of({value, 0})) {}

  // `kFinite` promises that no quotient is infinite where the divisor is finite.
  template <bool kFinite>
  __device__ __forceinline__ void divide(Real (&values)[kVecSize]) const {
    if (by_.can_divide()) {
#pragma unroll
      for (Real& value : values) value = kFinite ? by_.divide_finite(value) : by_.divide(value);
    } else {
#pragma unroll
      for (Real& value : values) value = divide_slowly(value, by_.scale);
    }
  }

 private:
  Quantizer<Real> by_;
};

// How many times a scale goes into each element, not yet rounded to a whole number.
template <class T>
__device__ __forceinline__ void count_steps(const Vec8<T>& x, Compute<T> inverse_scale,
                                            bool rounds_products, Compute<T> (&steps)[kVecSize]) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) steps[i] = product(x[i], inverse_scale);
  if (sizeof(T) == 2 && rounds_products) round_each_to<T>(steps);
}

// As rint for anything near a code, but never -0, which adding a zero point would not leave either.
template <class Real>
__device__ __forceinline__ Real nearest_step(Real steps) {
  constexpr Real kShift = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;
  return (steps + kShift) - kShift;
}

template <class T>
struct IntCodec {
  using Real = Compute<T>;
  const SchemeRules<T>& rules;
  const IntQParams<Real> qparams;

  __device__ __forceinline__ IntCodec(const SchemeRules<T>& rules, Pair<Real> range)
      : rules(rules), qparams(rules.int_qparams(range)) {}

  // The zero point is whole, so it can move the bounds instead of each code.
  __device__ __forceinline__ Rounded<T> round(const Vec8<T>& x) const {
    const Real lowest = rules.quant_min - qparams.zero_point;
    const Real highest = rules.quant_max - qparams.zero_point;
    Real y[kVecSize];
    count_steps(x, qparams.inverse_scale, rules.rounds_products, y);
    uint32_t inside = 0;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const Real steps = nearest_step(y[i]), clamped = min_nan(max_nan(steps, lowest), highest);
      if (clamped == steps) inside |= 1 << i;
      y[i] = clamped * qparams.scale;
    }
    return {Vec8<T>::of(y), inside};
  }

  // The same bits in a third of the instructions, where the scale has the elements' 16-bit type.
  __device__ __forceinline__ Rounded<T> round_in_half2(const Vec8<T>& x) const {
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 2) {
      // Adding it rounds to a whole number, within a third of its size.
      constexpr float kShift = std::is_same_v<T, Half> ? 0x1.8p10 : 0x1.8p7;
      const float lowest = rules.quant_min - qparams.zero_point;
      const float highest = rules.quant_max - qparams.zero_point;
      if (rules.rounds_products && rules.quant_max - rules.quant_min < kShift / 3 &&
          qparams.inverse_scale < FLT_MAX) {
        constexpr auto of = Half2<T>::of;
        Rounded<T> y{};
#pragma unroll
        for (int i = 0; i < kVecSize / 2; ++i) {
          const Half2<T> steps = x.half2(i) * of(qparams.inverse_scale) + of(kShift) - of(kShift);
          const Half2<T> clamped = steps.at_least(of(lowest)).at_most(of(highest));
          y.inside |= clamped.ones_where_equal(steps).word & 0x20001 << 2 * i;
          y.values.packs[0].words[i] = (clamped * of(qparams.scale)).word;
        }
        y.inside = (y.inside | y.inside >> 16) & 0xff;
        return y;
      }
    }
#endif
    return round(x);
  }
};

template <class T>
struct GivenCodec {
  using Real = Compute<T>;
  const SchemeRules<T>& rules;
  const IntQParams<Real> qparams;
  const bool rounds_codes;

  __device__ __forceinline__ GivenCodec(const SchemeRules<T>& rules, const SchemePass& pass,
                                        int64_t number)
      : rules(rules),
        qparams(rules.with_inverse(pass.scale.at<Real>(number), pass.zero_point.at<Real>(number))),
        rounds_codes(pass.rounds_codes()) {}

  // Each clipped code less the zero point. Returns the mask's bits.
  __device__ __forceinline__ uint32_t find_steps(const Vec8<T>& x, Real (&steps)[kVecSize]) const {
    count_steps(x, qparams.inverse_scale, rules.rounds_products, steps);
#pragma unroll
    for (Real& code : steps) code = rint(code) + qparams.zero_point;
    if (sizeof(T) == 2 && rounds_codes) round_each_to<T>(steps);
    uint32_t inside = 0;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const Real clamped = min_nan(max_nan(steps[i], rules.quant_min), rules.quant_max);
      if (clamped == steps[i]) inside |= 1 << i;
      steps[i] = clamped;
    }
    round_each_to<T>(steps);
#pragma unroll
    for (Real& code : steps) code -= rounded_to<T>(qparams.zero_point);
    round_each_to<T>(steps);
    return inside;
  }

  __device__ __forceinline__ Rounded<T> round(const Vec8<T>& x) const {
    Real y[kVecSize];
    const uint32_t inside = find_steps(x, y);
#pragma unroll
    for (Real& value : y) value *= qparams.scale;
    return {Vec8<T>::of(y), inside};
  }
};

template <class T>
struct MinMaxCodec {
  using Real = Compute<T>;
  const SchemeRules<T>& rules;
  const Pair<Real> range;
  const Real scale;
  const Divisor<Real> by_scale;

  __device__ __forceinline__ MinMaxCodec(const SchemeRules<T>& rules, Pair<Real> range)
      : rules(rules), range(range), scale(rules.min_max_scale(range)), by_scale(scale) {}

  // How far above the lowest element each one is. No code needs clipping.
  __device__ __forceinline__ void find_steps(const Vec8<T>& x, Real (&steps)[kVecSize]) const {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) steps[i] = x[i] - range.first;
    by_scale.template divide<true>(steps);
  }

  __device__ __forceinline__ Rounded<T> round(const Vec8<T>& x) const {
    const Real middle = rules.middle_code(), offset = range.first + product(scale, middle);
    Real y[kVecSize];
    find_steps(x, y);
#pragma unroll
    for (Real& value : y) value = product(rint(value) - middle, scale) + offset;
    return {Vec8<T>::of(y), 0xff};
  }
};

template <class T>
struct Float8Codec {
  using Real = Compute<T>;
  const SchemeRules<T>& rules;
  const Real scale;
  const Divisor<Real> by_scale;

  __device__ __forceinline__ Float8Codec(const SchemeRules<T>& rules, Pair<Real> range)
      : rules(rules), scale(rules.float8_scale(range)), by_scale(scale == 0 ? 1 : scale) {}

  __device__ __forceinline__ Rounded<T> round(const Vec8<T>& x) const {
    Real y[kVecSize];
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) y[i] = fabs(x[i]);
    uint32_t inside = 0xff;
    // Only a ceiling lets a quotient overflow, and only then is there a mask.
    if (rules.ceiling == INFINITY) {
      by_scale.template divide<true>(y);
    } else {
      by_scale.template divide<false>(y);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        if (!(y[i] <= rules.steps)) inside &= ~(1 << i);
      }
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const Real clamped = min_nan(y[i], rules.steps);
      const Real power = fmax(power_of_two_below(clamped), rules.float8_smallest_normal);
      const Real code = fma(power, -rules.float8_shift, fma(power, rules.float8_shift, clamped));
      y[i] = copysign(code * scale, x[i]);
    }
    return {Vec8<T>::of(y), inside};
  }

 private:
  __device__ __forceinline__ static Real power_of_two_below(Real value) {
    using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
    return bits_as<Real>(bits_as<Bits>(value) & bits_as<Bits>(Real{INFINITY}));
  }
};

}  // namespace torch_ops::cuda
