// The launch plans of the static fake-quantization kernels. Their constants were measured on an
// H100.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/cuda/device.h"
#include "quant/static/args.h"

namespace torch_ops::cuda {

// The threads of a block. In the elementwise kernels each thread takes one pack, which is enough to
// keep memory busy. More packs for each thread measured slower. kQuantBlocks is the number of such
// blocks that should fit on an SM.
constexpr int kQuantThreads = 256;
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
constexpr int kQuantBlocks = 2048 / kQuantThreads;
#else
constexpr int kQuantBlocks = 1024 / kQuantThreads;
#endif

// Each block before `last_block` prefetches into the L2 cache the input of the block that comes
// `blocks` later. That keeps memory busy while threads wait for their scales.
struct BlocksAhead {
  unsigned blocks, last_block;
};

inline BlocksAhead plan_lookahead(int64_t packs, const Device& device) {
  // On an H100 this is about 3 MB ahead. Data that is fetched 8 MB ahead is evicted before it is
  // read.
  const int64_t blocks = 6 * device.sm_count;
  const int64_t last_block = packs / kQuantThreads - blocks;
  return {static_cast<unsigned>(blocks), static_cast<unsigned>(std::max<int64_t>(last_block, 0))};
}

// The plan of `fake_quantize_forward_repeats`. A thread takes `count` packs that lie `distance`
// elements apart and have the same qparams.
struct Repeats {
  Divider distance;
  int count;
};

constexpr int kRepeatBatch = 4;   // the packs that a thread has in flight
constexpr int kRepeatBlocks = 3;  // the blocks that should fit on an SM

// Returns no plan if the qparams do not repeat often enough, or if `fake_quantize_forward_runs`
// would be faster.
inline std::optional<Repeats> plan_repeats(const QParamMap& map, int64_t count, int pack_size,
                                           const Device& device) {
  constexpr int kMaskByte = 8;  // the elements in one byte of the mask
  // If this many packs in a row share their qparams, few warps have a pack that spans two segments
  // and must be rounded twice. The runs kernel is then the better one.
  constexpr int kLongRunPacks = 128;
  const auto& layout = map.layout;
  if (map.is_ragged || (map.is_constant() && layout.size(0) >= kLongRunPacks * pack_size)) {
    return std::nullopt;
  }
  // More repeats save lookups. They also mean fewer blocks, which leaves memory idle towards the
  // end of the kernel, so a small tensor gets fewer repeats.
  const int64_t resident_threads = device.sm_count * kRepeatBlocks * kQuantThreads;
  const auto affordable = [&](int repeats) {
    while (repeats > kRepeatBatch && count < 2 * resident_threads * repeats * pack_size)
      repeats /= 2;
    return std::max(repeats, kRepeatBatch);
  };
  // A lookup is slow for a pack that spans two runs, and slower still for scales that are not
  // neighbours in memory. Those two cases get more repeats, which share that cost.
  const int for_runs = 2 * pack_size, for_groups = 4 * pack_size;

  // We prefer a distance that is a multiple of what a warp covers, because that keeps the warps'
  // accesses aligned.
  for (const int unit : {kWarpSize * kMaskByte, kMaskByte}) {
    const int64_t distance = std::lcm<int64_t>(map.period(count), unit);
    const int most = affordable(map.is_constant() ? for_runs : pack_size);
    for (int repeats = most; repeats >= kRepeatBatch; repeats /= 2) {
      if (count / repeats >= distance) return Repeats{Divider(distance), repeats};
    }
  }
  // In a transposed tensor with groups, the qparams repeat only over the rows of one group. A
  // thread then takes its packs from those rows.
  if (layout.rank() < 2 || !map.is_constant(1) || layout.size(0) % kMaskByte) return std::nullopt;
  const int repeats = std::gcd<int64_t>(layout.size(1), affordable(for_groups));
  if (repeats < kRepeatBatch) return std::nullopt;
  return Repeats{Divider(layout.size(0)), repeats};
}

// Returns how many of the `squares` along one side of a transposition go to neighbouring threads.
// The result divides `squares`. Eight squares cover a cache line, and fewer than four would waste
// most of it.
inline int64_t tile_side(int64_t squares) {
  for (int side = 8; side >= 4; --side) {
    if (squares % side == 0) return side;
  }
  return squares;
}

// How a reduction over segments is shared among threads (segments.h has the terms). A slot's items
// are cut into `parts`, and each part goes to a different block. Within a block, `lanes` threads
// share each slot.
struct SegmentPlan {
  int lanes, slots_per_block;
  int64_t slot_blocks, parts, items_per_part;
};

// `batch` is the number of items that a thread has in flight.
inline SegmentPlan plan_segments(const SegmentTiling& tiling, int batch, const Device& device) {
  // A thread looks up its qparams and merges its results only once, so more items for each thread
  // spread that cost. Across segments the cost is higher, because each element of a pack has its
  // own qparams and results. In a small tensor a thread gets fewer items, so that every SM has
  // work.
  const int64_t batches =
      tiling.slots * tiling.items / (2 * device.sm_count * kQuantThreads * batch);
  const int items_per_thread = batch * power_of_two(batches, tiling.across ? 8 : 4);
  // With this many blocks, the SMs finish at about the same time.
  const int64_t wanted_blocks = (tiling.across ? 8 : 16) * device.sm_count;

  SegmentPlan plan;
  const int most_along_run = tiling.is_crossed ? kCrossedPacks : kQuantThreads;
  if (tiling.across) {
    const int few_items =
        kQuantThreads / power_of_two(tiling.items / items_per_thread, kQuantThreads);
    plan.slots_per_block =
        power_of_two(tiling.slots, std::min(most_along_run, std::max(kWarpSize, few_items)));
    plan.lanes = kQuantThreads / plan.slots_per_block;
  } else {
    // A slot gets at least two lanes, because it takes two packs to fill a 32-byte memory sector.
    const int64_t wanted = std::max(smaller(tiling.items, 2), tiling.items / items_per_thread);
    plan.lanes = power_of_two(wanted, most_along_run);
    plan.slots_per_block = kQuantThreads / plan.lanes;
  }
  plan.slot_blocks = ceil_div(tiling.slots, plan.slots_per_block);
  const int64_t parts = std::clamp<int64_t>(tiling.items / (plan.lanes * items_per_thread), 1,
                                            ceil_div(wanted_blocks, plan.slot_blocks));
  plan.items_per_part = round_up(ceil_div(tiling.items, parts), plan.lanes * batch);
  plan.parts = ceil_div(tiling.items, plan.items_per_part);
  return plan;
}

// Returns the number of threads that merge the parts of one segment in `fake_quantize_finish`.
inline int merging_lanes(int64_t segments, int64_t parts) {
  constexpr int kPartsPerLane = 4, kSegmentsPerSector = 4;
  return power_of_two(parts / kPartsPerLane,
                      kQuantThreads / power_of_two(segments, kSegmentsPerSector));
}

}  // namespace torch_ops::cuda
