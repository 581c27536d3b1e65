// The backward pass in one read of the input and of the incoming gradients.
//
// A block walks over tiles, which have one row for each team. A thread keeps the same columns in
// every row, so the weight and the sums for the parameter gradients stay in its registers. Columns
// and rows past the end read as zeros, which add nothing to any sum.
//
// `Walk` brings the tiles in and out, through a ring of stages in shared memory.
#pragma once

#include "cuda/norm_backward_plan.h"
#include "cuda/norm_parameter_grads.cuh"
#include "cuda/norm_row.cuh"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {

template <class Real>
using BackwardTeam = Team<Real, backward_threads(16) * kMaxClusterBlocks, true>;

// A thread's share of a row: `kWords` 32-bit words in the compute type.
template <class InType, class GradType, int kWords>
struct BackwardShare {
  using In = InType;
  using Grad = GradType;
  using Real = Compute<In>;
  static constexpr int N = kPackSize<In, Grad>;
  static constexpr int kColumns = kWords * 4 / sizeof(Real);
  static constexpr int kPacks = kColumns / N;
  static constexpr int kMaxThreads = backward_threads(kWords);

  // What a thread reads of a row.
  struct Row {
    bool exists;
    Real mean, variance;
    Pack<In, N> x[kPacks];
    Pack<Grad, N> grad[kPacks];
  };
};

// The tiles that a launch covers: `taken` consecutive ones out of every `period`. Blocks walk from
// the last down, because whatever ran before left its last rows in the L2 cache.
struct Itinerary {
  int64_t last_tile;
  int taken, period, step;
  int first_walker;  // the number of those in an earlier launch
  int block_width, stages;
  int column_lanes;  // the threads that add up the teams' sums for one column, at the end

  __device__ __forceinline__ int walker() const { return first_walker + blockIdx.x; }
  __device__ __forceinline__ int64_t first_tile() const {
    return last_tile - blockIdx.x - (taken < period ? blockIdx.x / taken * (period - taken) : 0);
  }
};

template <class Real>
__device__ __forceinline__ void fetch_moments(const NormBackward& args, int64_t offset, bool exists,
                                              uint32_t mean, uint32_t variance) {
  const int bytes = exists ? sizeof(Real) : 0;
  copy_async<Real>(mean, static_cast<const Real*>(args.mean) + offset, args.centered ? bytes : 0);
  copy_async<Real>(variance, static_cast<const Real*>(args.variance) + offset, bytes);
}

// Adds the sums of a block's teams in shared memory, and hands them on as one walker's.
template <class Walk>
struct BlockSums {
  using Real = typename Walk::Real;
  static constexpr int kGroup = kPackSize<Real>;  // the columns that a thread adds up at once
  using Group = Sums<Real, kGroup>;

  // A group of padding comes first, so that neighbouring teams start in different banks.
  TORCH_OPS_HOST_DEVICE static int team_bytes(int lanes) {
    return (lanes * Walk::kColumns + kGroup) * sizeof(Real);
  }
  static int bytes(BlockShape block) {
    return block.teams * team_bytes(block.lanes) + sizeof(Group);
  }

  static int column_lanes(BlockShape block) {
    int lanes = 1;
    while (lanes < kWarpSize && 2 * lanes * Walk::kColumns <= block.teams * kGroup) lanes *= 2;
    return lanes;
  }

  __device__ __forceinline__ static void write(const ParameterGrads& grads, int kind,
                                               const Walk& walk, const Itinerary& itinerary,
                                               const Real* sums) {
    if (!grads.total(kind)) return;
    const auto address = [memory = shared_memory()](int team, int column) -> uint32_t {
      return memory + team * team_bytes(blockDim.x) + (kGroup + column) * sizeof(Real);
    };
    __syncthreads();
#pragma unroll
    for (int own = 0; own < Walk::kColumns; own += kGroup) {
      Group group;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) group[i] = sums[own + i];
      in_shared<Group>(address(threadIdx.y, pack_column<Walk::N>(own / Walk::N) + own % Walk::N)) =
          group;
    }
    __syncthreads();

    // The teams of a cluster all have one shift, so that its blocks' columns do not overlap.
    const int first = blockIdx.y * itinerary.block_width, begin = first - walk.shift(0);
    const int end = min(static_cast<int>(grads.width()), begin + itinerary.block_width);
    const auto sums_of = [&](int team, int column) {
      const uint32_t from = address(team, column - first + walk.shift(team));
      Group group;
      if constexpr (Walk::kShifts) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) group[i] = in_shared<Real>(from + i * sizeof(Real));
      } else {
        group = in_shared<Group>(from);
      }
      return group;
    };
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, lanes = itinerary.column_lanes;
    const int lane = thread & (lanes - 1), shift = __ffs(lanes) - 1;
#pragma unroll 1
    for (int turn = max(begin, 0) & -kGroup; turn < end;
         turn += (blockDim.x * blockDim.y >> shift) * kGroup) {
      const int column = turn + (thread >> shift) * kGroup;
      Group total{};
      // In pairs, which loses less than one chain.
#pragma unroll 1
      for (int team = lane; column < end && team < blockDim.y; team += 2 * lanes) {
        Group pair = sums_of(team, column);
        if (team + lanes < blockDim.y) pair = pair + sums_of(team + lanes, column);
        total = total + pair;
      }
      if (lanes > 1) total = sum_lanes<kWarpSize>(total, lanes);
      if (lane != 0 || column >= end) continue;
      if (Walk::kShifts && (column < begin || column + kGroup > end)) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          if (column + i < begin || column + i >= end) continue;
          grads.write<Real, 1>(itinerary.walker(), kind, column + i, {total[i]});
        }
      } else {
        grads.write(itinerary.walker(), kind, column, total);
      }
    }
  }
};

template <class Walk>
__global__ void __launch_bounds__(Walk::kMaxThreads, 1)
    norm_backward_resident(const __grid_constant__ NormBackward args,
                           RowConstants<typename Walk::Real> constants, Itinerary itinerary,
                           const __grid_constant__ ParameterGrads grads,
                           const __grid_constant__ typename Walk::Map map) {
  using In = typename Walk::In;
  using Real = typename Walk::Real;
  constexpr int N = Walk::N, kPacks = Walk::kPacks, kColumns = Walk::kColumns;
  __shared__ typename BackwardTeam<Real>::Shared shared;
  BackwardTeam<Real> team(shared);
  Walk walk(args, map, itinerary);
  await_previous_kernel();

  const int64_t start = itinerary.first_tile();
  const int step = itinerary.step;
#pragma unroll 1
  for (int ahead = 0; ahead < itinerary.stages; ++ahead) walk.fetch(start - ahead * step);

  Real weight[kColumns];
  load_weight<In, N, kPacks>(args, constants.weight_offset, weight,
                             [&](auto* data, int pack) { return walk.load_weight(data, pack); });
  team.assemble();

  Real weight_sums[kColumns] = {}, bias_sums[kColumns] = {};
  for (int64_t tile = start; tile >= 0; tile -= step) {
    const auto visit = walk.visit(tile);
    const typename Walk::Row row = visit.read();
    const Real scale = inverse_sqrt(row.exists ? row.variance + constants.eps : 1);
    Real normal[kColumns], gradient[kColumns];
    Sums<Real, 2> sums{};
#pragma unroll
    for (int own = 0; own < kColumns; ++own) {
      const Real grad = row.grad[own / N][own % N];
      normal[own] = (row.x[own / N][own % N] - row.mean) * scale;
      gradient[own] = rounded_product(grad, weight[own]);
      RowGradient<Real>::add(sums, gradient[own], normal[own]);
      gradient[own] = rounded_product(gradient[own], scale);
      weight_sums[own] = fma(grad, normal[own], weight_sums[own]);
      bias_sums[own] += grad;
    }
    if (args.tensors[NormBackward::kGradSummed]) {
      visit.read_grad_summed([&](int pack, Pack<In, N> grad_summed) {
#pragma unroll
        for (int i = 0; i < N; ++i) gradient[pack * N + i] += grad_summed[i];
      });
    }
    walk.release();
    walk.fetch(tile - itinerary.stages * step);
    if (!args.tensors[NormBackward::kGradInput]) continue;

    const RowGradient<Real> row_gradient(team.sum(sums), constants, scale);
#pragma unroll
    for (int own = 0; own < kColumns; ++own) {
      gradient[own] = row_gradient.at(gradient[own], normal[own]);
    }
    for_each_input_gradient<In>(args, [&](auto type, int tensor) {
      visit.template write<decltype(type)>(tensor, gradient);
    });
    visit.finish_writing();
  }

  let_next_kernel_start();
  await_copies();
  BlockSums<Walk>::write(grads, kWeight, walk, itinerary, weight_sums);
  BlockSums<Walk>::write(grads, kBias, walk, itinerary, bias_sums);
}

template <class Real>
int backward_shared_limit(const Device& device) {
  return dynamic_shared_limit<typename BackwardTeam<Real>::Shared>(device);
}

// A block's tiles lie a multiple of `period` apart. Returns false, with nothing launched, if too
// few walkers can run for that.
template <class Walk>
bool launch_backward(const NormCall<NormBackward>& call, const BackwardPlan& plan, int64_t tiles,
                     const typename Walk::Map& map, int walk_bytes, int period = 1) {
  using Real = typename Walk::Real;
  const Device& device = device_facts(call.queue.device);
  const int resident = plan.resident_walkers(device);
  const Crew crew =
      plan_crew(tiles, period, resident, ParameterGrads::affordable_walkers(call, 2 * resident));
  if (crew.walkers == 0) return false;
  const ParameterGrads grads(call, crew.walkers * crew.launches);

  constexpr auto kKernel = norm_backward_resident<Walk>;
  lift_limits<kKernel>(backward_shared_limit<Real>(device), call.queue);
  const auto run = [&](int64_t last_tile, int taken, int first_walker) {
    const Itinerary itinerary{
        last_tile,    taken,
        period,       taken < period ? crew.walkers / taken * period : crew.walkers,
        first_walker, plan.block_packs * Walk::N,
        plan.stages,  BlockSums<Walk>::column_lanes(plan.block)};
    Launch(dim3(crew.walkers, plan.cluster_blocks), dim3(plan.block.lanes, plan.block.teams),
           call.queue, std::max(walk_bytes, BlockSums<Walk>::bytes(plan.block)))
        .early(device)
        .as_clusters()
        .run(kKernel, call.args, RowConstants<Real>(call.args), itinerary, grads, map);
  };
  if (crew.launches == 1) {
    run(tiles - 1, period, 0);
  } else {
    run(tiles - 1, period - 1, 0);
    run(tiles - period, 1, crew.walkers);
  }
  grads.add_partials(call.queue);
  return true;
}

template <class In, class Grad>
BackwardProblem backward_problem(const NormCall<NormBackward>& call, BackwardKind kind,
                                 const StagingNeeds& needs) {
  return {kind,
          call.args.width,
          kPackSize<In, Grad>,
          sizeof(In),
          sizeof(Compute<In>),
          needs,
          backward_shared_limit<Compute<In>>(device_facts(call.queue.device))};
}

}  // namespace torch_ops::cuda
