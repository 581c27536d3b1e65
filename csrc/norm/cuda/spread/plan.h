// Launch plans of the kernels that spread a row over many SMs.
#pragma once

#include "norm/args.h"
#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// The global memory through which the blocks exchange their sums: a message for each SM and round.
struct AllReduceBuffer {
  static constexpr int kRounds = 8, kMessageWords = 4;  // two sums in float64
  static constexpr int kWordsPerSm = kRounds * kMessageWords;
  uint64_t* words;
};

constexpr int kSpreadWarps = 16;  // beside the all-reduce warp
// A block that is further ahead of the others would overwrite messages that they have yet to read.
constexpr int kMaxSpreadLag = AllReduceBuffer::kRounds / 2;

// The bytes of the inputs that are prefetched during the PDL wait, beside the parameters.
constexpr int kSpreadPdlPrefetchBytes = 2 << 20;
// The next kernel may start this many rounds before the end.
constexpr int kSpreadNoticeRounds = 2;

// Narrower rows do as well in clusters, which need not wait for the whole GPU to be free.
inline bool may_spread(const NormForward& args) {
  return args.width > 131072;
}
inline bool may_spread(const NormBackward& args) {
  return args.width > 73728;
}

struct SpreadPlan {
  int splits, blocks;  // along x and y
  int block_width;
  int workers;        // the threads that have columns
  int stage_bytes;    // for a warp
  int stages, ahead;  // one or two are on their way, and the others wait for their totals
};

// A thread takes `columns`. A round has a fixed cost, so blocks take as much of a row as they can.
inline std::optional<SpreadPlan> plan_spread(int64_t rows, int64_t width, int columns,
                                             int stage_bytes, int shared_bytes,
                                             const Device& device) {
  constexpr int kLineColumns = 64;
  constexpr int kLeastLag = 2;  // rounds that the all-reduce needs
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
