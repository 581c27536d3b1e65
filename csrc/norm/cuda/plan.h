// What the launch plans of the norm's paths share. Their tables were fitted on an H100.
//
// No cost depends on the number of rows, so a batch that is split into chunks gives the same bits.
#pragma once

#include <algorithm>

#include "core/cuda/plan_choice.h"
#include "core/index.h"

namespace torch_ops::cuda {

constexpr int kMaxBlockThreads = 1024;
constexpr int kSectorBytes = 32;  // the unit in which the L2 cache is read and written

// The smallest team of at least `wanted` threads, as many times as fit in `block_threads`.
inline BlockShape block_of_teams(int wanted, int block_threads) {
  const int lanes =
      wanted > kWarpSize ? round_up(wanted, kWarpSize) : power_of_two(wanted, kWarpSize);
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

// What a plan has to know about the tensors that go through shared memory (see tiling.h).
struct StagingNeeds {
  int read_bytes, written_bytes;  // for one element of each
  int column_element_bytes;       // the least of those whose lines are columns, or 0
  bool writes_columns;
  int64_t inner_rows;
};

// Fills in the terms that the forward and the backward tables have in common.
template <class Terms>
void add_access_terms(Terms& terms, BlockShape block, bool splits_sectors,
                      const StagingNeeds* needs) {
  // Teams that are narrower than a warp break its accesses into short stretches.
  if (block.lanes < kWarpSize)
    (splits_sectors ? terms.narrow_unaligned : terms.narrow) = 1.0f / block.lanes;
  if (!needs) return;
  // A tile may reach past the innermost dimension of the rows, and its columns are short lines.
  terms.overhang = 1.0f * round_up(needs->inner_rows, block.teams) / needs->inner_rows;
  if (needs->column_element_bytes == 0) return;
  (needs->writes_columns ? terms.short_writes : terms.short_reads) =
      1.0f / (block.teams * needs->column_element_bytes);
}

// The shared memory that a plan may count on, before lines and teams are padded.
inline int without_padding(int shared_bytes) {
  return shared_bytes - shared_bytes / 8;
}

// How many of the `available` splits should share `steps` steps.
inline int64_t plan_splits(int64_t steps, int64_t available) {
  constexpr int kFewRounds = 8;
  const int64_t rounds = ceil_div(steps, available);
  // With few rounds, take the fewest splits that need no extra round, so that all are equally busy.
  return rounds <= kFewRounds ? ceil_div(steps, rounds) : available;
}

}  // namespace torch_ops::cuda
