// Maps a flat index to the offset of an element in each of several strided tensors of one shape.
#pragma once

#include "core/index.h"

namespace torch_ops {

template <int kTensors>
struct Offsets {
  int64_t values[kTensors];

  TORCH_OPS_HOST_DEVICE int64_t& operator[](int tensor) { return values[tensor]; }
  TORCH_OPS_HOST_DEVICE int64_t operator[](int tensor) const { return values[tensor]; }

  TORCH_OPS_HOST_DEVICE void advance(int64_t steps, const Offsets& strides) {
    for (int tensor = 0; tensor < kTensors; ++tensor) values[tensor] += steps * strides[tensor];
  }
};

// Dimensions are numbered from the innermost.
template <int kTensors, int kMaxDims>
class Layout {
 public:
  using Strides = Offsets<kTensors>;

  // A single element.
  Layout() { dims_[0] = {{}, Divider(1)}; }

  // Adds a dimension outside those present, merging it with its neighbour where all strides allow.
  // Returns false if there is no room for it.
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

  // Whether each of the tensor's offsets is the index times `step`.
  bool has_step(int tensor, int64_t step) const {
    for (int dim = 0; dim < rank_; step *= size(dim++)) {
      if (size(dim) > 1 && strides(dim)[tensor] != step) return false;
    }
    return true;
  }

  // Whether each of the tensor's offsets is a multiple of `unit`, leaving out inner dimensions.
  bool has_multiples_of(int tensor, int64_t unit, int first_dim = 0) const {
    for (int dim = first_dim; dim < rank_; ++dim) {
      if (strides(dim)[tensor] % unit != 0) return false;
    }
    return true;
  }

  // From an index to the end of the innermost dimension.
  struct Run {
    Offsets<kTensors> offsets;
    int64_t length;
  };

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

  // The same with one division less, for an index that is known to exist.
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
