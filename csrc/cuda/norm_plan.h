// Launch heuristics of the norm kernels, fitted on an H100 to all widths that are multiples of 128.
//
// A plan is the cheapest of a few candidates. Costs are in percent of the kernel's time.
#pragma once

#include <algorithm>
#include <optional>

#include "common/index.h"
#include "cuda/device.h"

namespace torch_ops::cuda {

constexpr int kMaxBlockThreads = 1024;

// A block of `teams` teams (see team.cuh) with `lanes` threads each.
struct BlockShape {
  int lanes, teams;

  int threads() const { return lanes * teams; }
  // Whether a team's loads cover only a part of a cache line.
  bool is_narrow() const { return lanes < 8; }
};

// The smallest team of at least `wanted` threads, as many times as fit in `block_threads`.
inline BlockShape block_of_teams(int wanted, int block_threads) {
  int lanes = 1;
  while (lanes < wanted && lanes < kWarpSize) lanes *= 2;
  if (wanted > kWarpSize) lanes = round_up(wanted, kWarpSize);
  return {lanes, std::max(1, block_threads / lanes)};
}

// Streaming kernels: any width and alignment.

inline BlockShape plan_streaming(int64_t width) {
  constexpr int kColumnsPerThread = 16;  // spreads a thread's set-up over enough work
  return block_of_teams(std::min<int64_t>(ceil_div(width, kColumnsPerThread), kMaxBlockThreads),
                        256);
}

inline int64_t plan_column_walkers(int64_t column_blocks, const Device& device) {
  constexpr int kBlocksPerMultiprocessor = 16;  // two full waves
  return ceil_div(kBlocksPerMultiprocessor * device.multiprocessors, column_blocks);
}

// Resident forward kernel: a team holds a row in registers.

// Short tiles are compiled for small blocks, so that they take fewer registers.
constexpr int forward_threads(int packs) {
  return packs <= 4 ? 256 : kMaxBlockThreads;
}
constexpr int forward_blocks(int packs, bool needs_registers) {
  return packs > 4 ? 1 : needs_registers ? 4 : packs == 4 ? 5 : 6;
}

// Few blocks of long tiles fit a multiprocessor, so a warp has to hide its own latency: it takes no
// branch between its packs. That needs registers which wider parameters do not leave.
constexpr bool forward_is_branch_free(int packs, int input_bytes, int widest_bytes) {
  return input_bytes == widest_bytes &&
         (input_bytes == 2 ? packs > 4 : input_bytes == 4 && packs == 8);
}

// The widest 16-bit rows go past the L1 cache, so that their parameters stay in it.
constexpr bool forward_bypasses_l1(int packs, int input_bytes) {
  return input_bytes == 2 && packs == 8;
}

struct ForwardPlan {
  int packs_per_thread;
  BlockShape block;
};

inline std::optional<ForwardPlan> plan_forward(int64_t row_packs) {
  struct Tile {
    int packs;
    float cost;
  };
  constexpr Tile kTiles[] = {{2, 0}, {3, 0.3}, {4, 1.8}, {5, 1.6}, {6, 1.8}, {7, 2}, {8, 2.5}};
  constexpr float kPaddingCost = 6.5;  // for as many idle slots as busy ones
  // A team loads nothing while it adds up, and needs others on its multiprocessor to fill the gap.
  constexpr float kLoneTeamCost = 25;
  constexpr int kBlockThreads = 128;

  std::optional<ForwardPlan> best;
  float best_cost = 0;
  for (const Tile& tile : kTiles) {
    if (row_packs > tile.packs * forward_threads(tile.packs)) continue;
    const BlockShape block = block_of_teams(ceil_div(row_packs, tile.packs), kBlockThreads);
    const int teams = kMaxBlockThreads / block.lanes;
    const float cost = tile.cost + kPaddingCost * block.lanes * tile.packs / row_packs +
                       kLoneTeamCost / (teams * teams);
    if (best && cost >= best_cost) continue;
    best = {tile.packs, block};
    best_cost = cost;
  }
  return best;
}

// Resident backward kernel: one block a multiprocessor, whose teams walk over the rows.

// A column costs five registers (two sums, weight, x, gradient), so this many threads with `words`
// 32-bit words of each fill the register file.
constexpr int backward_threads(int words) {
  return words == 16 ? 512 : words == 24 ? 384 : 256;
}

struct BackwardPlan {
  int words_per_thread;
  BlockShape block;
  int cluster_blocks;
  int stages;  // rows in flight for each team
};

// `stage_bytes(words)` is the shared memory that a thread needs for one row, out of `shared_bytes`.
template <class StageBytes>
std::optional<BackwardPlan> plan_backward(int64_t row_words, StageBytes stage_bytes,
                                          int shared_bytes, const Device& device) {
  struct Choice {
    int size;
    float cost;
  };
  constexpr Choice kTiles[] = {{16, 1}, {24, 0}, {32, 0}};
  // A cluster cannot span two groups of multiprocessors, so large ones leave some idle.
  constexpr Choice kClusters[] = {{1, 0}, {2, 0.5}, {4, 2.2}, {kMaxClusterBlocks, 2}};
  constexpr float kPaddingCost = 3;              // for as many idle slots as busy ones
  constexpr float kRoundCost = 45000;            // shared by the words that a block takes at once
  constexpr float kPartialSumCost = 5.0 / 8192;  // for each word that a block writes at the end
  constexpr float kNarrowCost = 6;
  constexpr int kBytesInFlight = 28 << 10;  // more only scatters the accesses to memory

  std::optional<BackwardPlan> best;
  float best_cost = 0;
  for (const Choice& tile : kTiles) {
    const int thread_bytes = stage_bytes(tile.size);
    const int max_threads =
        std::min(backward_threads(tile.size), shared_bytes / thread_bytes / kWarpSize * kWarpSize);
    for (const Choice& cluster : kClusters) {
      const int64_t lanes = ceil_div(row_words, tile.size * cluster.size);
      if (cluster.size > 1 && (!device.runs_sm90_code || lanes < kWarpSize)) break;
      if (lanes > max_threads) continue;
      const BlockShape block = block_of_teams(lanes, max_threads);
      const float block_words = static_cast<float>(row_words) / cluster.size;
      const float cost = tile.cost + cluster.cost +
                         kPaddingCost * block.lanes * tile.size / block_words +
                         kRoundCost / (block_words * block.teams) + kPartialSumCost * block_words +
                         (block.is_narrow() ? kNarrowCost : 0);
      if (best && cost >= best_cost) continue;
      const float round_bytes = block_words * block.teams * thread_bytes / tile.size;
      const bool two_stages =
          round_bytes < kBytesInFlight && 2 * block.threads() * thread_bytes <= shared_bytes;
      best = {tile.size, block, cluster.size, two_stages ? 2 : 1};
      best_cost = cost;
    }
  }
  return best;
}

// How many of the `available` walkers should share `steps` steps.
inline int64_t plan_walkers(int64_t steps, int64_t available) {
  constexpr int kFewRounds = 24;
  const int64_t rounds = ceil_div(steps, available);
  // Where a half-empty last round would show, take the fewest walkers that need no extra round.
  return rounds <= kFewRounds ? ceil_div(steps, rounds) : available;
}

}  // namespace torch_ops::cuda
