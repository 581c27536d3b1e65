// Converts eight levels to the codes that are stored for them, which take eight bytes or eight
// nibbles.
#pragma once

#include "quant/dynamic/cuda/vectors.cuh"

namespace torch_ops::cuda {

// Returns a word whose low bits are the code of an integer level. The higher bits are not zero, so
// the caller must mask them off.
template <class T, class Variant>
TORCH_OPS_DEVICE uint32_t with_code(const Codec<T, Variant>& codec, float level) {
  return bits_as<uint32_t>(level + (float(codec.qparams.zero_point) + codec.rules.code_offset));
}

// Converts two levels of a float format to float16. They are scaled so that each exponent field is
// that of the level's code.
template <class T, class Variant>
TORCH_OPS_DEVICE uint32_t as_halves(const Codec<T, Variant>& codec, float low, float high) {
  const float rebias = codec.rules.elements.to_half;
  return narrow_pair<Half>(low * rebias, high * rebias);
}

// Gathers the high bytes of the four 16-bit halves of two words.
TORCH_OPS_DEVICE uint32_t high_bytes(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7531);
}

// Takes from `x` the bits that are set in `mask`, and the other bits from `rest`.
TORCH_OPS_DEVICE uint32_t select_bits(uint32_t mask, uint32_t x, uint32_t rest) {
  return (x & mask) | (rest & ~mask);
}

template <class T, class Variant, class Real>
TORCH_OPS_DEVICE uint2 bytes_of(const Codec<T, Variant>& codec, const Wide8<Real>& levels) {
  const auto pair = [&](int i) -> uint32_t {
    if constexpr (Variant::kIsFloat) {
      const uint32_t halves = as_halves(codec, levels[i], levels[i + 1]);
      return select_bits(0x80008000, halves, halves << codec.rules.elements.below_high_byte);
    } else {
      return __byte_perm(with_code(codec, levels[i]), with_code(codec, levels[i + 1]), 0x4400);
    }
  };
  return {high_bytes(pair(0), pair(2)), high_bytes(pair(4), pair(6))};
}

template <class T, class Variant, class Real>
TORCH_OPS_DEVICE uint32_t nibbles_of(const Codec<T, Variant>& codec, const Wide8<Real>& levels) {
  if constexpr (Variant::kIsFloat) {
    // As a float16, an e2m1 level has the high byte s000eem0 (sign, exponent, mantissa). The shifts
    // below close the gap, and put the even levels in the low nibbles and the odd ones in the high.
    const auto bytes = [&](int i) {
      return high_bytes(as_halves(codec, levels[i], levels[i + 2]),
                        as_halves(codec, levels[i + 4], levels[i + 6]));
    };
    const uint32_t even = bytes(0), odd = bytes(1);
    return select_bits(0x0f0f0f0f, select_bits(0x08080808, even >> 4, even >> 1),
                       select_bits(0x80808080, odd, odd << 3));
  } else {
    uint32_t nibbles = 0;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) nibbles += (with_code(codec, levels[i]) & 0xf) << 4 * i;
    return nibbles;
  }
}

}  // namespace torch_ops::cuda
