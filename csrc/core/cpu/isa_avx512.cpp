// Defines the vector primitives for AVX-512, and compiles all CPU kernels with them.
// isa_portable.cpp explains what each primitive does.
#include "core/cpu/kernels.h"

#ifdef __x86_64__
TORCH_OPS_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")

namespace torch_ops::cpu::avx512 {

constexpr char kName[] = "avx512";
constexpr int kVectorBytes = 64;
#include "core/cpu/vector_types.inl"

inline Words zero_extend(Shorts v) {
  return (Words)_mm512_cvtepu16_epi32((__m256i)v);
}
inline Shorts truncate(Words v) {
  return (Shorts)_mm512_cvtepi32_epi16((__m512i)v);
}
inline Floats from_half(Shorts v) {
  return _mm512_cvtph_ps((__m256i)v);
}
inline Shorts to_half(Floats v) {
  return (Shorts)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

inline Floats round_even(Floats v) {
  return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT);
}
inline Doubles round_even(Doubles v) {
  return _mm512_roundscale_pd(v, _MM_FROUND_TO_NEAREST_INT);
}

constexpr bool kHasFusedMultiplyAdd = true;
inline Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
inline Doubles fused_multiply_add(Doubles a, Doubles b, Doubles c) {
  return _mm512_fmadd_pd(a, b, c);
}

inline uint32_t equal_lanes(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}
inline uint32_t equal_lanes(Doubles a, Doubles b) {
  return _mm512_cmp_pd_mask(a, b, _CMP_EQ_OQ);
}

inline Words load_bytes(const void* from, int bytes) {
  return (Words)_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
}
inline void store_bytes(void* to, Words v, int bytes) {
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, (__m512i)v);
}

#include "core/cpu/kernels.inl"

}  // namespace torch_ops::cpu::avx512

TORCH_OPS_END_TARGET
#endif
