// Arithmetic on the two 16-bit elements of a word at once, with each result rounded to their type.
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

// From sm_80 on.
TORCH_OPS_HALF2(half2_min, "min.NaN")
TORCH_OPS_HALF2(half2_max, "max.NaN")
// From sm_86 on. The sign of the result means nothing.
TORCH_OPS_HALF2(half2_max_magnitude, "max.NaN.xorsign.abs")
// From sm_90 on.
TORCH_OPS_HALF2(half2_add, "add.rn")
TORCH_OPS_HALF2(half2_mul, "mul.rn")
TORCH_OPS_HALF2(half2_equal, "set.eq.u32")  // all ones in each half that is equal

#undef TORCH_OPS_HALF2

}  // namespace torch_ops::cuda
