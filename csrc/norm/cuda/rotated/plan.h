// Chooses the launch plan of the rotated forward kernel. The backward pass is planned with the
// other resident ones, in ../resident/backward_plan.h.
#pragma once

#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// A thread holds this many columns, and a block has at most this many threads.
constexpr int kRotatedColumns = 16, kRotatedThreads = 512;

struct RotatedPlan {
  BlockShape block;
  int rounds;  // the consecutive rows that each team takes
};

// `inner_rows` is the size of the innermost dimension of the rows. A team's rows never cross its
// end.
inline std::optional<RotatedPlan> plan_rotated_forward(int64_t width, int64_t inner_rows) {
  if (width > kRotatedColumns * kRotatedThreads) return std::nullopt;
  const BlockShape block = block_of_teams(ceil_div(width, kRotatedColumns), 128);
  for (int rounds : {2, 3, 5, 7}) {
    if (inner_rows % rounds == 0) return RotatedPlan{block, rounds};
  }
  return RotatedPlan{block, 1};
}

}  // namespace torch_ops::cuda
