// Launch heuristics of the resident backward kernel. See norm/cuda/plan.h.
#pragma once

#include <cmath>
#include <numeric>

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// A column costs five registers (two sums, weight, x, gradient), so this many threads with `words`
// 32-bit words of each fill the register file.
constexpr int backward_threads(int words) {
  return words == 16 ? 512 : words == 24 ? 384 : 256;
}

// Of each input, which the L2 cache is asked for before the kernel may read.
constexpr int kPdlPrefetchBytes = 2 << 20;

struct BackwardPlan {
  int words_per_thread;
  BlockShape block;
  int cluster_blocks;
  int block_packs;  // a block's share of a row
  int blocks_per_sm;
  int stages;  // rows in flight for each team

  int resident_splits(const Device& device) const {
    return blocks_per_sm * device.resident_clusters[cluster_blocks];
  }
};

enum class BackwardKind { kDirect, kPeeled, kStaged };

struct BackwardProblem {
  BackwardKind kind;
  int64_t width;
  int pack_size, input_bytes, real_bytes;
  StagingNeeds needs;
  int shared_bytes;

  // The tiles after which a team's rows start at the same place in a pack again.
  int period(int teams) const {
    return kind == BackwardKind::kPeeled ? pack_size / std::gcd(width * teams, pack_size) : 1;
  }
};

// A split's tiles must lie a multiple of the period apart, so the splits come in periods. Where
// that leaves many idle, they take all but one tile of each period, and a second launch the rest.
struct SplitPlan {
  int splits, launches;

  // `affordable` counts the splits of all launches.
  static SplitPlan largest(int period, int resident, int affordable) {
    const auto whole = [](int count, int unit) { return count - count % unit; };
    const int once = whole(std::min(resident, affordable), period);
    const int twice = period > 2 ? whole(std::min(resident, affordable / 2), period - 1) : 0;
    return 2 * twice >= 3 * once && twice > 0 ? SplitPlan{twice, 2} : SplitPlan{once, 1};
  }
};

inline SplitPlan plan_periodic_splits(int64_t tiles, int period, int resident, int affordable) {
  constexpr int kManyPeriods = 8;
  const int available = std::min(resident, affordable);
  if (period == 1 || tiles <= available)
    return {static_cast<int>(plan_splits(tiles, available)), 1};
  SplitPlan split_plan = SplitPlan::largest(period, resident, affordable);
  // With an even number of periods, some splits would get only rows that split sectors, and lag.
  if (split_plan.splits >= kManyPeriods * period && split_plan.splits % (2 * period) == 0)
    split_plan.splits -= period;
  return split_plan;
}

struct BackwardCosts {
  float tiles[3];      // of 16, 24 and 32 words
  float padding;       // for as many idle slots as busy ones
  float round;         // for an SM that takes 8192 words at a time
  float partial_sums;  // for a million words of them
  float idle;          // for leaving all SMs idle
  float cluster;       // for each doubling
  float short_share;  // in a cluster, for each word fewer than 32 that a thread has for an exchange
  float padded_share;  // the same where packs have eight elements, for as many idle slots as busy
  float extra_block;   // on an SM
  float lone_team;     // for having no other to cover its waits
  NarrowCost narrow;
};

// clang-format off
constexpr BackwardCosts kDirectBackwardCosts{{3, 2.5, 0},  1, 16,  8,  16, 1,   0,   0.625,  0.7,  0, {70, 130}};
constexpr BackwardCosts kPeeledBackwardCosts{{0, 0,   0},  6, 20, 14, 110, 1.5, 0.4, 0,      0.8, 14, {74, 120}};
constexpr BackwardCosts kStagedBackwardCosts{{2, 0,   3}, 15, 18,  2,  48, 2.5, 0,   0,     -0.3,  0, {20,  20}};
// clang-format on

// A second stage keeps memory busy while a thread computes, which takes longest on 16-bit rows.
// Otherwise more bytes in flight only scatter the accesses to memory.
inline bool wants_two_stages(const BackwardProblem& problem, BlockShape block) {
  if (problem.kind == BackwardKind::kStaged) return true;
  return problem.input_bytes == 2 && (problem.kind == BackwardKind::kDirect || block.lanes > 8);
}

inline float backward_cost(const BackwardProblem& problem, const BackwardPlan& plan,
                           SplitPlan split_plan, const Device& device) {
  // Tiles that are only read through shared memory plan as direct ones do, so that a gradient of
  // stride 0 gives the bits of its dense copy.
  const bool staged = problem.needs.written_bytes > 0 || problem.needs.column_element_bytes > 0;
  const BackwardCosts& costs = problem.kind == BackwardKind::kPeeled ? kPeeledBackwardCosts
                               : staged                              ? kStagedBackwardCosts
                                                                     : kDirectBackwardCosts;
  constexpr float kLaunchCost = 10;
  const BlockShape block = plan.block;
  const int blocks = plan.blocks_per_sm;
  const float words = plan.block_packs * problem.pack_size * problem.real_bytes / 4;
  const float busy = 1.0f * split_plan.splits * plan.cluster_blocks / (blocks * device.sm_count);
  const float slots = block.lanes * plan.words_per_thread / words;  // for each busy one
  const float short_share =
      costs.short_share + (problem.pack_size == 8 ? costs.padded_share * (slots - 1) : 0);
  return costs.tiles[plan.words_per_thread / 8 - 2] + costs.padding * slots +
         costs.round * 8192 / (words * block.teams * blocks) +
         costs.partial_sums * split_plan.splits * split_plan.launches * problem.width *
             problem.real_bytes / 4e6f +
         kLaunchCost * (split_plan.launches - 1) + costs.idle * (1 - busy) +
         costs.cluster * std::log2(static_cast<float>(plan.cluster_blocks)) +
         (plan.cluster_blocks > 1 ? short_share * (32 - plan.words_per_thread) : 0) +
         costs.extra_block * (blocks - 1) + (blocks * block.teams == 1 ? costs.lone_team : 0) +
         costs.narrow.of(block, problem.width * problem.input_bytes % kSectorBytes != 0) +
         (staged ? staging_cost(problem.needs, block.teams) : 0);
}

inline std::optional<BackwardPlan> plan_backward(const BackwardProblem& problem,
                                                 const Device& device) {
  constexpr int kLeastBlockWords = 1024;  // in a cluster, whose teams must be whole warps
  const bool peeled = problem.kind == BackwardKind::kPeeled;
  // A 16-bit row this short would mostly be stored an element at a time, and does better staged.
  constexpr int kLeastPeeledWidth = 49;
  if (peeled && problem.input_bytes == 2 && problem.width < kLeastPeeledWidth) return std::nullopt;
  const int most_shift =
      peeled ? problem.pack_size - std::gcd(problem.width, problem.pack_size) : 0;
  const int64_t row_packs = ceil_div(problem.width + most_shift, problem.pack_size);
  const int pack_words = problem.pack_size * problem.real_bytes / 4;

  const int shared_bytes = without_padding(problem.shared_bytes);
  // Fewer than four lanes would split sectors in every access.
  const int least_lanes = problem.needs.written_bytes == 0 && row_packs >= 4 ? 4 : 1;

  Cheapest<BackwardPlan> cheapest;
  const auto consider = [&](int cluster, int64_t packs, int words) {
    const int columns = words * 4 / problem.real_bytes;
    const int stage_bytes = columns * problem.needs.read_bytes + 2 * problem.real_bytes;
    const int thread_bytes = stage_bytes + columns * problem.needs.written_bytes;
    const int all_threads = std::min(backward_threads(words), shared_bytes / thread_bytes);
    const int64_t lanes = std::max<int64_t>(ceil_div(packs * pack_words, words), least_lanes);
    for (int blocks : {1, 2, 4}) {
      const int max_threads = all_threads / blocks / kWarpSize * kWarpSize;
      if (lanes > max_threads) break;
      BlockShape block = block_of_teams(lanes, max_threads);
      if (peeled && cluster > 1) block.teams = 1;
      const bool has_room = blocks * block.threads() * (thread_bytes + stage_bytes) <= shared_bytes;
      const int stages = has_room && wants_two_stages(problem, block) ? 2 : 1;
      const BackwardPlan plan{words, block, cluster, static_cast<int>(packs), blocks, stages};
      const int resident = plan.resident_splits(device);
      const SplitPlan split_plan =
          SplitPlan::largest(problem.period(block.teams), resident, 2 * resident);
      if (split_plan.splits > 0)
        cheapest.offer(plan, backward_cost(problem, plan, split_plan, device));
    }
  };
  for_each_cluster(row_packs, kLeastBlockWords / pack_words, device,
                   [&](int blocks, int64_t packs) {
                     for (int words : {16, 24, 32}) consider(blocks, packs, words);
                   });
  return cheapest.plan();
}

}  // namespace torch_ops::cuda
