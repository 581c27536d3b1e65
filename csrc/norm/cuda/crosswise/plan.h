// Chooses the launch plan of the crosswise kernels. squares.cuh explains their method and its
// terms.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kCrosswiseColumns = 8;            // the columns that one thread holds
constexpr int kCrosswiseBackwardThreads = 512;  // this many threads use all of an SM's registers

struct CrosswisePlan {
  int bands;           // blockDim.x; a band has as many rows as a pack has elements
  int sharer_threads;  // blockDim.y: the threads that share a row, padded to fill whole warps
  int row_lanes;       // the threads that add up one row's shares
  int shared_bytes;

  std::string describe() const { return field("bands", bands) + field("sharers", sharer_threads); }
};

// These give the layout of a RowExchange in shared memory: the size of its results, and the pitch
// between the shares of two sharers. Each band's results and each sharer's shares are padded by a
// pack, which spreads them over the banks.
constexpr int exchange_results_bytes(int bands, int pack_size) {
  return bands * (pack_size + 1) * kPackBytes;
}
constexpr int exchange_pitch(int bands, int pack_size) {
  return bands * pack_size * sizeof(float) + kPackBytes;
}

// The cost terms of a plan. More bands make each contiguous access along a column longer, which
// lowers `short_reads` or `short_writes`. But they also add `threads`, so fewer blocks fit on an
// SM. `padding` is the block's threads divided by those that have columns.
struct CrosswiseTerms {
  TORCH_OPS_COST_TERMS(threads, padding, short_reads, short_writes);
};
constexpr CostTable<CrosswiseTerms> kCrosswiseForward{
    "kCrosswiseForward",
    {.threads = 0.015625, .padding = 20, .short_reads = 384, .short_writes = 640}};
constexpr CostTable<CrosswiseTerms> kCrosswiseBackward{
    "kCrosswiseBackward",
    {.threads = 0.015625, .padding = 20, .short_reads = 192, .short_writes = 640}};

// Returns the cheapest plan, or nullopt if the rows are too wide for a block. A thread exchanges
// `shares` numbers for each of its rows. `writes_columns` says that the result is transposed.
inline std::optional<CrosswisePlan> plan_crosswise(int64_t width, int pack_size, int input_bytes,
                                                   int shares, bool backward, bool writes_columns,
                                                   const Device& device) {
  // If the result has contiguous rows, a warp with more than 8 bands would write only a small part
  // of a cache line in each row.
  const int max_bands = writes_columns ? kWarpSize : 8;
  const int max_threads = backward ? kCrosswiseBackwardThreads : kMaxBlockThreads;
  const int64_t sharers = width / kCrosswiseColumns;
  Cheapest<CrosswisePlan> cheapest;
  for (int bands = 1; bands <= max_bands && bands * sharers <= max_threads; bands *= 2) {
    const int threads = round_up(bands * sharers, kWarpSize);
    const int shared_bytes = exchange_results_bytes(bands, pack_size) +
                             shares * threads / bands * exchange_pitch(bands, pack_size);
    if (shared_bytes > device.shared_bytes) continue;
    int row_lanes = 1;
    while (row_lanes < kWarpSize && 2 * row_lanes * bands * pack_size <= threads) row_lanes *= 2;
    CrosswiseTerms terms{.threads = 1.0f * threads, .padding = 1.0f * threads / (bands * sharers)};
    (writes_columns ? terms.short_writes : terms.short_reads) =
        1.0f / (bands * pack_size * input_bytes);
    cheapest.offer({bands, threads / bands, row_lanes, shared_bytes},
                   backward ? kCrosswiseBackward : kCrosswiseForward, terms);
  }
  return cheapest.plan;
}

}  // namespace torch_ops::cuda
