// Defines the vector primitives for AVX2, and compiles all CPU kernels with them. isa_portable.cpp
// explains what each primitive does.
#include "core/cpu/kernels.h"

#ifdef __x86_64__
TORCH_OPS_BEGIN_TARGET("avx2,fma,f16c")

namespace torch_ops::cpu::avx2 {

constexpr char kName[] = "avx2";
constexpr int kVectorBytes = 32;
#include "core/cpu/vector_types.inl"

inline Words zero_extend(Shorts v) {
  return (Words)_mm256_cvtepu16_epi32((__m128i)v);
}
inline Shorts truncate(Words v) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)v),
                                  _mm256_extracti128_si256((__m256i)v, 1));
}
inline Floats from_half(Shorts v) {
  return _mm256_cvtph_ps((__m128i)v);
}
inline Shorts to_half(Floats v) {
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

inline Floats round_even(Floats v) {
  return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT);
}
inline Doubles round_even(Doubles v) {
  return _mm256_round_pd(v, _MM_FROUND_TO_NEAREST_INT);
}

constexpr bool kHasFusedMultiplyAdd = true;
inline Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
inline Doubles fused_multiply_add(Doubles a, Doubles b, Doubles c) {
  return _mm256_fmadd_pd(a, b, c);
}

inline uint32_t equal_lanes(Floats a, Floats b) {
  return _mm256_movemask_ps((__m256)(a == b));
}
inline uint32_t equal_lanes(Doubles a, Doubles b) {
  return _mm256_movemask_pd((__m256d)(a == b));
}

// The masked loads and stores of AVX2 move whole 32-bit words, so a last 16-bit element that has no
// partner is moved separately.
inline Words load_bytes(const void* from, int bytes) {
  constexpr Words kWord = {0, 1, 2, 3, 4, 5, 6, 7};
  const uint32_t words = bytes / 4;
  const Words whole =
      (Words)_mm256_maskload_epi32(static_cast<const int*>(from), (__m256i)(kWord < words));
  if (bytes % 4 == 0) return whole;
  const uint32_t odd = static_cast<const uint16_t*>(from)[2 * words];
  return whole | ((Words)(kWord == words) & odd);
}
inline void store_bytes(void* to, Words v, int bytes) {
  constexpr Words kWord = {0, 1, 2, 3, 4, 5, 6, 7};
  const uint32_t words = bytes / 4;
  _mm256_maskstore_epi32(static_cast<int*>(to), (__m256i)(kWord < words), (__m256i)v);
  if (bytes % 4 != 0) static_cast<uint16_t*>(to)[2 * words] = v[words];
}

#include "core/cpu/kernels.inl"

}  // namespace torch_ops::cpu::avx2

TORCH_OPS_END_TARGET
#endif
