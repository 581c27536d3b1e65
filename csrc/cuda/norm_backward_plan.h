// Launch heuristics of the resident backward kernel. See norm_plan.h.
#pragma once

#include <cmath>
#include <numeric>

#include "cuda/norm_plan.h"

namespace torch_ops::cuda {

// A column costs five registers (two sums, weight, x, gradient), so this many threads with `words`
// 32-bit words of each fill the register file.
constexpr int backward_threads(int words) {
  return words == 16 ? 512 : words == 24 ? 384 : 256;
}

struct BackwardPlan {
  int words_per_thread;
  BlockShape block;
  int cluster_blocks;
  int block_packs;  // a block's share of a row
  int blocks_per_multiprocessor;
  int stages;  // rows in flight for each team

  int resident_walkers(const Device& device) const {
    return blocks_per_multiprocessor * device.resident_clusters[cluster_blocks];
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

struct BackwardCosts {
  float tiles[3];      // of 16, 24 and 32 words
  float padding;       // for as many idle slots as busy ones
  float round;         // for a multiprocessor that takes 8192 words at a time
  float partial_sums;  // for a million columns of them
  float idle;          // for leaving all multiprocessors idle
  float cluster;       // for each doubling
  float extra_block;   // on a multiprocessor
  NarrowCost narrow;
};

// clang-format off
constexpr BackwardCosts kDirectBackwardCosts = {{3, 2.5, 0  },  1, 16,  8, 16, 1,    0.7, {70, 130}};
constexpr BackwardCosts kPeeledBackwardCosts = {{0, 4,   1.5},  1, 18, 11, 35, 0.3,  0,   {74,  74}};
constexpr BackwardCosts kStagedBackwardCosts = {{2, 0,   3  }, 15, 18,  2, 48, 2.5, -0.3, {20,  20}};
// clang-format on

// A second stage keeps memory busy while a thread computes, which takes longest on 16-bit rows.
// Otherwise more bytes in flight only scatter the accesses to memory.
inline bool wants_two_stages(const BackwardProblem& problem, BlockShape block) {
  if (problem.kind == BackwardKind::kStaged) return true;
  return problem.input_bytes == 2 && (problem.kind == BackwardKind::kDirect || block.lanes > 8);
}

inline float backward_cost(const BackwardProblem& problem, const BackwardPlan& plan, int walkers,
                           const Device& device) {
  // Tiles that are only read through shared memory plan as direct ones do, so that a gradient of
  // stride 0 gives the bits of its dense copy.
  const bool staged = problem.needs.written_bytes > 0 || problem.needs.column_element_bytes > 0;
  const BackwardCosts& costs = problem.kind == BackwardKind::kPeeled ? kPeeledBackwardCosts
                               : staged                              ? kStagedBackwardCosts
                                                                     : kDirectBackwardCosts;
  const BlockShape block = plan.block;
  const int blocks = plan.blocks_per_multiprocessor;
  const float words = plan.block_packs * problem.pack_size * problem.real_bytes / 4;
  const float busy = 1.0f * walkers * plan.cluster_blocks / (blocks * device.multiprocessors);
  return costs.tiles[plan.words_per_thread / 8 - 2] +
         costs.padding * block.lanes * plan.words_per_thread / words +
         costs.round * 8192 / (words * block.teams * blocks) +
         costs.partial_sums * walkers * problem.width / 1e6f + costs.idle * (1 - busy) +
         costs.cluster * std::log2(static_cast<float>(plan.cluster_blocks)) +
         costs.extra_block * (blocks - 1) +
         costs.narrow.of(block, problem.width * problem.input_bytes % kSectorBytes != 0) +
         (staged ? staging_cost(problem.needs, block.teams) : 0);
}

inline std::optional<BackwardPlan> plan_backward(const BackwardProblem& problem,
                                                 const Device& device) {
  constexpr int kLeastBlockWords = 1024;  // in a cluster, whose teams must be whole warps
  const bool peeled = problem.kind == BackwardKind::kPeeled;
  const int most_shift =
      peeled ? problem.pack_size - std::gcd(problem.width, problem.pack_size) : 0;
  const int64_t row_packs = ceil_div(problem.width + most_shift, problem.pack_size);
  const int pack_words = problem.pack_size * problem.real_bytes / 4;

  Cheapest<BackwardPlan> cheapest;
  for_each_cluster(
      row_packs, kLeastBlockWords / pack_words, device, [&](int cluster, int64_t packs) {
        for (int words : {16, 24, 32}) {
          const int columns = words * 4 / problem.real_bytes;
          const int stage_bytes = columns * problem.needs.read_bytes + 2 * problem.real_bytes;
          const int thread_bytes = stage_bytes + columns * problem.needs.written_bytes;
          const int all_threads = std::min(backward_threads(words),
                                           without_padding(problem.shared_bytes) / thread_bytes);
          const int64_t lanes = ceil_div(packs * pack_words, words);
          for (int blocks : {1, 2, 4}) {
            const int max_threads = all_threads / blocks / kWarpSize * kWarpSize;
            if (lanes > max_threads) break;
            // Fewer than four lanes would split sectors in every access.
            const int least_lanes = problem.needs.written_bytes == 0 && row_packs >= 4 ? 4 : 1;
            BlockShape block = block_of_teams(std::max<int>(lanes, least_lanes), max_threads);
            if (peeled && cluster > 1) block.teams = 1;
            const bool has_room = blocks * block.threads() * (thread_bytes + stage_bytes) <=
                                  without_padding(problem.shared_bytes);
            const BackwardPlan plan{words,   block,
                                    cluster, static_cast<int>(packs),
                                    blocks,  has_room && wants_two_stages(problem, block) ? 2 : 1};
            const int resident = plan.resident_walkers(device);
            const int walkers = resident - resident % problem.period(block.teams);
            if (walkers > 0) cheapest.offer(plan, backward_cost(problem, plan, walkers, device));
          }
        }
      });
  return cheapest.plan();
}

}  // namespace torch_ops::cuda
