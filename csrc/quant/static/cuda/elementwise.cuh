// Loads and stores packs of tensors with any strides, for kernels that treat each element by
// itself.
#pragma once

#include "core/cuda/pack.cuh"
#include "quant/static/args.h"

namespace torch_ops::cuda {

// The elements [begin, end) of a pack that lie within a run of equally spaced elements. If the run
// continues after the pack, `end` exceeds the pack's size. That tells `load_part` that it may read
// a little beyond the pack.
struct Extent {
  int begin, end;

  // Returns the extent of a pack that starts `column` elements into a run of `run` elements. A
  // negative `column` means that the pack starts before the run.
  template <int N>
  TORCH_OPS_DEVICE static Extent in_run(int64_t column, int64_t run) {
    return {column < 0 ? static_cast<int>(-column) : 0,
            static_cast<int>(smaller(run - column, 2 * N))};
  }

  TORCH_OPS_DEVICE bool is_empty() const { return end <= begin; }
  TORCH_OPS_DEVICE bool covers(int count) const { return begin == 0 && end >= count; }
};

template <class T>
TORCH_OPS_DEVICE unsigned bytes_into_pack(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % kPackBytes;
}

// Hides the stride and the extent from the compiler up to this point. It would otherwise compute
// every element's address ahead of the enclosing loop, although only a rare path needs them.
TORCH_OPS_DEVICE void derive_here(int64_t& stride, Extent& extent) {
  asm volatile("" : "+l"(stride), "+r"(extent.begin), "+r"(extent.end));
}

// Loads the elements of a pack that lie in `extent`, which must not be empty. Each element outside
// the extent gets the value of the nearest one inside it.
template <class T, int N = kPackSize<T>>
TORCH_OPS_DEVICE Pack<T, N> load_part(const T* address, int64_t stride, Extent extent) {
  using Window = PackWindow<T, N>;
  if (stride == 1 && extent.covers(N)) {
    if (bytes_into_pack(address) == 0) return load_once<N>(address);
    if (extent.covers(N + Window::kSpareBytes / sizeof(T))) {
      const unsigned skipped = bytes_into_pack(address) % Window::kSpareBytes;
      return Window::at(reinterpret_cast<const uint2*>(address - skipped / sizeof(T)))
          .pack(skipped);
    }
  }
  derive_here(stride, extent);
  address += extent.begin * stride;
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    elements[i] = *address;
    if (i >= extent.begin && i + 1 < extent.end) address += stride;
  }
  return Pack<T, N>::of_elements(elements);
}

// Stores the elements of a pack that lie in `extent`.
template <class T, int N>
TORCH_OPS_DEVICE void store_part(T* address, int64_t stride, Extent extent,
                                 const Pack<T, N>& pack) {
  if (stride == 1 && extent.covers(N) && bytes_into_pack(address) == 0) return store(address, pack);
  derive_here(stride, extent);
#pragma unroll
  for (int i = 0; i < N; ++i, address += stride) {
    if (i >= extent.begin && i < extent.end) *address = pack.element(i);
  }
}

// Returns the pack with a zero in place of each element whose bit is clear.
template <class T, int N>
TORCH_OPS_DEVICE Pack<T, N> keep_elements(const Pack<T, N>& pack, uint32_t bits) {
  T selected[N];
#pragma unroll
  for (int i = 0; i < N; ++i) selected[i] = bits >> i & 1 ? pack.element(i) : T{};
  return Pack<T, N>::of_elements(selected);
}

// The three tensor types below load or store the pack that starts at the element with a given
// number. `available` says how many of the pack's elements exist, which is fewer than N only at the
// end of the tensor. The others are loaded as zeros. `fits` says whether a type can serve a layout.

// An aligned tensor in which each element's offset is its number.
template <class T>
struct DenseTensor {
  static constexpr int N = kPackSize<T>;
  T* data;  // aligned to kPackBytes

  static bool fits(const void* data, const QuantLayout& layout) {
    return layout.has_step(0, 1) && is_pack_aligned(data);
  }

  static DenseTensor of(const void* data, const QuantLayout&) {
    return {static_cast<T*>(const_cast<void*>(data))};
  }

  TORCH_OPS_DEVICE Pack<T, N> load(int64_t index, int available) const {
    if (available == N) return load_once<N>(data + index);
    T elements[N] = {};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < available) elements[i] = data[index + i];
    }
    return Pack<T, N>::of_elements(elements);
  }

  TORCH_OPS_DEVICE void store(int64_t index, int available, const Pack<T, N>& pack) const {
    if (available == N) return cuda::store(data + index, pack);
    store_part(data + index, 1, {0, available}, pack);
  }
};

// A tensor whose rows consist of whole, aligned packs but have gaps between them, such as a slice
// of a matrix's columns. It can only be read.
template <class T>
struct SlicedTensor {
  static constexpr int N = kPackSize<T>;
  static constexpr int kMaxDims = 3;
  const T* data;
  // The sizes of the dimensions, from the innermost. The outermost one's size is not needed.
  Divider sizes[kMaxDims - 1];
  int64_t outer_strides[kMaxDims - 1];
  bool has_third_dim;

  static bool fits(const void* data, const QuantLayout& layout) {
    return layout.rank() > 1 && layout.rank() <= kMaxDims && layout.strides(0)[0] == 1 &&
           layout.size(0) % N == 0 && layout.has_multiples_of(0, N, 1) && is_pack_aligned(data);
  }

  static SlicedTensor of(const void* data, const QuantLayout& layout) {
    return {static_cast<const T*>(data),
            {Divider(layout.size(0)), Divider(layout.size(1))},
            {layout.strides(1)[0], layout.strides(layout.rank() - 1)[0]},
            layout.rank() == 3};
  }

  TORCH_OPS_DEVICE Pack<T, N> load(int64_t index, int available) const {
    if (available == 0) return {};
    auto [row, offset] = sizes[0].divide(index);
    if (has_third_dim) {
      const Divider::Result split = sizes[1].divide(row);
      row = split.remainder;
      offset += split.quotient * outer_strides[1];
    }
    return load_once<N>(data + offset + row * outer_strides[0]);
  }
};

// A tensor with any strides.
template <class T>
struct StridedTensor {
  static constexpr int N = kPackSize<T>;
  T* data;
  bool is_dense;
  QuantLayout layout;

  static StridedTensor of(const void* data, const QuantLayout& layout) {
    return {DenseTensor<T>::of(data, layout).data, DenseTensor<T>::fits(data, layout), layout};
  }

  TORCH_OPS_DEVICE Pack<T, N> load(int64_t index, int available) const {
    if (available == 0) return {};
    const QuantLayout::Run run = layout.run_within(index);
    if (run.length >= N) {
      return load_part(data + run.offsets[0], layout.strides(0)[0],
                       Extent::in_run<N>(0, run.length));
    }
    return gather(index, available);
  }

  TORCH_OPS_DEVICE void store(int64_t index, int available, const Pack<T, N>& pack) const {
    if (is_dense) return DenseTensor<T>{data}.store(index, available, pack);
    if (available == 0) return;
    const QuantLayout::Run run = layout.run_within(index);
    if (run.length >= N) {
      return store_part(data + run.offsets[0], layout.strides(0)[0], {0, N}, pack);
    }
    scatter(index, available, pack);
  }

 private:
  // `gather` and `scatter` move a pack that spans several runs. That is rare, so their code is kept
  // short rather than fast.
  TORCH_OPS_DEVICE Pack<T, N> gather(int64_t index, int available) const {
    T elements[N] = {};
    for_each(index, available, [&](int i, const T& element) { elements[i] = element; });
    return Pack<T, N>::of_elements(elements);
  }

  TORCH_OPS_DEVICE void scatter(int64_t index, int available, Pack<T, N> pack) const {
    T elements[N];
    memcpy(elements, &pack, sizeof(pack));
    for_each(index, available, [&](int i, T& element) { element = elements[i]; });
  }

  template <class Visit>
  TORCH_OPS_DEVICE void for_each(int64_t index, int available, Visit visit) const {
    QuantLayout::Run run{};
#pragma unroll 1
    for (int i = 0; i < available; ++i, --run.length) {
      if (run.length == 0) run = layout.run_within(index + i);
      visit(i, data[run.offsets[0]]);
      run.offsets.advance(1, layout.strides(0));
    }
  }
};

template <int N>
TORCH_OPS_DEVICE int available_at(int64_t index, int64_t count) {
  return max(int64_t{0}, smaller(N, count - index));
}

// Calls `body(index, available)` for this thread's pack. Threads past the end of the tensor make
// the call too, with `available` at zero, so `body` may use warp shuffles.
template <int N, class Body>
TORCH_OPS_DEVICE void with_own_pack(int64_t count, Body body) {
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  if (blockIdx.x + 1 < gridDim.x) {
    // `available` is a constant here, so this copy of the body has no bounds checks.
    body(index, N);
  } else {
    body(index, available_at<N>(index, count));
  }
}

}  // namespace torch_ops::cuda
