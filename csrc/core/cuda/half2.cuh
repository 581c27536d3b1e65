// Arithmetic on the two 16-bit elements of a word at once, with each result rounded to their type.
#pragma once

#include "core/cuda/pack.cuh"

namespace torch_ops::cuda {

template <class T>
struct Half2 {
  uint32_t word;

  __device__ __forceinline__ static Half2 of(float both) { return {narrow_pair<T>(both, both)}; }

#define TORCH_OPS_HALF2(name, instruction)                                   \
  __device__ __forceinline__ Half2 name(Half2 other) const {                 \
    if constexpr (std::is_same_v<T, Half>) {                                 \
      asm(instruction ".f16x2 %0, %1, %0;" : "+r"(other.word) : "r"(word));  \
    } else {                                                                 \
      asm(instruction ".bf16x2 %0, %1, %0;" : "+r"(other.word) : "r"(word)); \
    }                                                                        \
    return other;                                                            \
  }

  // From sm_80 on.
  TORCH_OPS_HALF2(at_most, "min.NaN")
  TORCH_OPS_HALF2(at_least, "max.NaN")
  // From sm_90 on.
  TORCH_OPS_HALF2(operator+, "add.rn")
  TORCH_OPS_HALF2(operator-, "sub.rn")
  TORCH_OPS_HALF2(operator*, "mul.rn")
  TORCH_OPS_HALF2(ones_where_equal, "set.eq.u32")

#undef TORCH_OPS_HALF2
};

}  // namespace torch_ops::cuda
