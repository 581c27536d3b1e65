// Launch plans of the resident backward kernel.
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

// The bytes of each input that are prefetched during the PDL wait.
constexpr int kPdlPrefetchBytes = 1 << 20;

struct BackwardPlan {
  int words_per_thread;
  BlockShape block;
  int cluster_blocks;
  int block_packs;  // a block's share of a row
  int blocks_per_sm;
  int stages;  // rows in flight for each team

  std::string describe() const {
    return field("words", words_per_thread) + field("lanes", block.lanes) +
           field("teams", block.teams) + field("cluster", cluster_blocks) +
           field("blocks_per_sm", blocks_per_sm);
  }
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

// A split's tiles must lie a multiple of the period apart, so the number of splits is such a
// multiple. If that leaves many SMs idle, a second launch takes one tile of each period.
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
  // With an even number of periods, some splits would get only misaligned rows, and lag.
  if (split_plan.splits >= kManyPeriods * period && split_plan.splits % (2 * period) == 0)
    split_plan.splits -= period;
  return split_plan;
}

// Blocks with equal shares end far apart, because some GPCs get less bandwidth for each SM. So the
// last tiles go to a second wave of splits, which start wherever an SM comes free. Their start
// and their partial sums cost more than that saves on a smaller tensor, and on odd or wider rows.
inline bool wants_tail(int64_t elements, int64_t width, int sm_count) {
  constexpr int64_t kLeastElementsPerSm = 250000, kWidest = 8192;
  return width % 8 == 0 && width <= kWidest && elements >= kLeastElementsPerSm * sm_count;
}

// The second wave's tiles. They leave the first wave whole rounds, and at least one.
inline int plan_tail(int64_t tiles, int splits) {
  constexpr int kShare = 12;
  constexpr int64_t kMostTiles = 1 << 30;
  const int64_t rounds = (tiles - std::min(tiles / kShare, kMostTiles)) / splits;
  return tiles - std::max<int64_t>(rounds, 1) * splits;
}

// For each of several sets of parameters, whose blocks may take their turns in waves. There are
// none for very many sets of few rows, where a block would spend its time starting and ending.
inline SplitPlan plan_set_splits(int64_t sets, int64_t tiles, int resident, int affordable) {
  constexpr int kStartAndEnd = 2;   // in tiles
  constexpr int kMostSets = 65535;  // a grid's extent along z
  if (sets > kMostSets || (tiles == 1 && sets > 32 * resident)) return {0, 0};
  const auto cost = [&](int splits) {
    return ceil_div(sets * splits, resident) * (ceil_div(tiles, splits) + kStartAndEnd);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min({tiles, int64_t{affordable}, 4 * resident / sets});
       ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return {best, 1};
}

struct BackwardTerms {
  TORCH_OPS_COST_TERMS(
      words16, words24, words32,  // 1 for the words of a row that a thread has
      padding,                    // the slots for words, over the words
      round,                      // 8192 / the words that an SM takes at a time
      partial_sums,               // millions of words of them
      launch,                     // 1 for a second launch
      idle,                       // the share of the SMs
      cluster,                    // log2 of its blocks
      short_share,   // in a cluster, 32 less a thread's words: it exchanges sums more often
      padded_share,  // that times the idle slots for each busy one, if a pack has eight elements
      extra_block,   // those on an SM after the first
      lone_team,     // 1 if an SM has no other team to cover its waits
      narrow, narrow_unaligned, overhang, short_reads, short_writes);  // see `add_access_terms`
};

// clang-format off
constexpr CostTable<BackwardTerms> kDirectBackward{"kDirectBackward", {
    .words16 = 3, .words24 = 2.5, .padding = 1, .round = 16, .partial_sums = 10, .idle = 16,
    .cluster = 1, .padded_share = 0.625, .extra_block = 0.7, .narrow = 70, .narrow_unaligned = 130}};
constexpr CostTable<BackwardTerms> kPeeledBackward{"kPeeledBackward", {
    .padding = 6, .round = 20, .partial_sums = 14, .launch = 10, .idle = 110, .cluster = 1.5,
    .short_share = 0.4, .extra_block = 0.8, .lone_team = 14, .narrow = 74, .narrow_unaligned = 120}};
constexpr CostTable<BackwardTerms> kStagedBackward{"kStagedBackward", {
    .words16 = 2, .words32 = 3, .padding = 15, .round = 18, .partial_sums = 2, .idle = 48,
    .cluster = 2.5, .extra_block = -0.3, .narrow = 20, .narrow_unaligned = 20, .overhang = 100,
    .short_reads = 700, .short_writes = 2500}};
// clang-format on

// A second stage keeps memory busy while a thread computes, which takes longest on 16-bit rows.
// Otherwise more bytes in flight only scatter the accesses to memory.
inline bool wants_two_stages(const BackwardProblem& problem, BlockShape block) {
  if (problem.kind == BackwardKind::kStaged) return true;
  return problem.input_bytes == 2 && (problem.kind == BackwardKind::kDirect || block.lanes > 8);
}

inline void offer_backward(Cheapest<BackwardPlan>& cheapest, const BackwardProblem& problem,
                           const BackwardPlan& plan, SplitPlan splits, const Device& device) {
  const BlockShape block = plan.block;
  const int blocks = plan.blocks_per_sm, own = plan.words_per_thread;
  const float words = plan.block_packs * problem.pack_size * problem.real_bytes / 4;
  BackwardTerms terms{float(own == 16), float(own == 24), float(own == 32)};
  terms.padding = block.lanes * own / words;
  terms.round = 8192 / (words * block.teams * blocks);
  terms.partial_sums = splits.splits * splits.launches * problem.width * problem.real_bytes / 4e6f;
  terms.launch = splits.launches - 1;
  terms.idle = 1 - 1.0f * splits.splits * plan.cluster_blocks / (blocks * device.sm_count);
  terms.cluster = std::log2(static_cast<float>(plan.cluster_blocks));
  terms.short_share = plan.cluster_blocks > 1 ? 32 - own : 0;
  terms.padded_share = problem.pack_size == 8 ? terms.short_share * (terms.padding - 1) : 0;
  terms.extra_block = blocks - 1;
  terms.lone_team = blocks * block.teams == 1;
  // Tiles that are only read through shared memory plan as direct ones do, so that a gradient of
  // stride 0 gives the bits of its dense copy.
  const bool staged = problem.needs.written_bytes > 0 || problem.needs.column_element_bytes > 0;
  add_access_terms(terms, block, problem.width * problem.input_bytes % kSectorBytes != 0,
                   staged ? &problem.needs : nullptr);
  const bool peeled = problem.kind == BackwardKind::kPeeled;
  cheapest.offer(plan,
                 peeled   ? kPeeledBackward
                 : staged ? kStagedBackward
                          : kDirectBackward,
                 terms);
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
      if (split_plan.splits > 0) offer_backward(cheapest, problem, plan, split_plan, device);
    }
  };
  for_each_cluster(row_packs, kLeastBlockWords / pack_words, device,
                   [&](int blocks, int64_t packs) {
                     for (int words : {16, 24, 32}) consider(blocks, packs, words);
                   });
  return cheapest.plan;
}

// Room for the splits' partial sums, in numbers of the compute dtype. The GPU's size bounds it.
inline int64_t plan_partial_sums(int64_t elements, int64_t width, int sm_count) {
  // Up to this size, one block adds up the parameter gradients sooner than a second kernel starts.
  if (elements <= 32768) return 0;
  int64_t columns = int64_t{backward_threads(24)} * 24 * sm_count;  // the most that an SM holds
  const bool peeled = width % 8 != 0;  // it may take two launches, and its sums are padded
  if (peeled || wants_tail(elements, width, sm_count)) columns *= 2;
  if (peeled) elements += 3 * elements / width;
  return 2 * std::min(elements, columns);
}

}  // namespace torch_ops::cuda
