// The last step of the resident backward kernel. Each team of a block holds sums for the parameter
// gradients over its own rows. This step adds them across the teams, through shared memory, and
// writes the result as the partial sums of the block's split.
#pragma once

#include "core/cuda/pack.cuh"
#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {

struct BlockSumsPlan {
  // 2 if both the weight's and the bias's sums are wanted and fit, or else 1
  int kinds_at_once;
  int column_lanes;  // the threads that work together to add up one group of columns
  int shared_bytes;
};

// The number of a block's split, the block's first column, and its number of columns.
struct BlockPlace {
  int split, first, width;
};

template <class Pipeline>
class BlockSums {
  using Real = typename Pipeline::Real;
  static constexpr int kGroup = kPackSize<Real>;  // the columns that a thread adds up at once
  using Group = Sums<Real, kGroup>;

 public:
  static BlockSumsPlan plan(const NormBackward& args, BlockShape block, int shared_bytes) {
    const int kind_bytes = block.teams * team_bytes(block.lanes);
    const bool has_room = 2 * kind_bytes + sizeof(Group) <= shared_bytes;
    const int kinds = args.grad_weight && args.grad_bias && has_room ? 2 : 1;
    // This always counts both the weight and the bias. The order of the additions, and so the bits
    // of one gradient, then do not depend on whether the other gradient is wanted.
    const int thread_groups = kParameterKinds * Pipeline::kColumns / kGroup;
    int lanes = 1;
    while (lanes < kWarpSize && 2 * lanes * thread_groups <= block.teams) lanes *= 2;
    return {kinds, lanes, static_cast<int>(kinds * kind_bytes + sizeof(Group))};
  }

  template <int kKinds>
  TORCH_OPS_DEVICE static void write(const ParameterGrads& grads, const Pipeline& pipeline,
                                     const BlockSumsPlan& plan, BlockPlace place,
                                     const Real (&sums)[kKinds][Pipeline::kColumns]) {
#pragma unroll 1
    for (int first_kind = 0; first_kind < kKinds; first_kind += plan.kinds_at_once) {
      if (!grads.total(first_kind)) continue;
      const int kinds = first_kind == kAddendGate && kKinds > kAddendGate ? 1 : plan.kinds_at_once;
      __syncthreads();
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) {
        const unsigned slot = kind - first_kind;
        if (slot < kinds) share(pipeline, slot * blockDim.y + threadIdx.y, sums[kind]);
      }
      __syncthreads();
      add_teams(grads, pipeline, plan, place, first_kind, kinds);
    }
  }

 private:
  // Returns the shared memory for one team's sums. They begin with one group of padding, so that
  // neighbouring teams start in different banks.
  TORCH_OPS_HOST_DEVICE static int team_bytes(int lanes) {
    return (lanes * Pipeline::kColumns + kGroup) * sizeof(Real);
  }

  TORCH_OPS_DEVICE static uint32_t address(int team, int column) {
    // If a pack has two groups, a warp that stores one group of each pack would use only half of
    // the banks. So the two groups swap places in every other 128-byte line.
    if constexpr (Pipeline::N > kGroup && !Pipeline::kShifts) column ^= column >> 3 & kGroup;
    return shared_memory() + team * team_bytes(blockDim.x) + (kGroup + column) * sizeof(Real);
  }

  // Stores this thread's sums in shared memory, in the order of their columns.
  TORCH_OPS_DEVICE static void share(const Pipeline& pipeline, int team, const Real* sums) {
#pragma unroll
    for (int own = 0; own < Pipeline::kColumns; own += kGroup) {
      Group group;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) group[i] = sums[own + i];
      in_shared<Group>(
          address(team, pipeline.column_in_block(own / Pipeline::N) + own % Pipeline::N)) = group;
    }
  }

  // Adds up the teams' sums in shared memory, and writes the totals. A task is one group of columns
  // of one parameter.
  TORCH_OPS_DEVICE static void add_teams(const ParameterGrads& grads, const Pipeline& pipeline,
                                         const BlockSumsPlan& plan, BlockPlace place,
                                         int first_kind, int kinds) {
    // In a cluster, all teams have the same shift, so the columns of its blocks do not overlap.
    const int begin = place.first - pipeline.shift(0);
    const int end = min(static_cast<int>(grads.width()), begin + place.width);
    const int origin = max(begin, 0) & -kGroup, groups = (end - origin + kGroup - 1) / kGroup;
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, lanes = plan.column_lanes;
    const int lane = thread & (lanes - 1), shift = __ffs(lanes) - 1;
    const int tasks = groups * kinds, teams = blockDim.y;
#pragma unroll 1
    for (int turn = 0; turn < tasks; turn += blockDim.x * blockDim.y >> shift) {
      const int task = turn + (thread >> shift), slot = task >= groups;
      const int column = origin + (task - slot * groups) * kGroup;
      const auto sums_of = [&](int team) {
        Group group{};
        if (team >= teams) return group;
        const uint32_t from =
            address(slot * teams + team, column - place.first + pipeline.shift(team));
        if constexpr (Pipeline::kShifts) {
#pragma unroll
          for (int i = 0; i < kGroup; ++i) group[i] = in_shared<Real>(from + i * sizeof(Real));
        } else {
          group = in_shared<Group>(from);
        }
        return group;
      };
      Group total{};
      // Pairwise sums have less rounding error than a chain.
#pragma unroll 1
      for (int team = lane; task < tasks && team < teams; team += 4 * lanes) {
        total = total + ((sums_of(team) + sums_of(team + lanes)) +
                         (sums_of(team + 2 * lanes) + sums_of(team + 3 * lanes)));
      }
      if (lanes > 1) total = sum_lanes<kWarpSize>(total, lanes);
      if (lane != 0 || task >= tasks) continue;
      const int kind = first_kind + slot;
      if (Pipeline::kShifts && (column < begin || column + kGroup > end)) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          if (column + i < begin || column + i >= end) continue;
          grads.write<Real, 1>(place.split, kind, column + i, {total[i]});
        }
      } else {
        grads.write(place.split, kind, column, total);
      }
    }
  }
};

}  // namespace torch_ops::cuda
