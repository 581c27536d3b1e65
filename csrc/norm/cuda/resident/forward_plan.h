// Chooses the launch plan of the resident forward kernel: the packs that each thread holds, the
// shape of a block, and the size of a cluster. It also has the compile-time limits of the kernel's
// variants, which the planner must respect.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// The largest number of threads in all the blocks of a cluster together.
constexpr int kForwardClusterThreads = 8192;

// These two give the launch bounds of the plain direct kernel: the most threads in a block, and the
// fewest blocks on an SM. The variants with few packs per thread are compiled for several small
// blocks on an SM, so that they take fewer registers.
constexpr int forward_threads(int packs) {
  return packs <= 4 ? 256 : kMaxBlockThreads;
}
constexpr int forward_blocks(int packs, bool needs_registers) {
#if __CUDA_ARCH__ == 750  // an SM of sm_75 has room for only 1024 threads
  needs_registers = true;
#endif
  return packs > 4 ? 1 : needs_registers ? 4 : packs == 4 ? 5 : 6;
}

// Returns whether the plain direct kernel with this many packs per thread is built for clusters.
constexpr bool forward_has_clusters(int packs) {
  return packs == 6 || packs == 8;
}

// Returns whether a variant supports several sets of parameters. With more than 6 packs, a thread
// has no registers left for finding its row's set.
constexpr bool forward_has_sets(int packs) {
  return packs <= 6;
}

// With many packs per thread, few blocks fit on an SM, and a warp must hide its own latency. Such a
// variant therefore has no branches between its packs. The exception is an output or a parameter
// that is wider than the input, which leaves too few registers for that.
constexpr bool forward_is_branch_free(int packs, int input_bytes, int widest_bytes) {
  return input_bytes == widest_bytes &&
         (input_bytes == 2 ? packs > 4 : input_bytes == 4 && packs == 8);
}

// The widest 16-bit rows bypass the L1 cache, so that they do not evict the weight and the bias.
constexpr bool forward_bypasses_l1(int packs, int input_bytes) {
  return input_bytes == 2 && packs == 8;
}

// Returns how far ahead the kernel prefetches the input into the L2 cache. From much further ahead,
// the data would be evicted before it is read.
constexpr int lookahead_bytes(int tensors_read) {
  return (3 << 20) / tensors_read;
}

struct ForwardPlan {
  int packs_per_thread;
  BlockShape block;
  int cluster_blocks;
  int block_packs;  // the packs of a row that one block handles

  std::string describe() const {
    return field("packs", packs_per_thread) + field("lanes", block.lanes) +
           field("teams", block.teams) + field("cluster", cluster_blocks);
  }
};

// The cost terms of a forward plan, with the amount of each that a plan has:
//   packs2 ... packs8   1 for the term that matches the plan's packs per thread
//   padding             the packs that a team has room for, divided by the packs that it uses
//   lone_block          1 / (blocks on an SM)^2, because a block loads nothing while it sums, and
//                       only other blocks can keep memory busy then
//   idle_threads        the fraction of an SM's threads that no block uses
//   cluster             1 if the plan uses clusters
//   cluster_block       the number of blocks in a cluster
//   cluster_threads     the number of threads in a cluster, divided by 128
//   threads             for staged tiles, the threads of a block, which all wait at its barriers
// `add_access_terms` in ../plan.h explains the remaining terms.
struct ForwardTerms {
  TORCH_OPS_COST_TERMS(packs2, packs3, packs4, packs5, packs6, packs7, packs8, padding, lone_block,
                       idle_threads, cluster, cluster_block, cluster_threads, threads, narrow,
                       narrow_unaligned, overhang, short_reads, short_writes);
};
using ForwardTable = CostTable<ForwardTerms>;

// The plain direct kernel has four tables, because the best number of packs per thread varies:
//   kLongPackForward           is for packs of eight elements, which take the most arithmetic.
//   kWideParameterForward      is for the same packs with float32 parameters, which leave the
//                              variants with the most packs short of registers.
//   kShortPackForward          is for packs of four or two elements.
//   kShortPackClusterForward   is for those packs if a row is too wide for one block.
// Rows that are too wide for one block always gain from many packs per thread, which keep the
// blocks of a cluster small. So such rows never use kWideParameterForward.
// clang-format off
constexpr ForwardTable kLongPackForward{"kLongPackForward", {
    .packs2 = 3.5, .packs4 = 0.2, .packs5 = 3.7, .packs6 = 3.9, .packs7 = 4.6, .packs8 = 7,
    .padding = 12, .lone_block = 20, .idle_threads = 4, .cluster = 2.2, .cluster_block = 0.2,
    .cluster_threads = 0.1, .narrow = 20, .narrow_unaligned = 130}};
constexpr ForwardTable kWideParameterForward{"kWideParameterForward", {
    .packs2 = 3.5, .packs4 = 0.2, .packs5 = 3.7, .packs6 = 5.9, .packs7 = 10.6, .packs8 = 10,
    .padding = 12, .lone_block = 20, .idle_threads = 4, .cluster = 2.2, .cluster_block = 0.2,
    .cluster_threads = 0.1, .narrow = 20, .narrow_unaligned = 130}};
constexpr ForwardTable kShortPackForward{"kShortPackForward", {
    .packs2 = 4.2, .packs3 = 1.9, .packs4 = 1.6, .packs6 = 4.6, .packs7 = 6, .packs8 = 6.4,
    .padding = 0.3, .lone_block = 8, .cluster = 2.2, .cluster_block = 0.1, .narrow = 16,
    .narrow_unaligned = 85}};
constexpr ForwardTable kShortPackClusterForward{"kShortPackClusterForward", {
    .packs6 = 3.6, .packs8 = 3.4, .padding = 0.3, .lone_block = 20, .cluster = 2.2,
    .cluster_block = 0.01}};
constexpr ForwardTable kAddForward{"kAddForward", {
    .packs3 = 0.8, .packs4 = 1.3, .padding = 6, .lone_block = 4, .idle_threads = 0.5,
    .cluster = 0.7, .cluster_block = 0.1, .cluster_threads = 0.1, .narrow = 1,
    .narrow_unaligned = 78}};
constexpr ForwardTable kPeeledForward{"kPeeledForward", {
    .packs6 = 0.9, .packs8 = 8, .padding = 2, .lone_block = 26, .idle_threads = 1.7, .cluster = 0.3,
    .cluster_block = 0.3, .cluster_threads = 0.3, .narrow_unaligned = 160}};
constexpr ForwardTable kStagedForward{"kStagedForward", {
    .packs6 = 4, .padding = 13, .lone_block = 28, .idle_threads = 20, .cluster = 6,
    .cluster_block = 0.4, .cluster_threads = 1.3, .threads = 0.015625, .narrow_unaligned = 100,
    .overhang = 100, .short_reads = 700, .short_writes = 2500}};
// clang-format on

struct ForwardProblem {
  int64_t row_packs;
  bool splits_sectors;
  // Whether this is the plain direct kernel, which `forward_threads` and `forward_has_clusters`
  // limit.
  bool is_plain = false;
  int least_lanes = 1;
  const StagingNeeds* needs = nullptr;
  // For staged tiles, which have `needs`: how many packs of each tensor fit into shared memory.
  int shared_packs = 0;
};

// Returns the cheapest plan that fits the GPU, or nullopt if there is none. `built` lists the
// numbers of packs per thread for which the path has kernels.
inline std::optional<ForwardPlan> plan_forward(const ForwardProblem& problem,
                                               std::initializer_list<int> built,
                                               const ForwardTable& table, const Device& device) {
  Cheapest<ForwardPlan> cheapest;
  const auto consider = [&](int packs, int blocks, int64_t block_packs) {
    const int max_threads = std::min(problem.is_plain ? forward_threads(packs) : kMaxBlockThreads,
                                     kForwardClusterThreads / blocks / kWarpSize * kWarpSize);
    if (block_packs > packs * max_threads) return;
    if (problem.is_plain && blocks > 1 && !forward_has_clusters(packs)) return;
    const int lanes = std::max<int>(ceil_div(block_packs, packs), problem.least_lanes);
    BlockShape block = block_of_teams(lanes, problem.needs ? 64 : 128);
    const auto is = [&](int count) -> float { return packs == count; };
    ForwardTerms terms{is(2), is(3), is(4), is(5), is(6), is(7), is(8)};
    terms.padding = 1.0f * block.lanes * packs / std::max<int>(block_packs, 1);
    terms.cluster = blocks > 1;
    terms.cluster_block = terms.cluster * blocks;
    terms.cluster_threads = terms.cluster_block * block.threads() / 128;
    // For a staged tile, also try blocks with more teams, whose contiguous stretches are longer.
    for (; block.threads() <= max_threads; block.teams *= 2) {
      if (problem.needs && block.teams * (block_packs + 1) > problem.shared_packs) break;
      const int threads = block.threads(), neighbours = kMaxBlockThreads / threads;
      terms.lone_block = 1.0f / (neighbours * neighbours);
      terms.idle_threads = 1 - 1.0f * neighbours * threads / kMaxBlockThreads;
      terms.threads = problem.needs ? threads : 0;
      add_access_terms(terms, block, problem.splits_sectors, problem.needs);
      cheapest.offer({packs, block, blocks, static_cast<int>(block_packs)}, table, terms);
      if (!problem.needs) break;
    }
  };
  constexpr int kLeastBlockPacks = 256;
  for_each_cluster(problem.row_packs, kLeastBlockPacks, device, [&](int blocks, int64_t share) {
    for (int packs : built) consider(packs, blocks, share);
  });
  return cheapest.plan;
}

inline std::optional<ForwardPlan> plan_direct_forward(int64_t row_packs, int pack_size,
                                                      int parameter_bytes, bool adds,
                                                      const Device& device, bool has_sets = false) {
  const ForwardProblem problem{row_packs, row_packs * kPackBytes % kSectorBytes != 0, !adds};
  if (adds) {
    ForwardTable table = kAddForward;
    // Each thread has to look up its set, so three packs beat two at equal padding. With float32
    // parameters, they leave too few registers for that to pay.
    if (has_sets && parameter_bytes == 2) table.costs.packs2 = table.costs.packs4;
    return plan_forward(problem, {2, 3, 4}, table, device);
  }
  const bool fits_block = row_packs <= 8 * kMaxBlockThreads;
  const ForwardTable& short_packs = fits_block ? kShortPackForward : kShortPackClusterForward;
  const ForwardTable& long_packs =
      fits_block && parameter_bytes > 2 ? kWideParameterForward : kLongPackForward;
  ForwardTable table = pack_size == 8 ? long_packs : short_packs;
  if (!has_sets) return plan_forward(problem, {2, 3, 4, 5, 6, 7, 8}, table, device);
  table.costs.padding *= 2;  // padding costs more, since idle threads also look up their set
  return plan_forward(problem, {2, 3, 4, 5, 6}, table, device);
}

// The number of edges, which are elements outside the whole packs, that one thread can hold.
constexpr int kPeeledEdgeSlots = 3;

inline std::optional<ForwardPlan> plan_peeled_forward(int64_t row_packs, int most_edges,
                                                      const Device& device) {
  constexpr int kLeastPacks = 19;  // shorter rows are mostly edges, so staging them is faster
  if (row_packs < kLeastPacks) return std::nullopt;
  const int least_lanes = ceil_div(most_edges, kPeeledEdgeSlots);
  return plan_forward({row_packs, true, false, least_lanes}, {4, 6, 8}, kPeeledForward, device);
}

inline std::optional<ForwardPlan> plan_staged_forward(int64_t width, int pack_size,
                                                      const StagingNeeds& needs, int shared_bytes,
                                                      const Device& device) {
  const int pack_bytes = pack_size * std::max(needs.read_bytes, needs.written_bytes);
  const bool splits_sectors = needs.written_bytes == 0 && width * 2 % kSectorBytes != 0;
  const ForwardProblem problem{width / pack_size,
                               splits_sectors,
                               false,
                               1,
                               &needs,
                               without_padding(shared_bytes) / pack_bytes};
  return plan_forward(problem, {4, 6}, kStagedForward, device);
}

}  // namespace torch_ops::cuda
