// Integer arithmetic for indices and addresses, and the description of a call's scratch memory.
#pragma once

#include <cstdint>

#include "core/element.h"

namespace torch_ops {

// The size of a pack: a run of neighbouring elements that a GPU thread loads or stores with one
// instruction. 16 bytes is the widest such access.
constexpr int kPackBytes = 16;

TORCH_OPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

TORCH_OPS_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

TORCH_OPS_HOST_DEVICE constexpr int64_t smaller(int64_t a, int64_t b) {
  return a < b ? a : b;
}

// Returns the smallest power of two that is at least `value`, capped at the power of two `most`.
inline int power_of_two(int64_t value, int most) {
  int power = 1;
  while (power < value && power < most) power *= 2;
  return power;
}

// Scratch memory that the caller has allocated. It is aligned to a pack, and `size` counts elements
// of the compute dtype.
struct Workspace {
  void* data;
  int64_t size;
};

// Returns whether an address is a multiple of the pack size. A null pointer counts as aligned, so
// an absent operand never rules out a vectorized kernel.
inline bool is_pack_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kPackBytes == 0;
}

// Divides non-negative 64-bit indices by a fixed divisor. It multiplies by a precomputed
// reciprocal, because GPUs have no instruction for integer division.
class Divider {
 public:
  struct Result {
    int64_t quotient, remainder;
  };

  Divider() = default;
  explicit Divider(int64_t divisor) : divisor_(divisor), reciprocal_(UINT64_MAX / divisor) {}

  TORCH_OPS_HOST_DEVICE int64_t divisor() const { return divisor_; }

  TORCH_OPS_HOST_DEVICE Result divide(int64_t value) const {
#ifdef __CUDA_ARCH__
    const int64_t estimate = __umul64hi(value, reciprocal_);
#else
    const int64_t estimate = static_cast<unsigned __int128>(value) * reciprocal_ >> 64;
#endif
    // The reciprocal is rounded down, so the estimated quotient is either exact or too small by 1.
    const int64_t rest = value - estimate * divisor_;
    return rest < divisor_ ? Result{estimate, rest} : Result{estimate + 1, rest - divisor_};
  }

 private:
  int64_t divisor_;
  uint64_t reciprocal_;
};

}  // namespace torch_ops
