// Chooses the launch plan of the resident backward kernel, and divides the rows among splits. A
// split is a block, or a cluster, that loops over its own share of the rows (see
// ../parameter_grads.cuh).
#pragma once

#include <cmath>
#include <numeric>

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// Returns how many threads fill an SM's register file if each holds `words` 32-bit words of a row.
// Each word costs five registers: the input, the gradient, the weight and two sums.
constexpr int backward_threads(int words) {
  return words == 16 ? 512 : words == 24 ? 384 : 256;
}

// The bytes of each input that the kernel prefetches while it waits for the previous kernel.
constexpr int kPdlPrefetchBytes = 1 << 20;

struct BackwardPlan {
  int words_per_thread;
  BlockShape block;
  int cluster_blocks;
  int block_packs;  // the packs of a row that one block handles
  int blocks_per_sm;
  int stages;  // the rows that each team has in flight to shared memory

  std::string describe() const {
    return field("words", words_per_thread) + field("lanes", block.lanes) +
           field("teams", block.teams) + field("cluster", cluster_blocks) +
           field("blocks_per_sm", blocks_per_sm);
  }
  // Returns how many splits the GPU can run at the same time.
  int resident_splits(const Device& device) const {
    return blocks_per_sm * device.resident_clusters[cluster_blocks];
  }
};

enum class BackwardKind { kDirect, kPeeled, kStaged, kGatedAdd, kRotated };

// The kernels of the gated add and of the rotated norm need more than five registers for each
// column. They are built for only one number of words, and most of them for fewer threads.
constexpr int kHeavyWords = 16;
constexpr int heavy_threads(BackwardKind kind, int pack_size) {
  return backward_threads(kind == BackwardKind::kRotated && pack_size == 8 ? 16 : 24);
}

struct BackwardProblem {
  BackwardKind kind;
  int64_t width;
  int pack_size, input_bytes, real_bytes;
  StagingNeeds needs;
  int shared_bytes;

  bool is_heavy() const {
    return kind == BackwardKind::kGatedAdd || kind == BackwardKind::kRotated;
  }

  // Peeled rows start at different places within a pack. Returns the number of tiles after which a
  // team's row starts at the same place again. For the other kinds of rows, that is 1.
  int period(int teams) const {
    return kind == BackwardKind::kPeeled ? pack_size / std::gcd(width * teams, pack_size) : 1;
  }
};

// The number of splits in each launch, and the number of launches.
//
// A thread keeps its columns only if the tiles of its split lie a multiple of the period apart, so
// the number of splits must be a multiple of the period. If that leaves many SMs idle, there are
// two launches. The first takes all tiles of each period but one, which only needs a multiple of
// period - 1 splits. The second takes the remaining tiles.
struct SplitPlan {
  int splits, launches;

  // Returns the plan with the most splits, and takes two launches only if that gives at least half
  // as many again. `resident` splits can run at once, and the workspace has room for the partial
  // sums of `affordable` splits, counted over all launches.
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
  // If the number of splits were an even multiple of the period, some splits would get only
  // misaligned rows, and would finish later than the others.
  if (split_plan.splits >= kManyPeriods * period && split_plan.splits % (2 * period) == 0)
    split_plan.splits -= period;
  return split_plan;
}

// Returns whether to leave the last tiles, called the tail, to a second wave of splits.
//
// Blocks with equal shares of the rows finish at quite different times, because some GPCs get less
// bandwidth for each SM. The blocks of a second wave start wherever an SM comes free, which evens
// that out. But they have to start up, and they write partial sums of their own. That costs more
// than it saves if the tensor is small, if the rows are very wide, or if the width is not a
// multiple of 8.
inline bool wants_tail(int64_t elements, int64_t width, int sm_count) {
  constexpr int64_t kLeastElementsPerSm = 250000, kWidest = 8192;
  return width % 8 == 0 && width <= kWidest && elements >= kLeastElementsPerSm * sm_count;
}

// Returns the number of tiles in the tail, which is about a twelfth of them. It is chosen so that
// every split of the first wave gets the same number of tiles, and at least one.
inline int plan_tail(int64_t tiles, int splits) {
  constexpr int kShare = 12;
  constexpr int64_t kMostTiles = 1 << 30;
  const int64_t rounds = (tiles - std::min(tiles / kShare, kMostTiles)) / splits;
  return tiles - std::max<int64_t>(rounds, 1) * splits;
}

// Plans the splits of each set when there are several sets of parameters. There may then be more
// blocks than can run at once, so they run in waves. Returns zero splits for very many sets of few
// rows each, because a block would spend most of its time on starting and ending.
inline SplitPlan plan_set_splits(int64_t sets, int64_t tiles, int resident, int affordable) {
  constexpr int kStartAndEnd = 2;   // a block's fixed cost, in units of the time for one tile
  constexpr int kMostSets = 65535;  // the limit of gridDim.z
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

// Returns whether there are so many sets, with so few rows each, that the backward pass of a fused
// add with a gate would spend most of its time on starting blocks and on writing their sums.
inline bool has_short_sets(int64_t rows, int64_t sets, const Device& device) {
  constexpr int kLeastRows = 16;
  return sets > 2 * device.sm_count && rows < kLeastRows * sets;
}

// The cost terms of a backward plan, with the amount of each that a plan has:
//   words16 ... words32   1 for the term that matches the plan's words per thread
//   padding               the words that a team has room for, divided by the words that it uses
//   round                 8192 divided by the words that an SM processes at a time
//   partial_sums          the size of one parameter's partial sums, in millions of words
//   launch                1 if a second launch is needed
//   idle                  the fraction of the SMs that stay idle
//   cluster               log2 of the number of blocks in a cluster
//   short_share           in a cluster, 32 minus the words per thread, because threads with
//                         fewer words exchange their sums more often
//   padded_share          short_share * (padding - 1), if a pack has eight elements
//   extra_block           the number of blocks on an SM, minus 1
//   lone_team             1 if an SM has only one team, so that no other can hide its waits
// `add_access_terms` in ../plan.h explains the remaining terms.
struct BackwardTerms {
  TORCH_OPS_COST_TERMS(words16, words24, words32, padding, round, partial_sums, launch, idle,
                       cluster, short_share, padded_share, extra_block, lone_team, narrow,
                       narrow_unaligned, overhang, short_reads, short_writes);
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

// A second stage keeps memory busy while the threads compute. That pays on 16-bit rows, which need
// the most arithmetic for each byte, and on staged tiles. Elsewhere, more bytes in flight only
// scatter the accesses to memory. `sm_columns` counts the columns of all the teams on an SM.
inline bool wants_two_stages(const BackwardProblem& problem, BlockShape block, int64_t sm_columns) {
  if (problem.kind == BackwardKind::kStaged) return true;
  // A gated add reads four tensors, so one stage usually has enough bytes in flight.
  constexpr int kEnoughBytes = 40 << 10;
  if (problem.kind == BackwardKind::kGatedAdd &&
      sm_columns * problem.needs.read_bytes >= kEnoughBytes)
    return false;
  return problem.input_bytes == 2 && (problem.kind != BackwardKind::kPeeled || block.lanes > 8);
}

// Computes the cost terms of one candidate plan, and offers it to `cheapest`.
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
  // A staged call that only reads rows through shared memory is costed like a direct one. It then
  // gets the same shape of launch, so a gradient with a stride of 0 gives the same bits as its
  // dense copy.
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

// Returns the cheapest plan that fits the GPU, or nullopt if there is none.
inline std::optional<BackwardPlan> plan_backward(const BackwardProblem& problem,
                                                 const Device& device) {
  // The fewest words of a row for each block of a cluster, in which a team must be whole warps.
  constexpr int kLeastBlockWords = 1024;
  const bool peeled = problem.kind == BackwardKind::kPeeled;
  // Most of a shorter 16-bit row would be stored one element at a time, so staging it is faster.
  constexpr int kLeastPeeledWidth = 49;
  if (peeled && problem.input_bytes == 2 && problem.width < kLeastPeeledWidth) return std::nullopt;
  const int most_shift =
      peeled ? problem.pack_size - std::gcd(problem.width, problem.pack_size) : 0;
  const int64_t row_packs = ceil_div(problem.width + most_shift, problem.pack_size);
  const int pack_words = problem.pack_size * problem.real_bytes / 4;

  const int shared_bytes = without_padding(problem.shared_bytes);
  // With fewer than four threads in a team, every access would use only a part of some sector.
  const int least_lanes = problem.needs.written_bytes == 0 && row_packs >= 4 ? 4 : 1;

  Cheapest<BackwardPlan> cheapest;
  const auto consider = [&](int cluster, int64_t packs, int words) {
    if (problem.is_heavy() && words != kHeavyWords) return;
    if (problem.kind == BackwardKind::kRotated && cluster > 1) return;
    const int register_threads = problem.is_heavy() ? heavy_threads(problem.kind, problem.pack_size)
                                                    : backward_threads(words);
    const int columns = words * 4 / problem.real_bytes;
    const int stage_bytes = columns * problem.needs.read_bytes + 2 * problem.real_bytes;
    const int thread_bytes = stage_bytes + columns * problem.needs.written_bytes;
    const int all_threads = std::min(register_threads, shared_bytes / thread_bytes);
    const int64_t lanes = std::max<int64_t>(ceil_div(packs * pack_words, words), least_lanes);
    for (int blocks : {1, 2, 4}) {
      const int max_threads = all_threads / blocks / kWarpSize * kWarpSize;
      if (lanes > max_threads) break;
      BlockShape block = block_of_teams(lanes, max_threads);
      if (peeled && cluster > 1) block.teams = 1;
      const bool has_room = blocks * block.threads() * (thread_bytes + stage_bytes) <= shared_bytes;
      const int64_t sm_columns = blocks * block.teams * packs * problem.pack_size;
      const int stages = has_room && wants_two_stages(problem, block, sm_columns) ? 2 : 1;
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

// Returns the room that the splits' partial sums can need, in elements of the compute dtype.
// However large the tensor is, the result is bounded by the size of the GPU.
inline int64_t plan_partial_sums(int64_t elements, int64_t width, int sm_count) {
  // Up to this size, a single block sums the parameter gradients in less time than it takes to
  // start a second kernel.
  if (elements <= 32768) return 0;
  // This is the largest number of columns that all SMs together can hold.
  int64_t columns = int64_t{backward_threads(24)} * 24 * sm_count;
  // A peeled pass may take two launches, and its partial sums are padded to whole packs.
  const bool peeled = width % 8 != 0;
  if (peeled || wants_tail(elements, width, sm_count)) columns *= 2;
  if (peeled) elements += 3 * elements / width;
  return 2 * std::min(elements, columns);
}

}  // namespace torch_ops::cuda
