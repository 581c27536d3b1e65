// Launch heuristics of the resident forward kernel. See norm/cuda/plan.h.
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

// Few blocks of long tiles fit an SM, so a warp has to hide its own latency: it takes no
// branch between its packs. That needs registers which wider parameters do not leave.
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
};

struct ForwardCosts {
  struct Tile {
    int packs;
    float cost;
  };

  Tile tiles[7];  // up to the first with no packs
  bool plain;     // whether only `forward_threads` and `forward_has_clusters` are built
  int least_threads;
  float padding;  // for as many idle slots as busy ones
  // A block loads nothing while it adds up, and needs others on its SM to fill the gap.
  float lone_block;
  float idle_threads;  // for leaving all of an SM's unused
  // A cluster's blocks must all find room at once: for having one, for each block, and for each 128
  // threads.
  float cluster, cluster_block, cluster_threads;
  NarrowCost narrow;

  // Calls `consider(plan, cost)` for each way to hold a row, with as few teams as make a block.
  // The cost leaves out `crowding`.
  template <class Consider>
  void for_each_plan(int64_t row_packs, bool splits_sectors, int least_lanes, const Device& device,
                     Consider consider) const {
    constexpr int kLeastBlockPacks = 256;
    for_each_cluster(row_packs, kLeastBlockPacks, device, [&](int blocks, int64_t block_packs) {
      for (const Tile& tile : tiles) {
        if (tile.packs == 0) break;
        const int max_threads = std::min(plain ? forward_threads(tile.packs) : kMaxBlockThreads,
                                         kForwardClusterThreads / blocks / kWarpSize * kWarpSize);
        if (block_packs > tile.packs * max_threads) continue;
        if (plain && blocks > 1 && !forward_has_clusters(tile.packs)) continue;
        const int lanes = std::max<int>(ceil_div(block_packs, tile.packs), least_lanes);
        const BlockShape block = block_of_teams(lanes, least_threads);
        consider(ForwardPlan{tile.packs, block, blocks, static_cast<int>(block_packs)},
                 tile.cost + padding * block.lanes * tile.packs / std::max<int>(block_packs, 1) +
                     (blocks > 1 ? cluster + blocks * (cluster_block +
                                                       cluster_threads * block.threads() / 128)
                                 : 0) +
                     narrow.of(block, splits_sectors));
      }
    });
  }

  float crowding(BlockShape block) const {
    const int neighbours = kMaxBlockThreads / block.threads();
    return lone_block / (neighbours * neighbours) +
           idle_threads * (kMaxBlockThreads - neighbours * block.threads()) / kMaxBlockThreads;
  }

  std::optional<ForwardPlan> plan(int64_t row_packs, bool splits_sectors, int least_lanes,
                                  const Device& device) const {
    Cheapest<ForwardPlan> cheapest;
    for_each_plan(
        row_packs, splits_sectors, least_lanes, device,
        [&](ForwardPlan plan, float cost) { cheapest.offer(plan, cost + crowding(plan.block)); });
    return cheapest.plan();
  }
};

// Packs of eight elements take more arithmetic than shorter ones, which favours other tiles.
// Float32 parameters beside them crowd the registers of the longest. Rows that one block cannot
// hold gain from long tiles all the same, since those keep the blocks of a cluster small.
// clang-format off
//   plain  threads padding lone idle  cluster           narrow
constexpr ForwardCosts kDirectLongPackCosts{
    {{2, 3.5}, {3, 0}, {4, 0.2}, {5, 3.7}, {6, 3.9}, {7, 4.6}, {8, 7}},
     true,  128,    12,     20,  4,    2.2, 0.2,  0.1,   {20, 130}};
constexpr ForwardCosts kDirectWideParameterCosts{
    {{2, 3.5}, {3, 0}, {4, 0.2}, {5, 3.7}, {6, 5.9}, {7, 10.6}, {8, 10}},
     true,  128,    12,     20,  4,    2.2, 0.2,  0.1,   {20, 130}};
constexpr ForwardCosts kDirectShortPackCosts{
    {{2, 4.2}, {3, 1.9}, {4, 1.6}, {5, 0}, {6, 4.6}, {7, 6}, {8, 6.4}},
     true,  128,    0.3,    8,   0,    2.2, 0.1,  0,     {16, 85}};
constexpr ForwardCosts kDirectShortPackClusterCosts{
    {{6, 3.6}, {8, 3.4}},
     true,  128,    0.3,    20,  0,    2.2, 0.01, 0,     {16, 85}};
constexpr ForwardCosts kAddCosts{
    {{2, 0}, {3, 0.8}, {4, 1.3}},
     false, 128,    6,      4,   0.5,  0.7, 0.1,  0.1,   {1, 78}};
constexpr ForwardCosts kPeeledCosts{
    {{4, 0}, {6, 0.9}, {8, 8}},
     false, 128,    2,      26,  1.7,  0.3, 0.3,  0.3,   {0, 160}};
constexpr ForwardCosts kStagedCosts{
    {{4, 0}, {6, 4}},
     false, 64,     13,     28,  20,   6,   0.4,  1.3,   {0, 100}};
// clang-format on

inline std::optional<ForwardPlan> plan_direct_forward(int64_t row_packs, int pack_size,
                                                      int parameter_bytes, bool adds,
                                                      const Device& device) {
  const bool fits_block = row_packs <= 8 * kMaxBlockThreads;
  const ForwardCosts& short_packs =
      fits_block ? kDirectShortPackCosts : kDirectShortPackClusterCosts;
  const ForwardCosts& long_packs =
      fits_block && parameter_bytes > 2 ? kDirectWideParameterCosts : kDirectLongPackCosts;
  const ForwardCosts& costs = adds ? kAddCosts : pack_size == 8 ? long_packs : short_packs;
  return costs.plan(row_packs, row_packs * kPackBytes % kSectorBytes != 0, 1, device);
}

constexpr int kPeeledEdgeSlots = 3;  // a thread's registers for elements outside the packs

inline std::optional<ForwardPlan> plan_peeled_forward(int64_t row_packs, int most_edges,
                                                      const Device& device) {
  constexpr int kLeastPacks = 19;  // shorter rows are mostly edges, and do better staged
  if (row_packs < kLeastPacks) return std::nullopt;
  return kPeeledCosts.plan(row_packs, true, ceil_div(most_edges, kPeeledEdgeSlots), device);
}

inline std::optional<ForwardPlan> plan_staged_forward(int64_t width, int pack_size,
                                                      const StagingNeeds& needs, int shared_bytes,
                                                      const Device& device) {
  constexpr float kThreadCost = 1.0 / 64;  // all of a block waits at its barriers
  const int pack_bytes = pack_size * std::max(needs.read_bytes, needs.written_bytes);
  const bool splits_sectors = needs.written_bytes == 0 && width * 2 % kSectorBytes != 0;
  Cheapest<ForwardPlan> cheapest;
  const auto consider = [&](ForwardPlan plan, float cost) {
    const int max_threads =
        std::min(kMaxBlockThreads, kForwardClusterThreads / plan.cluster_blocks);
    for (BlockShape& block = plan.block; block.threads() <= max_threads; block.teams *= 2) {
      if (block.teams * (plan.block_packs + 1) * pack_bytes > without_padding(shared_bytes)) break;
      cheapest.offer(plan, cost + kStagedCosts.crowding(block) + kThreadCost * block.threads() +
                               staging_cost(needs, block.teams));
    }
  };
  kStagedCosts.for_each_plan(width / pack_size, splits_sectors, 1, device, consider);
  return cheapest.plan();
}

}  // namespace torch_ops::cuda
