// The launch plans of the group norm's CUDA kernels. In these kernels, a *vector* is the eight
// elements that a thread moves together.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kGroupVecSize = 8;
constexpr int kGroupClusterThreads = 8192;
constexpr int kGroupStreamingThreads = 256;

// Returns how many vectors of each tensor a thread of a resident kernel holds. They fill 32
// registers, or somewhat fewer. `bytes_per_element` is the sum over the tensors that it reads.
constexpr int resident_vectors(int bytes_per_element) {
  return 16 / bytes_per_element;
}

// A team holds one group in registers, and each of its threads works on a single channel.
struct ResidentGroupPlan {
  int channel_threads;  // the threads that share a channel
  int sum_lanes;        // the threads of a channel that add up to one partial sum
  BlockShape block;
  int cluster_blocks;

  int parts() const { return channel_threads / sum_lanes; }
};

// Returns no plan if a group of `channels` by `pixels` does not fit in the registers of a cluster.
inline std::optional<ResidentGroupPlan> plan_resident_group(int64_t channels, int64_t pixels,
                                                            int vectors, bool is_packed,
                                                            const Device& device) {
  // Blocks should be no larger than this, so that several fit on an SM and hide each other's waits.
  constexpr int kBlockThreads = 320;
  const int64_t channel_vectors = ceil_div(pixels, kGroupVecSize);
  int64_t wanted = ceil_div(channel_vectors, vectors);
  // Neighbouring lanes should fill a 32-byte memory sector together. That takes more lanes if they
  // move single elements than if they move packs.
  wanted = std::max<int64_t>(wanted, power_of_two(channel_vectors, is_packed ? 2 : 16));
  if (wanted * channels > kGroupClusterThreads) return std::nullopt;
  // A channel's threads are rounded up to a multiple of `lanes`, so that shuffles can add their
  // sums. We take the largest power of two that adds no more than an eighth to the threads.
  int lanes = kWarpSize;
  while (8 * round_up(wanted, lanes) > 9 * wanted) lanes /= 2;
  const int channel_threads = round_up(wanted, lanes), threads = channel_threads * channels;

  std::optional<ResidentGroupPlan> plan;
  for (int blocks : {1, 2, 3, 4, 6, 8, kMaxClusterBlocks}) {
    const BlockShape block = block_of_teams(ceil_div(threads, blocks), blocks > 1 ? 1 : 128);
    if (device.resident_clusters[blocks] == 0 || block.lanes > kMaxBlockThreads ||
        block.lanes * blocks > kGroupClusterThreads) {
      continue;
    }
    plan = {channel_threads, lanes, block, blocks};
    if (block.lanes <= kBlockThreads) break;
  }
  return plan;
}

// A streaming kernel with a ring has at most this much static shared memory. Most of it is the
// table in which a block adds up the sums of its channels.
constexpr int kGroupStreamingStaticBytes = 34 << 10;

// Returns the number of stages in a streaming kernel's ring of dynamic shared memory. A deep ring
// keeps many asynchronous copies in flight. With a single stage, nvcc 13.0 does not finish.
constexpr int streaming_stages(int stage_bytes, bool is_deep) {
  return !is_deep || stage_bytes > 8192 ? 2 : stage_bytes > 4096 ? 4 : 6;
}

// Returns the dynamic shared memory to launch a streaming kernel with. Every card from sm_80 on has
// room for a deep ring. Older cards may not, and the code for them uses a shallow one.
inline int plan_streaming_ring(int stage_bytes, const Device& device) {
  const int deep = streaming_stages(stage_bytes, true) * stage_bytes;
  const bool has_room = kGroupStreamingStaticBytes + deep <= device.shared_bytes;
  return streaming_stages(stage_bytes, has_room) * stage_bytes;
}

// The channels are cut into `tiles` and the pixels into `parts`, and a block takes one part of one
// tile. Its lanes run along the channels or the pixels, whichever are adjacent in memory.
struct StreamingGroupPlan {
  BlockShape block;
  int tile_channels, part_pixels;
  int64_t tiles, parts;
};

inline StreamingGroupPlan plan_streaming_group(int64_t channels, int64_t pixels, bool channels_last,
                                               bool is_packed) {
  // A thread takes up to this many vectors. With fewer, a block spends most of its time starting
  // and finishing. With more, the last wave of blocks leaves SMs idle for long.
  constexpr int kMostSteps = 16;
  const int64_t vectors = ceil_div(channels_last ? channels : pixels, kGroupVecSize);
  int lanes = power_of_two(ceil_div(vectors, 4), kGroupStreamingThreads);
  if (channels_last) {
    lanes = power_of_two(vectors, !is_packed ? kWarpSize : vectors % 16 == 0 ? 16 : 8);
  }
  const int teams = kGroupStreamingThreads / lanes;
  const int tile_channels = channels_last ? lanes * kGroupVecSize : teams;
  const int step = channels_last ? teams : lanes * kGroupVecSize;
  const int64_t steps = ceil_div(pixels, step);
  const int part_pixels = ceil_div(steps, ceil_div(steps, kMostSteps)) * step;
  return {{lanes, teams},
          tile_channels,
          part_pixels,
          ceil_div(channels, tile_channels),
          ceil_div(pixels, part_pixels)};
}

}  // namespace torch_ops::cuda
