// Maps a flat index to the offset of an element in a strided tensor.
#pragma once

#include "common/index.h"

namespace torch_ops {

class Layout {
 public:
  // Every kept dimension has a size of 2 or more, so a 64-bit element count never needs more.
  static constexpr int kMaxDims = 63;

  // A stretch of elements that lie `inner_stride()` apart.
  struct Run {
    int64_t offset, length;
  };

  // A single element.
  Layout() { dims_[0] = {Divider(1), 1}; }

  // Adds a dimension outside those present, merging it with its neighbour where strides allow.
  void add_outer(int64_t size, int64_t stride) {
    if (size == 1) return;
    Dim& last = dims_[rank_ - 1];
    const int64_t last_size = last.size.divisor();
    if (last_size == 1) {
      last = {Divider(size), stride};
    } else if (stride == last_size * last.stride) {
      last.size = Divider(last_size * size);
    } else {
      dims_[rank_++] = {Divider(size), stride};
    }
  }

  bool is_flat() const { return rank_ == 1 && inner_stride() == 1; }

  TORCH_OPS_HOST_DEVICE int64_t inner_stride() const { return dims_[0].stride; }

  // The run from flat index `index` to the end of the innermost dimension.
  TORCH_OPS_HOST_DEVICE Run run_at(int64_t index) const {
    Divider::Result split = dims_[0].size.divide(index);
    Run run{split.remainder * inner_stride(), dims_[0].size.divisor() - split.remainder};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int dim = 1; dim < rank_; ++dim) {
      split = dims_[dim].size.divide(split.quotient);
      run.offset += split.remainder * dims_[dim].stride;
    }
    return run;
  }

 private:
  struct Dim {
    Divider size;
    int64_t stride;
  };

  int rank_ = 1;
  Dim dims_[kMaxDims];  // innermost first
};

}  // namespace torch_ops
