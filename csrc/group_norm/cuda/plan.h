// Launch plans of the group norm. A thread moves vectors of eight elements.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kGroupVecSize = 8;
constexpr int kGroupClusterThreads = 8192;
constexpr int kGroupStreamingThreads = 256;

// How many vectors of each tensor a resident thread holds: 32 registers' worth, or a little less.
constexpr int resident_vectors(int bytes_per_element) {
  return 16 / bytes_per_element;
}

// A team holds a group, and each of its threads has one channel.
struct ResidentGroupPlan {
  int channel_threads;
  int sum_lanes;  // the threads of a channel that write one partial sum
  BlockShape block;
  int cluster_blocks;

  int parts() const { return channel_threads / sum_lanes; }
};

inline std::optional<ResidentGroupPlan> plan_resident_group(int64_t channels, int64_t pixels,
                                                            int vectors, bool is_packed,
                                                            const Device& device) {
  constexpr int kBlockThreads = 320;  // several blocks on an SM cover each other's waits
  const int64_t channel_vectors = ceil_div(pixels, kGroupVecSize);
  int64_t wanted = ceil_div(channel_vectors, vectors);
  // Single elements need more lanes side by side to fill a sector.
  wanted = std::max<int64_t>(wanted, power_of_two(channel_vectors, is_packed ? 2 : 16));
  if (wanted * channels > kGroupClusterThreads) return std::nullopt;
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

// A block has a part of the pixels of some channels. Its lanes run along the adjacent direction.
struct StreamingGroupPlan {
  BlockShape block;
  int tile_channels, part_pixels;
  int64_t tiles, parts;
};

inline StreamingGroupPlan plan_streaming_group(int64_t channels, int64_t pixels, bool channels_last,
                                               bool is_packed) {
  // Shorter parts spend their time starting and ending, and longer ones leave a ragged last wave.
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
