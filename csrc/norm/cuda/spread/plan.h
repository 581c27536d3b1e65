// The launch plans of the spread path, which spreads each row over many SMs. kernel.cuh describes
// its kernel.
#pragma once

#include "norm/args.h"
#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// The global memory through which the blocks exchange their sums. It has room for one message from
// each SM in each of kRounds rounds, and is then reused.
struct AllReduceBuffer {
  static constexpr int kRounds = 8, kMessageWords = 4;  // a message holds up to two float64 sums
  static constexpr int kWordsPerSm = kRounds * kMessageWords;
  uint64_t* words;
};

constexpr int kSpreadWarps = 16;  // the most worker warps; the all-reduce warp comes on top
// The most rounds between measuring a row and applying its totals. With a longer lag, a block could
// get so far ahead that it overwrites messages that another block has yet to read.
constexpr int kMaxSpreadLag = AllReduceBuffer::kRounds / 2;

// The bytes of the inputs that are prefetched while the previous kernel ends. The weight and the
// bias are prefetched in addition.
constexpr int kSpreadPdlPrefetchBytes = 2 << 20;
// The next kernel may start this many rounds before the end.
constexpr int kSpreadNoticeRounds = 2;

// These return whether rows are wide enough for the spread path. Narrower rows are just as fast in
// clusters, and a launch of clusters need not wait for the whole GPU to be free.
inline bool may_spread(const NormForward& args) {
  return args.width > 131072;
}
inline bool may_spread(const NormBackward& args) {
  return args.width > 73728;
}

struct SpreadPlan {
  int splits, blocks;  // gridDim.x and gridDim.y; the `blocks` of one split share each of its rows
  int block_width;
  int workers;      // the threads of a block, without the all-reduce warp
  int stage_bytes;  // the size of one stage of one warp
  // Of the `stages` rows in shared memory, `ahead` (1 or 2) are still being copied. The others wait
  // for their totals.
  int stages, ahead;
};

// Returns the plan for threads that hold `columns` columns each, or nullopt if none fits. Each
// round has a fixed cost, so a block takes as much of a row as it can.
inline std::optional<SpreadPlan> plan_spread(int64_t rows, int64_t width, int columns,
                                             int stage_bytes, int shared_bytes,
                                             const Device& device) {
  constexpr int kLineColumns = 64;
  constexpr int kLeastLag = 2;  // the rounds that it takes to hide an all-reduce
  if (!device.launches_cooperatively || rows > INT32_MAX / 2) return std::nullopt;
  for (int ahead : {2, 1}) {
    const int most_warps =
        std::min<int>(kSpreadWarps, shared_bytes / (stage_bytes * (ahead + kLeastLag)));
    const int splits = device.sm_count / ceil_div(width, most_warps * kWarpSize * columns);
    if (splits == 0) continue;

    SpreadPlan plan;
    plan.splits = plan_splits(rows, splits);
    plan.block_width = round_up(ceil_div(width, device.sm_count / splits), kLineColumns);
    plan.blocks = ceil_div(width, plan.block_width);
    plan.workers = round_up(ceil_div(plan.block_width, columns), kWarpSize);
    plan.stage_bytes = stage_bytes;
    plan.stages = std::min<int>(ahead + kMaxSpreadLag,
                                shared_bytes / (plan.workers / kWarpSize * stage_bytes));
    plan.ahead = ahead;
    return plan;
  }
  return std::nullopt;
}

}  // namespace torch_ops::cuda
