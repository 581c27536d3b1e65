// Defines for CUDA the vector functions that codec.inl needs, and then includes it. A vector has
// eight elements, because those fill one byte of the mask.
#pragma once

#include "core/cuda/half2.cuh"
#include "core/cuda/vec8.cuh"
#include "quant/dynamic/args.h"
#include "quant/static/cuda/quantizer.cuh"

namespace torch_ops::cuda {

// Defines a function that works on each lane of a Wide8. Every operation rounds its own result, as
// torch's eager ops do, so a product is never fused into a later sum.
#define TORCH_OPS_LANEWISE(name, value, ...)                 \
  template <class Real>                                      \
  TORCH_OPS_DEVICE Wide8<Real> name(__VA_ARGS__) {           \
    return from_lanes([&](int i) -> Real { return value; }); \
  }
TORCH_OPS_LANEWISE(operator+, x[i] + y, Wide8<Real> x, Real y)
TORCH_OPS_LANEWISE(operator-, x[i] - y, Wide8<Real> x, Real y)
TORCH_OPS_LANEWISE(operator*, rounded_product(x[i], y), Wide8<Real> x, Real y)
TORCH_OPS_LANEWISE(operator+, x[i] + y[i], Wide8<Real> x, Wide8<Real> y)
TORCH_OPS_LANEWISE(operator-, x[i] - y[i], Wide8<Real> x, Wide8<Real> y)
TORCH_OPS_LANEWISE(operator*, rounded_product(x[i], y[i]), Wide8<Real> x, Wide8<Real> y)
TORCH_OPS_LANEWISE(add_exact_product, fma(y[i], z, x[i]), Wide8<Real> x, Wide8<Real> y, Real z)
TORCH_OPS_LANEWISE(at_least, max_nan(x[i], y), Wide8<Real> x, Real y)
TORCH_OPS_LANEWISE(at_most, min_nan(x[i], y), Wide8<Real> x, Real y)
TORCH_OPS_LANEWISE(round_even, rint(x[i]), Wide8<Real> x)
TORCH_OPS_LANEWISE(magnitude, fabs(x[i]), Wide8<Real> x)
TORCH_OPS_LANEWISE(with_sign_of, copysign(x[i], y[i]), Wide8<Real> x, Wide8<Real> y)
TORCH_OPS_LANEWISE(power_of_two_below,
                   bits_as<Real>(bits_as<Bits<Real>>(x[i]) & bits_as<Bits<Real>>(Real{INFINITY})),
                   Wide8<Real> x)
#undef TORCH_OPS_LANEWISE

// Clips each element to [-bound, bound]. A NaN stays NaN.
template <class Real>
TORCH_OPS_DEVICE Wide8<Real> within(Wide8<Real> x, Real bound) {
#if __CUDA_ARCH__ >= 860
  if constexpr (sizeof(Real) == 4) {
#pragma unroll
    for (float& lane : x.lanes)
      asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(lane) : "f"(fabs(bound)));
    return x;
  }
#endif
  return with_sign_of(at_most(magnitude(x), bound), x);
}

// Rounds to a whole number with ties to even, and never gives -0. It is exact only up to a third of
// kShift, which is far beyond any code. The two additions are faster than rint.
template <class Real>
TORCH_OPS_DEVICE Wide8<Real> round_to_level(Wide8<Real> x) {
  constexpr Real kShift = sizeof(Real) == 4 ? 0x1.8p23 : 0x1.8p52;
  return x + kShift - kShift;
}

// Rounds down numbers that are not negative, and lie in the range of codes. The two additions are
// faster than floor.
template <class Real>
TORCH_OPS_DEVICE Wide8<Real> round_down(Wide8<Real> x) {
  return from_lanes([&](int i) -> Real {
    return sizeof(Real) == 4 ? __fadd_rd(x[i], 0x1p23f) - 0x1p23f : floor(x[i]);
  });
}

template <class T>
TORCH_OPS_DEVICE Wide8<Compute<T>> round_lanes_to(Wide8<Compute<T>> x) {
  return Vec8<T>::of(x).widened();
}

template <class Real>
TORCH_OPS_DEVICE uint32_t equal_lanes(Wide8<Real> x, Wide8<Real> y) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (x[i] == y[i]) bits |= 1 << i;
  }
  return bits;
}

// Divides vectors by one number, and rounds each quotient correctly.
template <class Real>
struct Divisor {
  Quantizer<Real> by;

  TORCH_OPS_DEVICE explicit Divisor(Real value) : by(Quantizer<Real>::of({value, 0})) {}

  template <bool kFinite>
  TORCH_OPS_DEVICE Wide8<Real> divide(Wide8<Real> x) const {
    if (!by.can_divide()) return from_lanes([&](int i) { return divide_slowly(x[i], by.scale); });
    return from_lanes([&](int i) { return kFinite ? by.divide_finite(x[i]) : by.divide(x[i]); });
  }
};

// Eight 16-bit elements that are computed on without widening them. Each instruction handles two
// elements, and rounds its results to T.
template <class T>
struct Narrow8 {
  // Adding this number and subtracting it again rounds to a whole number. That holds for magnitudes
  // of up to a third of it.
  static constexpr float kShift = std::is_same_v<T, Half> ? 0x1.8p10 : 0x1.8p7;
  Pack<T, kVecSize> pack;

  template <uint32_t kHalf2(uint32_t, uint32_t)>
  TORCH_OPS_DEVICE Narrow8 with(float y) const {
    Narrow8 result = *this;
#pragma unroll
    for (uint32_t& word : result.pack.words) word = kHalf2(word, narrow_pair<T>(y, y));
    return result;
  }

  TORCH_OPS_DEVICE Narrow8 operator*(float y) const { return with<half2_mul<T>>(y); }
  TORCH_OPS_DEVICE friend Narrow8 at_least(Narrow8 x, float y) { return x.with<half2_max<T>>(y); }
  TORCH_OPS_DEVICE friend Narrow8 at_most(Narrow8 x, float y) { return x.with<half2_min<T>>(y); }
  TORCH_OPS_DEVICE friend Narrow8 round_to_level(Narrow8 x) {
    return x.with<half2_add<T>>(kShift).template with<half2_add<T>>(-kShift);
  }
  TORCH_OPS_DEVICE friend uint32_t equal_lanes(Narrow8 x, Narrow8 y) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kVecSize / 2; ++i) {
      bits |= half2_equal<T>(x.pack.words[i], y.pack.words[i]) & 0x20001 << 2 * i;
    }
    return bits | bits >> 16;
  }
};

template <class T>
TORCH_OPS_DEVICE Narrow8<T> round_lanes_to(Narrow8<T> x) {
  return x;
}

#include "quant/dynamic/codec.inl"

}  // namespace torch_ops::cuda
