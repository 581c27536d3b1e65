// Describes a float format of up to 8 bits that has no infinities, such as e4m3 or e2m1. It rounds
// numbers to the format, and finds their bit patterns (codes).
#pragma once

#include "core/element.h"

namespace torch_ops {

template <class Real>
struct SmallFloat {
  // `shift` is the factor with which `round` pushes the bits that the format lacks out of a Real.
  Real shift, smallest_normal;
  // These are the number of float32's mantissa bits that the format lacks, the float32 bits of
  // `smallest_normal` with those bits dropped, and the sign bit of a code.
  uint32_t dropped_bits, code_of_smallest, sign_bit;
  // If a value of the format is multiplied by `to_half` and converted to float16, the exponent
  // field and the leading mantissa bits are those of its code. The code of an 8-bit format then
  // reaches `below_high_byte` bits into the float16's low byte.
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

  // Rounds a magnitude within the format's range, with ties to even. The addend is so large that
  // the sum's last bit has the format's spacing at `value`, so the addition does the rounding.
  // `Codec::encode` does the same to vectors.
  TORCH_OPS_HOST_DEVICE Real round(Real value) const {
    const Real power = bits_as<Real>(bits_as<Bits<Real>>(value) & bits_as<Bits<Real>>(kInfinity));
    const Real addend = max_nan(power, smallest_normal) * shift;
    return value + addend - addend;
  }

  // Returns the code of a value that the format holds exactly. A NaN gets a code whose exponent and
  // mantissa are all ones.
  TORCH_OPS_HOST_DEVICE uint32_t code_of(float value) const {
    // The sum doubles a normal number, and adds `smallest_normal` to a subnormal one. All subnormal
    // numbers thus get one exponent, just below those of the normal ones, as they have in a code.
    const float size = std::fabs(value), sum = size + max_nan<float>(smallest_normal, size);
    const uint32_t code = (bits_as<uint32_t>(sum) >> dropped_bits) - code_of_smallest;
    return (code < sign_bit ? code : sign_bit - 1) + (bits_as<uint32_t>(value) >> 31) * sign_bit;
  }

 private:
  static constexpr Real kInfinity = INFINITY;
};

}  // namespace torch_ops
