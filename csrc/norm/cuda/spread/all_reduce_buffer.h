// The scratch memory through which blocks that share a row, but no cluster, trade their sums.
#pragma once

#include "core/cuda/device.h"
#include "core/cuda/launch.h"

namespace torch_ops::cuda {

class PdlPrefetch;

struct AllReduceBuffer {
  static constexpr int kMessageWords = 4;  // for two sums in float64
  static constexpr int kRounds = 8;        // that it holds a message of each block for

  uint64_t* words;

  static int word_count(const Device& device) { return kRounds * device.sm_count * kMessageWords; }

  // Comes before each kernel that uses it, and takes the head start which that one cannot. It has a
  // block for each SM.
  void clear(const PdlPrefetch& pdl_prefetch, Stream stream) const;
};

}  // namespace torch_ops::cuda
