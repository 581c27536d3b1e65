// A float of up to 8 bits, without infinities: how to round to it, and its bit patterns.
#pragma once

#include "core/element.h"

namespace torch_ops {

template <class Real>
struct SmallFloat {
  // Adding and subtracting `shift` times a power of two drops the extra bits.
  Real shift, smallest_normal;
  uint32_t dropped_bits, code_of_smallest, sign_bit;
  // Times `to_half`, a value is a float16 with its own exponent field. The code of an 8-bit
  // format then ends `below_high_byte` bits into the low byte.
  float to_half;
  int below_high_byte;

  TORCH_OPS_HOST_DEVICE constexpr SmallFloat(int exponent_bits, int mantissa_bits)
      : shift((sizeof(Real) == 4 ? 0x1p23 : 0x1p52) / (1 << mantissa_bits)),
        smallest_normal(4.0 / (1 << (1 << exponent_bits) / 2)),
        dropped_bits(23 - mantissa_bits),
        code_of_smallest((129 - (1 << exponent_bits) / 2) << mantissa_bits),
        sign_bit(1 << (exponent_bits + mantissa_bits)),
        to_half(0x1p-14 / smallest_normal),
        below_high_byte(mantissa_bits - 2) {}

  // Of a magnitude within the format's range. `Codec` does the same to vectors.
  TORCH_OPS_HOST_DEVICE Real round(Real value) const {
    const Real power = bits_as<Real>(bits_as<Bits<Real>>(value) & bits_as<Bits<Real>>(kInfinity));
    const Real addend = max_nan(power, smallest_normal) * shift;
    return value + addend - addend;
  }

  // Of a value that the format holds. A NaN gets all ones.
  TORCH_OPS_HOST_DEVICE uint32_t code_of(float value) const {
    // The sum gives subnormal numbers an exponent of their own, one below the normal ones'.
    const float size = std::fabs(value), sum = size + max_nan<float>(smallest_normal, size);
    const uint32_t code = (bits_as<uint32_t>(sum) >> dropped_bits) - code_of_smallest;
    return (code < sign_bit ? code : sign_bit - 1) + (bits_as<uint32_t>(value) >> 31) * sign_bit;
  }

 private:
  static constexpr Real kInfinity = INFINITY;
};

}  // namespace torch_ops
