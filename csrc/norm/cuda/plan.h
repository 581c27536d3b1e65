// Helpers that the planners of all the norm's paths share. A plan is the shape of a launch, and
// core/cuda/plan_choice.h explains how cost tables choose one. The tables were fitted on an H100.
//
// No cost depends on the number of rows. A row therefore gets the same plan, and exactly the same
// result, when a batch is split into chunks.
#pragma once

#include <algorithm>

#include "core/cuda/plan_choice.h"
#include "core/index.h"

namespace torch_ops::cuda {

constexpr int kMaxBlockThreads = 1024;
constexpr int kSectorBytes = 32;  // the unit in which the L2 cache is read and written

// Returns a block whose teams have the smallest valid size of at least `wanted` threads. It holds
// as many teams as fit into `block_threads`, and at least one.
inline BlockShape block_of_teams(int wanted, int block_threads) {
  const int lanes =
      wanted > kWarpSize ? round_up(wanted, kWarpSize) : power_of_two(wanted, kWarpSize);
  return {lanes, std::max(1, block_threads / lanes)};
}

// Calls `consider(cluster_blocks, block_packs)` for a single block, and for each cluster size among
// which a row can be divided. In a cluster, each block but the last takes `block_packs` packs. That
// number is a multiple of 8, to make whole cache lines, and is at least `least_packs`.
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

// Describes, for the planners, the tensors that pass through shared memory (see staged/tiling.h).
struct StagingNeeds {
  // The sum of the element sizes of the staged tensors that are read, and of those that are
  // written.
  int read_bytes, written_bytes;
  // The smallest element size among the tensors whose columns are contiguous, or 0 if there is
  // none.
  int column_element_bytes;
  // Whether one of the tensors with contiguous columns is written.
  bool writes_columns;
  // The size of the innermost dimension of the rows.
  int64_t inner_rows;
};

// Fills in the cost terms for memory accesses, which the forward and the backward tables share.
// `splits_sectors` says that rows do not end on a sector boundary. `needs` is null unless tiles are
// staged in shared memory.
template <class Terms>
void add_access_terms(Terms& terms, BlockShape block, bool splits_sectors,
                      const StagingNeeds* needs) {
  // If a team is narrower than a warp, each access of the warp breaks into several short stretches.
  if (block.lanes < kWarpSize)
    (splits_sectors ? terms.narrow_unaligned : terms.narrow) = 1.0f / block.lanes;
  if (!needs) return;
  // A tile cannot cross the end of the rows' innermost dimension, so the last tile of that
  // dimension may have idle teams.
  terms.overhang = 1.0f * round_up(needs->inner_rows, block.teams) / needs->inner_rows;
  // Where columns are contiguous, each contiguous stretch has only one element for each team.
  if (needs->column_element_bytes == 0) return;
  (needs->writes_columns ? terms.short_writes : terms.short_reads) =
      1.0f / (block.teams * needs->column_element_bytes);
}

// Returns how much shared memory a plan may count on. An eighth is held back for the padding that
// is added later, between the lines of a tile and between the sums of the teams.
inline int without_padding(int shared_bytes) {
  return shared_bytes - shared_bytes / 8;
}

// Returns how many of the `available` splits should share `steps` steps of work, such as tiles. A
// split is a block, or a group of blocks, that loops over its own share of the rows.
inline int64_t plan_splits(int64_t steps, int64_t available) {
  constexpr int kFewRounds = 8;
  const int64_t rounds = ceil_div(steps, available);
  // With few rounds, take the fewest splits that need no extra round, so that all are equally busy.
  return rounds <= kFewRounds ? ceil_div(steps, rounds) : available;
}

}  // namespace torch_ops::cuda
