// With programmatic dependent launch (PDL), a kernel starts before the previous one ends, and has
// to wait for it. Its blocks use that wait to prefetch the inputs that they will read first into
// the L2 cache.
#pragma once

#include "core/cuda/pack.cuh"
#include "norm/args.h"

namespace torch_ops::cuda {

// Up to kMaxSpans spans of memory to prefetch. The host adds the spans, and each of the kernel's
// `blocks` prefetches an equal share of each. Every span must start at a multiple of kPackBytes.
class PdlPrefetch {
 public:
  explicit PdlPrefetch(int blocks) : blocks_(blocks) {}

  void add(const void* start, int64_t bytes) {
    if (start == nullptr) return;
    share_bytes_[spans_] = bytes / blocks_ & -kPackBytes;
    ends_[spans_++] = static_cast<const char*>(start) + (bytes & -kPackBytes);
  }

  // Adds the start of the input, which a forward pass reads first. The input must be contiguous.
  void add_first_rows(const NormForward& args, int most_bytes) {
    const NormTensor& input = args.tensors[NormForward::kInput];
    add(input.data, smaller(args.rows * args.width * element_bytes(input.dtype), most_bytes));
  }

  // Adds the ends of the input and of the incoming gradient, which a backward pass reads first.
  // Both must be contiguous.
  void add_last_rows(const NormBackward& args, int most_bytes) {
    for (int tensor : {NormBackward::kInput, NormBackward::kGradOutput}) {
      const NormTensor& read = args.tensors[tensor];
      const int64_t bytes = args.rows * args.width * element_bytes(read.dtype) & -kPackBytes;
      const int64_t taken = smaller(bytes, most_bytes);
      add(read.as<char>() + bytes - taken, taken);
    }
  }

  TORCH_OPS_DEVICE void prefetch() const {
    if (threadIdx.x != 0 || threadIdx.y != 0) return;
    const int from_end = blockIdx.x * gridDim.y + blockIdx.y + 1;
#pragma unroll
    for (int span = 0; span < kMaxSpans; ++span) {
      const int bytes = share_bytes_[span];
      if (bytes > 0) prefetch_to_l2(ends_[span] - from_end * bytes, bytes);
    }
  }

 private:
  static constexpr int kMaxSpans = 3;
  const char* ends_[kMaxSpans] = {};
  int share_bytes_[kMaxSpans] = {};
  int blocks_, spans_ = 0;
};

}  // namespace torch_ops::cuda
