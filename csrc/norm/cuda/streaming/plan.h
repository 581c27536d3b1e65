// The launch plans of the streaming kernels, which are simple formulas. parts.cuh describes those
// kernels.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kStreamingThreads = 256;
constexpr int kStreamingBatch = 4;  // the packs of each tensor that a thread has in flight
// The blocks on each SM in the last step of the backward pass. Its threads need many registers,
// because they also hold the sums for the parameter gradients.
constexpr int kStreamingBlocksPerSm = 2;

inline BlockShape plan_streaming_block(int64_t wanted_lanes) {
  return block_of_teams(std::min<int64_t>(wanted_lanes, kStreamingThreads), kStreamingThreads);
}

// Returns how many splits share the `batches` of rows. A split has one block for each of the
// `parts` of a row, and there are as many splits as can run at once.
inline int64_t plan_streaming_splits(int64_t batches, int64_t parts, const Device& device) {
  const int blocks = kStreamingBlocksPerSm * device.sm_count;
  return std::clamp<int64_t>(blocks / parts, 1, batches);
}

}  // namespace torch_ops::cuda
