// Defines the vector primitives for any processor, and compiles all CPU kernels with them. The
// compiler maps the 16-byte vectors to SSE2, NEON or scalar code.
#include "core/cpu/kernels.h"

namespace torch_ops::cpu::portable {

constexpr char kName[] = "portable";
constexpr int kVectorBytes = 16;
#include "core/cpu/vector_types.inl"

// Returns the vector whose lane i is `lane(i)`.
template <class V, class Lane>
V from_lanes(Lane lane) {
  V v;
  for (size_t i = 0; i < sizeof(V) / sizeof(v[0]); ++i) v[i] = lane(i);
  return v;
}

// These two convert between 16-bit and 32-bit lanes. The values must fit into 16 bits.
inline Words zero_extend(Shorts v) {
  return __builtin_convertvector(v, Words);
}
inline Shorts truncate(Words v) {
  return __builtin_convertvector(v, Shorts);
}
// These two convert between the bits of fp16 numbers and floats.
inline Floats from_half(Shorts v) {
  return from_lanes<Floats>([&](int i) { return widen(Half{v[i]}); });
}
inline Shorts to_half(Floats v) {
  return from_lanes<Shorts>([&](int i) { return narrow<Half>(v[i]).bits; });
}

// Rounds each lane to the nearest integer, with ties to even.
template <class V>
V round_even(V v) {
  return from_lanes<V>([&](int i) { return std::rint(v[i]); });
}

#ifdef FP_FAST_FMAF
constexpr bool kHasFusedMultiplyAdd = true;
#else
constexpr bool kHasFusedMultiplyAdd = false;
#endif
template <class V>
V fused_multiply_add(V a, V b, V c) {
  return from_lanes<V>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}

// Returns a mask in which bit i is set if a[i] == b[i].
template <class V>
uint32_t equal_lanes(V a, V b) {
  uint32_t bits = 0;
  for (size_t i = 0; i < sizeof(V) / sizeof(a[0]); ++i) bits |= uint32_t{a[i] == b[i]} << i;
  return bits;
}

// These two move only the first `bytes` bytes of a vector, which is an even number below its size.
// They touch no memory past those bytes, and the load fills the rest with zeros.
inline Words load_bytes(const void* from, int bytes) {
  Words v{};
  memcpy(&v, from, bytes);
  return v;
}
inline void store_bytes(void* to, Words v, int bytes) {
  memcpy(to, &v, bytes);
}

#include "core/cpu/kernels.inl"

}  // namespace torch_ops::cpu::portable
