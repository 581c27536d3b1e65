// Reductions of any small value, with any function that merges two of them.
#pragma once

#include "core/cuda/device.h"
#include "core/element.h"

namespace torch_ops::cuda {

// Merges a value over each aligned set of `lanes` threads, which must be a power of two. Every
// thread gets the result.
template <class Value, class Merge>
TORCH_OPS_DEVICE Value merge_in_warp(Value own, int lanes, Merge merge) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
    uint32_t words[sizeof(Value) / 4];
    memcpy(words, &own, sizeof(own));
#pragma unroll
    for (uint32_t& word : words) word = __shfl_xor_sync(kAllLanes, word, distance);
    Value other;
    memcpy(&other, words, sizeof(other));
    own = merge(own, other);
  }
  return own;
}

// Merges values over the warps of a block, in a fixed order. Each warp has `columns` separate
// values, and the lane with the number `column` supplies each. A kernel may call this only once for
// each type of value, because no barrier protects the shared memory from a second call.
template <int kSlots, class Value, class Merge>
TORCH_OPS_DEVICE Value merge_warps(Value own, int column, int columns, Merge merge) {
  __shared__ Value slots[kSlots];
  if (threadIdx.x % kWarpSize == column) slots[threadIdx.x / kWarpSize * columns + column] = own;
  __syncthreads();
  own = slots[column];
#pragma unroll 1
  for (int warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    own = merge(own, slots[warp * columns + column]);
  }
  return own;
}

}  // namespace torch_ops::cuda
