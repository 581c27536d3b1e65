// The backward pass in one read of the input and of the incoming gradients.
//
// A block walks over tiles, which have one row for each team. A thread keeps the same columns in
// every row, so the weight and the sums for the parameter gradients stay in its registers. Columns
// and rows past the end read as zeros, which add nothing to any sum.
//
// `Walk` brings the tiles in and out, through a ring of stages in shared memory.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/backward_stage.cuh"
#include "norm/cuda/pdl_prefetch.cuh"
#include "norm/cuda/resident/backward_plan.h"
#include "norm/cuda/resident/block_sums.cuh"
#include "norm/cuda/row.cuh"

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
  BlockSumsPlan block_sums;

  __device__ __forceinline__ int walker() const { return first_walker + blockIdx.x; }
  __device__ __forceinline__ int64_t first_tile() const {
    return last_tile - blockIdx.x - (taken < period ? blockIdx.x / taken * (period - taken) : 0);
  }
};

template <class Walk>
__global__ void __launch_bounds__(Walk::kMaxThreads, 1)
    norm_backward_resident(const __grid_constant__ NormBackward args,
                           RowConstants<typename Walk::Real> constants, Itinerary itinerary,
                           Headstart headstart, const __grid_constant__ ParameterGrads grads,
                           const __grid_constant__ typename Walk::Map map) {
  using In = typename Walk::In;
  using Real = typename Walk::Real;
  constexpr int N = Walk::N, kPacks = Walk::kPacks, kColumns = Walk::kColumns;
  __shared__ typename BackwardTeam<Real>::Shared shared;
  BackwardTeam<Real> team(shared);
  headstart.prefetch();
  Walk walk(args, map, itinerary);
  const int64_t start = itinerary.first_tile();
  const int step = itinerary.step;
  await_previous_kernel();

#pragma unroll 1
  for (int ahead = 0; ahead < itinerary.stages; ++ahead) walk.fetch(start - ahead * step);

  Real weight[kColumns];
  load_weight<In, N, kPacks>(args, constants.weight_offset, weight,
                             [&](auto* data, int pack) { return walk.load_weight(data, pack); });
  team.assemble();

  Real totals[kParameterKinds][kColumns] = {};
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
      totals[kWeight][own] = fma(grad, normal[own], totals[kWeight][own]);
      totals[kBias][own] += grad;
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
  const int first_column = blockIdx.y * itinerary.block_width;
  BlockSums<Walk>::write(grads, walk, itinerary.block_sums,
                         {itinerary.walker(), first_column, itinerary.block_width}, totals);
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
  const Device& device = call.device;
  const int resident = plan.resident_walkers(device);
  const Crew crew =
      plan_crew(tiles, period, resident, ParameterGrads::affordable_walkers(call, 2 * resident));
  if (crew.walkers == 0) return false;
  const ParameterGrads grads(call, crew.walkers * crew.launches);

  constexpr auto kKernel = norm_backward_resident<Walk>;
  const int shared_limit = backward_shared_limit<Real>(device);
  lift_limits<kKernel>(shared_limit, call.queue);
  const BlockSumsPlan block_sums = BlockSums<Walk>::plan(
      call.args, plan.block, without_padding(shared_limit) / plan.blocks_per_multiprocessor);
  Headstart headstart(crew.walkers * plan.cluster_blocks);
  if (call.is_dense()) headstart.add_last_rows(call.args, kHeadstartBytes);
  const auto run = [&](int64_t last_tile, int taken, int first_walker) {
    const Itinerary itinerary{
        last_tile,    taken,
        period,       taken < period ? crew.walkers / taken * period : crew.walkers,
        first_walker, plan.block_packs * Walk::N,
        plan.stages,  block_sums};
    Launch(dim3(crew.walkers, plan.cluster_blocks), dim3(plan.block.lanes, plan.block.teams),
           call.queue, std::max(walk_bytes, block_sums.shared_bytes))
        .early(device)
        .as_clusters()
        .run(kKernel, call.args, RowConstants<Real>(call.args), itinerary, headstart, grads, map);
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
          backward_shared_limit<Compute<In>>(call.device)};
}

}  // namespace torch_ops::cuda
