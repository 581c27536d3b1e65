// Instructions that work on two fp16 or bf16 elements at once, held in one 32-bit word. Each result
// is rounded to the elements' type.
#pragma once

#include "core/cuda/pack.cuh"

namespace torch_ops::cuda {

#define TORCH_OPS_HALF2(name, instruction)                       \
  template <class T>                                             \
  TORCH_OPS_DEVICE uint32_t name(uint32_t x, uint32_t y) {       \
    if constexpr (std::is_same_v<T, Half>) {                     \
      asm(instruction ".f16x2 %0, %1, %0;" : "+r"(y) : "r"(x));  \
    } else {                                                     \
      asm(instruction ".bf16x2 %0, %1, %0;" : "+r"(y) : "r"(x)); \
    }                                                            \
    return y;                                                    \
  }

// The minimum and the maximum propagate NaN. They need sm_80 or later.
TORCH_OPS_HALF2(half2_min, "min.NaN")
TORCH_OPS_HALF2(half2_max, "max.NaN")
// This gives the larger magnitude, with a sign that the caller must ignore. It needs sm_86 or
// later.
TORCH_OPS_HALF2(half2_max_magnitude, "max.NaN.xorsign.abs")
// These need sm_90 or later.
TORCH_OPS_HALF2(half2_add, "add.rn")
TORCH_OPS_HALF2(half2_mul, "mul.rn")
TORCH_OPS_HALF2(half2_equal, "set.eq.u32")  // sets all bits of each half where x == y

#undef TORCH_OPS_HALF2

}  // namespace torch_ops::cuda
