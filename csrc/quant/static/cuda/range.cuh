// Finds the lowest and the highest element of a pack, and merges such ranges. If any element is
// NaN, both ends of the range are NaN.
#pragma once

#include "core/cuda/half2.cuh"
#include "quant/static/segments.h"

namespace torch_ops::cuda {

template <class Real>
TORCH_OPS_DEVICE Pair<Real> merge_ranges(Pair<Real> a, Pair<Real> b) {
  return {min_nan(a.first, b.first), max_nan(a.second, b.second)};
}

template <class T, int N>
TORCH_OPS_DEVICE Pair<Compute<T>> range_of(const Pack<T, N>& x) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    uint32_t low = x.words[0], high = low;
#pragma unroll
    for (int i = 1; i < x.kWords; ++i) {
      low = half2_min<T>(low, x.words[i]);
      high = half2_max<T>(high, x.words[i]);
    }
    const Pack<T, 4> ends{low, high};
    return {min_nan(ends[0], ends[1]), max_nan(ends[2], ends[3])};
  }
#endif
  Pair<Compute<T>> range{x[0], x[0]};
#pragma unroll
  for (int i = 1; i < N; ++i) range = merge_ranges(range, {x[i], x[i]});
  return range;
}

}  // namespace torch_ops::cuda
