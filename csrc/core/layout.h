// `Layout` maps a flat index to an element's offset in each of several strided tensors that have
// the same shape. It is built on the host, and kernels receive it by value.
#pragma once

#include "core/index.h"

namespace torch_ops {

// One offset, or one stride, for each tensor.
template <int kTensors>
struct Offsets {
  int64_t values[kTensors];

  TORCH_OPS_HOST_DEVICE int64_t& operator[](int tensor) { return values[tensor]; }
  TORCH_OPS_HOST_DEVICE int64_t operator[](int tensor) const { return values[tensor]; }

  TORCH_OPS_HOST_DEVICE void advance(int64_t steps, const Offsets& strides) {
    for (int tensor = 0; tensor < kTensors; ++tensor) values[tensor] += steps * strides[tensor];
  }
};

// The sizes and strides of up to kMaxDims dimensions. Dimension 0 is the innermost one, whose index
// changes fastest.
template <int kTensors, int kMaxDims>
class Layout {
 public:
  using Strides = Offsets<kTensors>;

  // A new layout describes a single element. `add_outer` then adds the dimensions.
  Layout() { dims_[0] = {{}, Divider(1)}; }

  // Adds a dimension outside the existing ones. It is merged into the previous dimension if the
  // strides of all tensors allow that. Returns false if more than kMaxDims would be needed.
  bool add_outer(int64_t size, const Strides& strides) {
    if (size == 1) return true;
    Dim& last = dims_[rank_ - 1];
    const int64_t last_size = last.size.divisor();
    bool continues = true;
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      continues &= strides[tensor] == last_size * last.strides[tensor];
    }
    if (last_size == 1) {
      last = {strides, Divider(size)};
    } else if (continues) {
      last.size = Divider(last_size * size);
    } else if (rank_ == kMaxDims) {
      return false;
    } else {
      dims_[rank_++] = {strides, Divider(size)};
    }
    return true;
  }

  TORCH_OPS_HOST_DEVICE int rank() const { return rank_; }
  TORCH_OPS_HOST_DEVICE int64_t size(int dim) const { return dims_[dim].size.divisor(); }
  TORCH_OPS_HOST_DEVICE const Strides& strides(int dim) const { return dims_[dim].strides; }

  // Returns whether the tensor's offset equals `index * step` for every index. With a step of 1,
  // this asks whether the tensor is contiguous.
  bool has_step(int tensor, int64_t step) const {
    for (int dim = 0; dim < rank_; step *= size(dim++)) {
      if (size(dim) > 1 && strides(dim)[tensor] != step) return false;
    }
    return true;
  }

  // Returns whether the tensor's strides are multiples of `unit`, from dimension `first_dim` on.
  bool has_multiples_of(int tensor, int64_t unit, int first_dim = 0) const {
    for (int dim = first_dim; dim < rank_; ++dim) {
      if (strides(dim)[tensor] % unit != 0) return false;
    }
    return true;
  }

  // A run is the elements from some index to the end of the innermost dimension. `offsets` locates
  // the first of them, and `length` counts them.
  struct Run {
    Offsets<kTensors> offsets;
    int64_t length;
  };

  // Returns the run that starts at `index`. With kExists, the caller promises that the index is in
  // range, so the outermost dimension needs no division.
  template <bool kExists = false>
  TORCH_OPS_HOST_DEVICE Run run_at(int64_t index) const {
    Run run{{}, size(0) - index};
    if (!kExists && rank_ == 1) {
      run.offsets.advance(index, strides(0));
      return run;
    }
    int dim = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; dim + kExists < rank_; ++dim) {
      const Divider::Result split = dims_[dim].size.divide(index);
      if (dim == 0) run.length = size(0) - split.remainder;
      run.offsets.advance(split.remainder, strides(dim));
      index = split.quotient;
    }
    if (kExists) run.offsets.advance(index, strides(dim));
    return run;
  }

  // A faster `run_at` for an index that is known to be in range.
  TORCH_OPS_HOST_DEVICE Run run_within(int64_t index) const { return run_at<true>(index); }

  TORCH_OPS_HOST_DEVICE Offsets<kTensors> offsets_at(int64_t index) const {
    return run_at(index).offsets;
  }

 private:
  struct Dim {
    Strides strides;
    Divider size;
  };

  int rank_ = 1;
  Dim dims_[kMaxDims];
};

}  // namespace torch_ops
