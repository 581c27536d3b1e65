// Launch plans of the crosswise kernels.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kCrosswiseColumns = 8;            // a thread's
constexpr int kCrosswiseBackwardThreads = 512;  // these fill an SM's registers

struct CrosswisePlan {
  int bands;           // of as many rows as a pack has elements, along x
  int sharer_threads;  // along y
  int row_lanes;       // the threads that add up one row's shares
  int shared_bytes;

  std::string describe() const { return field("bands", bands) + field("sharers", sharer_threads); }
};

// The two parts of a RowExchange. Both are padded by a pack, which spreads them over the banks.
constexpr int exchange_results_bytes(int bands, int pack_size) {
  return bands * (pack_size + 1) * kPackBytes;
}
constexpr int exchange_pitch(int bands, int pack_size) {
  return bands * pack_size * sizeof(float) + kPackBytes;
}

// More bands make a column's stretch of memory longer, but leave fewer blocks on an SM.
struct CrosswiseTerms {
  TORCH_OPS_COST_TERMS(threads, padding, short_reads, short_writes);
};
constexpr CostTable<CrosswiseTerms> kCrosswiseForward{
    "kCrosswiseForward",
    {.threads = 0.015625, .padding = 20, .short_reads = 384, .short_writes = 640}};
constexpr CostTable<CrosswiseTerms> kCrosswiseBackward{
    "kCrosswiseBackward",
    {.threads = 0.015625, .padding = 20, .short_reads = 192, .short_writes = 640}};

// A thread has `shares` numbers for each of its rows to exchange.
inline std::optional<CrosswisePlan> plan_crosswise(int64_t width, int pack_size, int input_bytes,
                                                   int shares, bool backward, bool writes_columns,
                                                   const Device& device) {
  // Beyond this, a warp would write less than a line of each row.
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
