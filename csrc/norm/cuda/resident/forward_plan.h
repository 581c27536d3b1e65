// Launch plans of the resident forward kernel.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kForwardClusterThreads = 8192;

// Short tiles are compiled for small blocks, so that they take fewer registers.
constexpr int forward_threads(int packs) {
  return packs <= 4 ? 256 : kMaxBlockThreads;
}
constexpr int forward_blocks(int packs, bool needs_registers) {
#if __CUDA_ARCH__ == 750  // which has room for only 1024 threads
  needs_registers = true;
#endif
  return packs > 4 ? 1 : needs_registers ? 4 : packs == 4 ? 5 : 6;
}

constexpr bool forward_has_clusters(int packs) {
  return packs == 6 || packs == 8;
}

// Longer tiles have no registers to spare for finding a row's set of parameters.
constexpr bool forward_has_sets(int packs) {
  return packs <= 6;
}

// With many packs a thread, few blocks fit an SM and a warp must hide its own latency. So it takes
// no branch between its packs, unless wider parameters leave too few registers for that.
constexpr bool forward_is_branch_free(int packs, int input_bytes, int widest_bytes) {
  return input_bytes == widest_bytes &&
         (input_bytes == 2 ? packs > 4 : input_bytes == 4 && packs == 8);
}

// The widest 16-bit rows go past the L1 cache, so that their parameters stay in it.
constexpr bool forward_bypasses_l1(int packs, int input_bytes) {
  return input_bytes == 2 && packs == 8;
}

// How far ahead the L2 cache is asked for the input. Much further, and it is evicted unread.
constexpr int lookahead_bytes(int tensors_read) {
  return (3 << 20) / tensors_read;
}

struct ForwardPlan {
  int packs_per_thread;
  BlockShape block;
  int cluster_blocks;
  int block_packs;  // a block's share of a row

  std::string describe() const {
    return field("packs", packs_per_thread) + field("lanes", block.lanes) +
           field("teams", block.teams) + field("cluster", cluster_blocks);
  }
};

struct ForwardTerms {
  TORCH_OPS_COST_TERMS(
      packs2, packs3, packs4, packs5, packs6, packs7, packs8,  // 1 for the packs that a thread has
      padding,       // the slots for packs, over the packs
      lone_block,    // 1 / (blocks on an SM)^2: a block loads nothing while it adds up
      idle_threads,  // the share of an SM's threads that no block uses
      cluster, cluster_block, cluster_threads,  // 1, and its blocks, and its threads / 128
      threads,  // of a block, which all wait at a staged tile's barriers
      narrow, narrow_unaligned, overhang, short_reads, short_writes);  // see `add_access_terms`
};
using ForwardTable = CostTable<ForwardTerms>;

// Packs of eight elements take more arithmetic than shorter ones, which favours other tiles.
// Float32 parameters beside them crowd the registers of the longest. Rows that one block cannot
// hold gain from long tiles all the same, since those keep the blocks of a cluster small.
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
  bool is_plain = false;  // whether `forward_threads` and `forward_has_clusters` limit its kernels
  int least_lanes = 1;
  const StagingNeeds* needs = nullptr;
  int shared_packs = 0;  // with `needs`, how many packs of each tensor shared memory holds
};

// `built` lists the packs for each thread that the path has kernels for.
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
    // A staged tile also tries more teams, which make its lines longer.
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
  if (adds) return plan_forward(problem, {2, 3, 4}, kAddForward, device);
  const bool fits_block = row_packs <= 8 * kMaxBlockThreads;
  const ForwardTable& short_packs = fits_block ? kShortPackForward : kShortPackClusterForward;
  const ForwardTable& long_packs =
      fits_block && parameter_bytes > 2 ? kWideParameterForward : kLongPackForward;
  ForwardTable table = pack_size == 8 ? long_packs : short_packs;
  if (!has_sets) return plan_forward(problem, {2, 3, 4, 5, 6, 7, 8}, table, device);
  table.costs.padding *= 2;  // an idle thread looks for its set too
  return plan_forward(problem, {2, 3, 4, 5, 6}, table, device);
}

constexpr int kPeeledEdgeSlots = 3;  // a thread's registers for elements outside the packs

inline std::optional<ForwardPlan> plan_peeled_forward(int64_t row_packs, int most_edges,
                                                      const Device& device) {
  constexpr int kLeastPacks = 19;  // shorter rows are mostly edges, and do better staged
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
