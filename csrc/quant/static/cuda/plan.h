// Launch heuristics of the fake-quantization kernels, measured on an H100.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/cuda/device.h"
#include "quant/static/args.h"

namespace torch_ops::cuda {

// Each thread takes one pack. That is enough to keep memory busy, and more is slower.
constexpr int kQuantThreads = 256;
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
constexpr int kQuantBlocks = 2048 / kQuantThreads;
#else
constexpr int kQuantBlocks = 1024 / kQuantThreads;
#endif

// A block before `last_block` asks the L2 cache for the input of the one `blocks` further on. That
// keeps memory busy while threads wait for their scales.
struct BlocksAhead {
  unsigned blocks, last_block;
};

inline BlocksAhead plan_lookahead(int64_t packs, const Device& device) {
  // About 3 MB. At 8 MB it is evicted unread.
  const int64_t blocks = 6 * device.sm_count;
  const int64_t last_block = packs / kQuantThreads - blocks;
  return {static_cast<unsigned>(blocks), static_cast<unsigned>(std::max<int64_t>(last_block, 0))};
}

// A thread takes `count` packs, `distance` elements apart, whose qparams are the same.
struct Repeats {
  Divider distance;
  int count;
};

constexpr int kRepeatBatch = 4;   // packs that a thread has in flight
constexpr int kRepeatBlocks = 3;  // on an SM

inline std::optional<Repeats> plan_repeats(const QParamMap& map, int64_t count, int pack_size,
                                           const Device& device) {
  constexpr int kMaskByte = 8;  // elements
  // In longer runs, few warps have a pack that must be rounded twice.
  constexpr int kLongRunPacks = 128;
  const auto& layout = map.layout;
  if (map.is_ragged || (map.is_constant() && layout.size(0) >= kLongRunPacks * pack_size)) {
    return std::nullopt;
  }
  // More repeats save lookups, and leave fewer blocks to keep memory busy at the end.
  const int64_t resident_threads = device.sm_count * kRepeatBlocks * kQuantThreads;
  const auto affordable = [&](int repeats) {
    while (repeats > kRepeatBatch && count < 2 * resident_threads * repeats * pack_size)
      repeats /= 2;
    return std::max(repeats, kRepeatBatch);
  };
  // A pack across two runs is looked up slowly, and so are scales that are not neighbours.
  const int for_runs = 2 * pack_size, for_groups = 4 * pack_size;

  // A distance of whole warps keeps their accesses aligned.
  for (const int unit : {kWarpSize * kMaskByte, kMaskByte}) {
    const int64_t distance = std::lcm<int64_t>(map.period(count), unit);
    const int most = affordable(map.is_constant() ? for_runs : pack_size);
    for (int repeats = most; repeats >= kRepeatBatch; repeats /= 2) {
      if (count / repeats >= distance) return Repeats{Divider(distance), repeats};
    }
  }
  // Groups of a transposed tensor: the rows of one group.
  if (layout.rank() < 2 || !map.is_constant(1) || layout.size(0) % kMaskByte) return std::nullopt;
  const int repeats = std::gcd<int64_t>(layout.size(1), affordable(for_groups));
  if (repeats < kRepeatBatch) return std::nullopt;
  return Repeats{Divider(layout.size(0)), repeats};
}

// How many of the `squares` along one side of a transposition neighbouring threads take. Eight are
// a cache line, and fewer than four waste it.
inline int64_t tile_side(int64_t squares) {
  for (int side = 8; side >= 4; --side) {
    if (squares % side == 0) return side;
  }
  return squares;
}

// How a reduction over segments is shared out. `lanes` threads share a slot, and its items are cut
// into `parts`, one a block.
struct SegmentPlan {
  int lanes, slots_per_block;
  int64_t slot_blocks, parts, items_per_part;
};

// `batch` is how many items a thread has in flight.
inline SegmentPlan plan_segments(const SegmentTiling& tiling, int batch, const Device& device) {
  // More items a thread spread the cost of its lookup and its sums, of which it has a pack's worth
  // across segments. A small tensor gets fewer, so that every SM has work.
  const int64_t batches =
      tiling.slots * tiling.items / (2 * device.sm_count * kQuantThreads * batch);
  const int items_per_thread = batch * power_of_two(batches, tiling.across ? 8 : 4);
  // Enough blocks that the SMs finish at about the same time.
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
    // Two lanes fill a memory sector.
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

// The threads that merge one segment's parts.
inline int merging_lanes(int64_t segments, int64_t parts) {
  constexpr int kPartsPerLane = 4, kSegmentsPerSector = 4;
  return power_of_two(parts / kPartsPerLane,
                      kQuantThreads / power_of_two(segments, kSegmentsPerSector));
}

}  // namespace torch_ops::cuda
