// Launch heuristics of the norm kernels, fitted on an H100. Further ones are in
// norm/cuda/resident/forward_plan.h, norm/cuda/resident/backward_plan.h and
// norm/cuda/spread/plan.h.
//
// A plan is the cheapest of a few candidates. Costs are roughly percent of the kernel's time. None
// depends on the number of rows, so a batch split into chunks gives the same bits.
#pragma once

#include <algorithm>

#include "core/cuda/device.h"
#include "core/cuda/plan_choice.h"
#include "core/index.h"

namespace torch_ops::cuda {

constexpr int kMaxBlockThreads = 1024;
constexpr int kSectorBytes = 32;  // the unit in which the L2 cache is read and written

// The smallest team of at least `wanted` threads, as many times as fit in `block_threads`.
inline BlockShape block_of_teams(int wanted, int block_threads) {
  int lanes = 1;
  while (lanes < wanted && lanes < kWarpSize) lanes *= 2;
  if (wanted > kWarpSize) lanes = round_up(wanted, kWarpSize);
  return {lanes, std::max(1, block_threads / lanes)};
}

// Calls `consider(cluster_blocks, block_packs)` for each way to share a row among the blocks of a
// cluster. All but the last take whole cache lines, and at least `least_packs`.
template <class Consider>
void for_each_cluster(int64_t row_packs, int least_packs, const Device& device, Consider consider) {
  consider(1, row_packs);
  for (int blocks : {2, 3, 4, 6, 8, kMaxClusterBlocks}) {
    if (row_packs < int64_t{least_packs} * blocks) break;
    const int64_t block_packs = round_up(ceil_div(row_packs, blocks), 8);
    if (device.resident_clusters[blocks] > 0 && block_packs * (blocks - 1) < row_packs) {
      consider(blocks, block_packs);
    }
  }
}

// A warp's accesses fall apart into one stretch for each of its teams. Short stretches cost more,
// and more again where they split sectors.
struct NarrowCost {
  float aligned, unaligned;

  float of(BlockShape block, bool splits_sectors) const {
    return block.lanes < kWarpSize ? (splits_sectors ? unaligned : aligned) / block.lanes : 0;
  }
};

// What a plan has to know about the tensors that go through shared memory (see tiling.h).
struct StagingNeeds {
  int read_bytes, written_bytes;  // for one element of each
  int column_element_bytes;       // the least of those whose lines are columns, or 0
  bool writes_columns;
  int64_t inner_rows;
};

// The cost of tiles of `teams` rows: for hanging over the end of a segment, and for short lines.
inline float staging_cost(const StagingNeeds& needs, int teams) {
  const float overhang = 100.0f * round_up(needs.inner_rows, teams) / needs.inner_rows;
  if (needs.column_element_bytes == 0) return overhang;
  return overhang +
         (needs.writes_columns ? 2500.0f : 700.0f) / (teams * needs.column_element_bytes);
}

// The shared memory that a plan may count on, before lines and teams are padded.
inline int without_padding(int shared_bytes) {
  return shared_bytes - shared_bytes / 8;
}

// How many of the `available` splits should share `steps` steps.
inline int64_t plan_splits(int64_t steps, int64_t available) {
  constexpr int kFewRounds = 24;
  const int64_t rounds = ceil_div(steps, available);
  // Where a half-empty last round would show, take the fewest splits that need no extra round.
  return rounds <= kFewRounds ? ceil_div(steps, rounds) : available;
}

// Crosswise kernels.

constexpr int kCrosswiseColumns = 8;            // a thread's
constexpr int kCrosswiseBackwardThreads = 512;  // these fill an SM's registers

struct CrosswisePlan {
  int bands;           // of as many rows as a pack has elements, along x
  int sharer_threads;  // along y
  int row_lanes;       // the threads that add up one row's shares
};

// More bands make each column's stretch of memory longer, but leave fewer blocks on a
// SM to cover for each other. `band_bytes` is what a band adds to that stretch.
inline std::optional<CrosswisePlan> plan_crosswise(int64_t width, int pack_size, int band_bytes,
                                                   bool backward, bool writes_columns) {
  constexpr float kThreadCost = 1.0 / 64;
  constexpr float kPaddingCost = 20;  // for as many idle threads as busy ones
  const float stretch_cost = writes_columns ? 640 : backward ? 192 : 384;
  // Beyond this, a warp would write less than a line of each row.
  const int max_bands = writes_columns ? kWarpSize : 8;
  const int max_threads = backward ? kCrosswiseBackwardThreads : kMaxBlockThreads;

  const int64_t sharers = width / kCrosswiseColumns;
  Cheapest<CrosswisePlan> cheapest;
  for (int bands = 1; bands <= max_bands && bands * sharers <= max_threads; bands *= 2) {
    const int threads = round_up(bands * sharers, kWarpSize);
    int row_lanes = 1;
    while (row_lanes < kWarpSize && 2 * row_lanes * bands * pack_size <= threads) row_lanes *= 2;
    cheapest.offer({bands, threads / bands, row_lanes},
                   kThreadCost * threads + stretch_cost / (bands * band_bytes) +
                       kPaddingCost * threads / (bands * sharers));
  }
  return cheapest.plan();
}

// Streaming kernels.

constexpr int kStreamingThreads = 256;
constexpr int kStreamingBatch = 4;  // the packs of each tensor that a thread has in flight
// Of the backward pass's last step, whose threads also hold sums for the parameter gradients.
constexpr int kStreamingBlocksPerSm = 2;

inline BlockShape plan_streaming_block(int64_t wanted_lanes) {
  return block_of_teams(std::min<int64_t>(wanted_lanes, kStreamingThreads), kStreamingThreads);
}

// How many splits share the `batches` of rows, when each has a block for each of the `parts`.
inline int64_t plan_streaming_splits(int64_t batches, int64_t parts, const Device& device) {
  const int blocks = kStreamingBlocksPerSm * device.sm_count;
  return std::clamp<int64_t>(blocks / parts, 1, batches);
}

}  // namespace torch_ops::cuda
