// The codes of eight levels, as they lie in memory.
#pragma once

#include "quant/dynamic/cuda/vectors.cuh"

namespace torch_ops::cuda {

// An integer's code is in the low bits of this. The rest are not 0.
template <class T, class Variant>
TORCH_OPS_DEVICE uint32_t with_code(const Codec<T, Variant>& codec, float level) {
  return bits_as<uint32_t>(level + (float(codec.qparams.zero_point) + codec.rules.code_offset));
}

// Two levels in float16, scaled so that the exponent fields are those of their own format.
template <class T, class Variant>
TORCH_OPS_DEVICE uint32_t as_halves(const Codec<T, Variant>& codec, float low, float high) {
  const float rebias = codec.rules.elements.to_half;
  return narrow_pair<Half>(low * rebias, high * rebias);
}

TORCH_OPS_DEVICE uint32_t high_bytes(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, 0x7531);
}

// The bits of `x` that are set in `mask`, and those of `rest` elsewhere.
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
    // The high byte of an e2m1 level reads s000eem0.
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
