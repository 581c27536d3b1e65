// The frame of an elementwise kernel: any layout in, a dense tensor out, a pack at a time.
#pragma once

#include "common/quant.h"
#include "cuda/pack.cuh"

namespace torch_ops::cuda {

// A source gives the pack of elements that starts at a flat index. `available` says how many of
// them exist; the rest read as zero.

template <class T>
struct DenseSource {
  static constexpr int N = kPackSize<T>;
  const T* data;  // aligned to kPackBytes

  __device__ __forceinline__ Pack<T, N> load(int64_t index, int available) const {
    if (available == N) return load_once<N>(data + index);
    T elements[N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < available) elements[i] = data[index + i];
    }
    return Pack<T, N>::of_elements(elements);
  }
};

template <class T>
struct StridedSource {
  static constexpr int N = kPackSize<T>;
  const T* data;
  QuantLayout layout;

  __device__ __forceinline__ Pack<T, N> load(int64_t index, int available) const {
    T elements[N] = {};
    QuantLayout::Run run{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i >= available) break;
      if (run.length == 0) run = layout.run_at(index + i);
      elements[i] = data[run.offsets[0]];
      run.offsets.advance(1, layout.strides(0));
      --run.length;
    }
    return Pack<T, N>::of_elements(elements);
  }
};

template <class T, int N>
__device__ __forceinline__ void store_first(T* address, const Pack<T, N>& pack, int available) {
  if (available == N) return store(address, pack);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < available) address[i] = pack.element(i);
  }
}

// Calls `body(index, available)` on this thread's pack. Whole warps make the call, with `available`
// at zero past the end.
template <int N, class Body>
__device__ __forceinline__ void with_own_pack(int64_t count, Body body) {
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  if (blockIdx.x + 1 < gridDim.x) {
    body(index, N);  // a constant, so this copy of the body has no bounds checks
  } else {
    body(index, static_cast<int>(max(int64_t{0}, min(int64_t{N}, count - index))));
  }
}

}  // namespace torch_ops::cuda
