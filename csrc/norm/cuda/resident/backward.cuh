// The resident backward kernel, which keeps a row in registers and so reads each tensor only once.
// The direct, peeled, staged and rotated paths all use it.
//
// A block loops over tiles, and a tile has one row for each of the block's teams. A thread has the
// same columns in every row, so the weight and the sums for the parameter gradients stay in its
// registers. Columns and rows past the end read as zeros, which add nothing to any sum.
//
// Each path supplies a `Pipeline`, which moves the tiles through a ring of stages in shared memory:
//   fetch(tile)   starts to copy a tile into the oldest stage; a negative number copies nothing
//   visit(tile)   waits for the oldest stage, and returns an object that reads the thread's share
//                 of the row and writes its results
//   release()     makes sure that the stage has been read, so that it can be filled again
//   load_weight   loads one of the thread's packs of a parameter
//   shift(team)   returns how many columns before the start of its row a team's packs begin
// fusions.cuh explains the prologue and the epilogue.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/backward_stage.cuh"
#include "norm/cuda/pdl_prefetch.cuh"
#include "norm/cuda/resident/backward_plan.h"
#include "norm/cuda/resident/block_sums.cuh"
#include "norm/cuda/resident/fusions.cuh"

namespace torch_ops::cuda {

template <class Real>
using BackwardTeam = Team<Real, backward_threads(16) * kMaxClusterBlocks, true>;

// The base of every Pipeline, with the types and sizes of a thread's share of a row. The share
// takes `kWords` 32-bit words once it is widened to the compute type. `WrittenType` is the element
// type of the input's gradient.
template <class InType, class GradType, int kWords, class WrittenType = InType,
          int kMostElements = kPackSize<WrittenType>>
struct BackwardShare {
  using In = InType;
  using Grad = GradType;
  using Written = WrittenType;
  using Real = Compute<In>;
  static constexpr int N = std::min(kPackSize<In, Grad>, kMostElements);
  static constexpr int kColumns = kWords * 4 / sizeof(Real);
  static constexpr int kPacks = kColumns / N;
  static constexpr int kMaxThreads = backward_threads(kWords);
  // A pipeline that serves only RMS norms clears this, which saves two additions for each element.
  static constexpr bool kMayCenter = true;

  // Returns the column at which one of the thread's packs starts, within the block's columns.
  TORCH_OPS_DEVICE static int column_in_block(int pack) { return pack_column<N>(pack); }

  // What a thread reads of a row.
  struct Row {
    bool exists;
    Real mean, variance;
    Pack<In, N> x[kPacks];
    Pack<Grad, N> grad[kPacks];
  };
};

// Tells each block which tiles to process. A block starts near the last tile and steps backwards,
// because the previous kernel has left its last rows in the L2 cache.
//
// A launch covers `taken` consecutive tiles out of every `period`. That is all of them, unless a
// peeled pass needs two launches (see SplitPlan in backward_plan.h). The first `splits` blocks
// along x share the tiles from `tail_tiles` on. Any further blocks share the tiles below that,
// which are the tail (see `wants_tail` in the same file).
struct TileSchedule {
  int64_t last_tile;
  int taken, period, step;
  int first_split;  // the number of splits in the earlier launch, if there is one
  int splits, tail_tiles;
  int block_width, stages;
  BlockSumsPlan block_sums;

  TORCH_OPS_DEVICE int split() const { return first_split + blockIdx.z * gridDim.x + blockIdx.x; }
  TORCH_OPS_DEVICE bool is_in_tail() const { return blockIdx.x >= splits; }
  TORCH_OPS_DEVICE int lowest_tile() const { return is_in_tail() ? 0 : tail_tiles; }
  TORCH_OPS_DEVICE int64_t first_tile() const {
    if (is_in_tail()) return tail_tiles - 1 - static_cast<int>(blockIdx.x - splits);
    return last_tile - blockIdx.x - (taken < period ? blockIdx.x / taken * (period - taken) : 0);
  }
};

template <class Pipeline, class Prologue, class Epilogue>
__global__ void __launch_bounds__(Pipeline::kMaxThreads, 1)
    norm_backward_resident(const __grid_constant__ NormBackward args,
                           RowConstants<typename Pipeline::Real> constants, TileSchedule schedule,
                           PdlPrefetch pdl_prefetch, const __grid_constant__ ParameterGrads grads,
                           const __grid_constant__ typename Pipeline::Map map) {
  using Real = typename Pipeline::Real;
  constexpr int N = Pipeline::N, kColumns = Pipeline::kColumns;
  __shared__ typename BackwardTeam<Real>::Shared shared;
  BackwardTeam<Real> team(shared);
  if (!schedule.is_in_tail()) pdl_prefetch.prefetch();
  Pipeline pipeline(args, map, schedule);
  const int64_t start = schedule.first_tile();
  const int step = schedule.step, lowest = schedule.lowest_tile();
  const auto fetch = [&](int64_t tile) { pipeline.fetch(tile >= lowest ? tile : -1); };
  pdl_wait();

#pragma unroll 1
  for (int ahead = 0; ahead < schedule.stages; ++ahead) fetch(start - ahead * step);

  Prologue prologue(args, constants, pipeline);
  team.assemble();

  for (int64_t tile = start; tile >= lowest; tile -= step) {
    const auto visit = pipeline.visit(tile);
    typename Pipeline::Row row = visit.read();
    const Real rstd = inverse_sqrt(row.exists ? row.variance + constants.eps : 1);
    Real normal[kColumns], gradient[kColumns];
    prologue.normalize(args, visit, row, rstd, normal);
    Sums<Real, 2> sums{};
#pragma unroll
    for (int own = 0; own < kColumns; ++own) {
      const Real grad = row.grad[own / N][own % N];
      gradient[own] = prologue(own, grad);
      add_gradient_terms(sums, gradient[own], normal[own]);
      gradient[own] = rounded_product(gradient[own], rstd);
      prologue.accumulate(own, grad, normal[own]);
    }
    Epilogue epilogue;
    epilogue.read(args, visit, row, gradient);
    pipeline.release();
    fetch(tile - schedule.stages * step);
    if (!args.tensors[NormBackward::kGradInput]) continue;

    RowGradient<Real> row_gradient{};
    if constexpr (Pipeline::kMayCenter) {
      row_gradient = constants.gradient(team.sum(sums)).times(rstd);
    } else {
      row_gradient.mean_g_normal = constants.average(team.sum(Sums<Real, 1>{sums[1]})[0]) * rstd;
    }
    epilogue.write(args, visit, prologue, row_gradient, rstd, gradient, normal);
    visit.finish_writing();
  }

  pdl_launch_dependents();
  // After the last row, add up the teams' sums for the parameter gradients and write them out.
  const int first_column = blockIdx.y * schedule.block_width;
  BlockSums<Pipeline>::write(grads, pipeline, schedule.block_sums,
                             {schedule.split(), first_column, schedule.block_width}, prologue.sums);
}

template <class Real>
int backward_shared_limit(const Device& device) {
  return dynamic_shared_limit<typename BackwardTeam<Real>::Shared>(device);
}

// Launches the kernel, followed by the one that adds the partial sums. `tiles` is the number of
// tiles for each set of parameters. The tiles of one block must lie a multiple of `period` apart.
// Returns false, and launches nothing, if too few splits can run for that, or if there are too many
// sets.
template <class Pipeline, class Prologue = FromInput<Pipeline>,
          class Epilogue = AddResidualBackward<Pipeline>>
bool launch_backward(const NormCall<NormBackward>& call, const BackwardPlan& plan, int64_t tiles,
                     const typename Pipeline::Map& map, int pipeline_bytes, int period = 1) {
  using Real = typename Pipeline::Real;
  const int resident = plan.resident_splits(call.device);
  const int affordable = ParameterGrads::affordable_splits(call, 2 * resident);
  const int64_t sets = call.args.sets.count.divisor();
  const SplitPlan split_plan = sets > 1 ? plan_set_splits(sets, tiles, resident, affordable)
                                        : plan_periodic_splits(tiles, period, resident, affordable);
  if (split_plan.splits == 0) return false;
  const bool has_tail =
      sets == 1 && 2 * split_plan.splits <= affordable &&
      wants_tail(call.args.rows * call.args.width, call.args.width, call.device.sm_count);
  const int tail_tiles = has_tail ? plan_tail(tiles, split_plan.splits) : 0;
  const int blocks = split_plan.splits + std::min(tail_tiles, split_plan.splits);
  const ParameterGrads grads(call, blocks * split_plan.launches);

  constexpr auto kKernel = norm_backward_resident<Pipeline, Prologue, Epilogue>;
  const int shared_limit = backward_shared_limit<Real>(call.device);
  lift_limits<kKernel>(shared_limit, call.stream);
  const BlockSumsPlan block_sums = BlockSums<Pipeline>::plan(
      call.args, plan.block, without_padding(shared_limit) / plan.blocks_per_sm);
  PdlPrefetch pdl_prefetch(split_plan.splits * plan.cluster_blocks);
  if (call.has_dense_tensors() && sets == 1)
    pdl_prefetch.add_last_rows(call.args, kPdlPrefetchBytes);
  const auto run = [&](int64_t last_tile, int taken, int first_split) {
    const TileSchedule schedule{
        last_tile,   taken,
        period,      taken < period ? split_plan.splits / taken * period : split_plan.splits,
        first_split, split_plan.splits,
        tail_tiles,  plan.block_packs * Pipeline::N,
        plan.stages, block_sums};
    Launch(dim3(blocks, plan.cluster_blocks, sets), dim3(plan.block.lanes, plan.block.teams),
           call.stream, std::max(pipeline_bytes, block_sums.shared_bytes))
        .as_clusters()
        .run(kKernel, call.args, RowConstants<Real>(call.args), schedule, pdl_prefetch, grads, map);
  };
  if (split_plan.launches == 1) {
    run(tiles - 1, period, 0);
  } else {
    run(tiles - 1, period - 1, 0);
    run(tiles - period, 1, split_plan.splits);
  }
  grads.add_partials(call.stream);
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
