// The resident forward kernel. A team keeps its row in registers from the moments to the output, so
// it reads the input only once. The direct, peeled and staged paths all use this kernel.
//
// Each path supplies a `Row` class, which loads and stores a thread's share of a row. Its
// constructor calls `pdl_wait` and starts the loads. Elements of the row that lie outside whole
// packs are called edges. The main members of a Row are:
//   x, has(pack)         the thread's packs, and whether one of them lies inside the row
//   column               the column at which the thread's first pack starts
//   samples()            the number of packs plus the number of edges in the whole row
//   for_each_edge(use)   calls `use(column, x, write)` for each of the thread's edges
//   writer<T>(tensor)    returns a function that stores one of the thread's packs
// fusions.cuh explains the prologue and the epilogue.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/paths.h"
#include "norm/cuda/resident/forward_plan.h"
#include "norm/cuda/resident/fusions.cuh"
#include "norm/cuda/resident/lookahead.cuh"

namespace torch_ops::cuda {

template <class Real, bool kClustered>
using ForwardTeam = Team<Real, kClustered ? kForwardClusterThreads : kMaxBlockThreads, kClustered>;

// The base of every Row class, with the common members and defaults for the optional ones.
template <class InType, class OutType, class ParameterType, int kPackCount>
struct RowShare {
  using In = InType;
  using Out = OutType;
  using Parameter = ParameterType;
  using Real = Compute<In>;
  static constexpr int N = kPackSize<In, Out>, kPacks = kPackCount;

  Pack<In, N> x[kPacks] = {};
  int column;
  int left;  // the number of columns from `column` to the end of the block's packs

  TORCH_OPS_DEVICE bool has(int pack) const { return pack_distance<N>(pack) < left; }

  static constexpr bool kHasSets = false;
  TORCH_OPS_DEVICE int64_t parameter_set() const { return 0; }

  // A parameter is loaded in one step and unpacked in another, so that the loads of the weight and
  // of the bias are in flight together.
  using LoadedParameter = Pack<Parameter, N>;
  TORCH_OPS_DEVICE static LoadedParameter load_parameter(const Parameter* address) {
    return load_cached<N>(address);
  }
  TORCH_OPS_DEVICE static Pack<Parameter, N> parameter(LoadedParameter loaded) { return loaded; }

  template <class Use>
  TORCH_OPS_DEVICE void for_each_edge(Use) {}
  TORCH_OPS_DEVICE void finish_loading() {}
  TORCH_OPS_DEVICE void finish_writing() {}
};

template <class Row, class Prologue, class Epilogue>
__global__ void __launch_bounds__(Row::kMaxThreads, Row::kMinBlocks)
    norm_forward_resident(const __grid_constant__ NormForward args,
                          RowConstants<typename Row::Real> constants, int sm_count,
                          Lookahead lookahead, const __grid_constant__ SetPrefetch set_prefetch,
                          const __grid_constant__ typename Row::Map map) {
  using Real = typename Row::Real;
  constexpr int N = Row::N, kPacks = Row::kPacks;
  constexpr bool kBranchFree = Row::kBranchFree;
  __shared__ typename ForwardTeam<Real, Row::kClustered>::Shared shared;
  ForwardTeam<Real, Row::kClustered> team(shared);

  const auto prefetch_set = [&](unsigned tile) {
    if constexpr (Row::kHasSets) set_prefetch(tile);
  };
  lookahead.prefetch_own(prefetch_set);
  Row row(args, map);
  Prologue prologue(row);
  pdl_launch_dependents();
  const Epilogue epilogue{args, constants, row};
  // The first block on each SM prefetches the parameters into L1, so that they arrive with the
  // input.
  if (blockIdx.x * (Row::kClustered ? gridDim.y : 1) < sm_count) {
#pragma unroll 1
    for (int pack = 0; row.has(pack); ++pack) epilogue.prefetch(pack);
  }
  lookahead.prefetch_ahead(prefetch_set);
  team.assemble();
  row.finish_loading();
  prologue.apply(args, row);

  // Returns a function that visits the first `count` elements of each pack, and all the edges.
  const auto elements = [&](int count) {
    return [&row, count](auto visit) {
    // The loop runs backwards. Otherwise the compiler would put additions between the loads, and
    // each load would wait for the one before it.
#pragma unroll
      for (int pack = kPacks - 1; pack >= 0; --pack) {
        const bool skips = !kBranchFree && count == N;
        if (!skips || row.has(pack)) {
#pragma unroll
          for (int i = 0; i < count; ++i) visit(row.x[pack][i], skips || row.has(pack));
        }
        if (count == N) row.x[pack].template forget_widened<kBranchFree>();
      }
      row.for_each_edge([&](int, Real x, auto) { visit(x, true); });
    };
  };
  constexpr bool kSamples = kSamplesPivot<typename Row::In, typename Row::Out>;
  Moments<Real> moments;
  if constexpr (Prologue::kMeasures) {
    moments = prologue.moments(team, constants);
  } else {
    moments = row_moments(team, constants,
                          kSamples ? __fdividef(1, row.samples()) : constants.inverse_width,
                          elements(kSamples ? 1 : N), elements(N));
  }
  const auto save = [&] {
    const bool leads_team = threadIdx.x == 0 && (!Row::kClustered || blockIdx.y == 0);
    if (leads_team && row.exists()) save_moments(args, row.moments_offset(), moments);
  };

  const Normalizer<Real> normalize = constants.normalizer(moments);
  const auto writer = row.template writer<typename Row::Out>(NormForward::kOutput);
  const auto write = [&](const typename Epilogue::Loaded& loaded, int pack, bool present) {
    Real y[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      y[i] = epilogue.apply(loaded, i, normalize(prologue.at(row, pack, i)));
    writer(pack, Pack<typename Row::Out, N>::of(y), present);
  };
  if constexpr (kBranchFree) {
    typename Epilogue::Loaded loaded[2];
    epilogue.load(loaded[0], 0, row.has(0));
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (pack + 1 < kPacks) epilogue.load(loaded[(pack + 1) % 2], pack + 1, row.has(pack + 1));
      write(loaded[pack % 2], pack, row.has(pack));
    }
    save();
  } else {
    save();
    typename Epilogue::Loaded loaded;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (!row.has(pack)) break;
      epilogue.load(loaded, pack, true);
      write(loaded, pack, true);
    }
  }
  row.for_each_edge([&](int column, Real x, auto write_element) {
    write_element(narrow<typename Row::Out>(epilogue.apply_at(column, normalize(x))));
  });
  row.finish_writing();
}

template <class Row, class Prologue = NoPrologue<Row>, class Epilogue = Affine<Row>>
void launch_forward(const NormCall<NormForward>& call, const ForwardPlan& plan, int64_t tiles,
                    const typename Row::Map& map, int shared_bytes = 0) {
  constexpr auto kKernel = norm_forward_resident<Row, Prologue, Epilogue>;
  if (plan.cluster_blocks > kPortableClusterBlocks || shared_bytes > 0) {
    using Shared = typename ForwardTeam<typename Row::Real, Row::kClustered>::Shared;
    lift_limits<kKernel>(dynamic_shared_limit<Shared>(call.device), call.stream);
  }
  Launch(dim3(tiles, plan.cluster_blocks), dim3(plan.block.lanes, plan.block.teams), call.stream,
         shared_bytes)
      .as_clusters()
      .run(kKernel, call.args, RowConstants<typename Row::Real>(call.args), call.device.sm_count,
           Lookahead(call, plan.block.teams, plan.cluster_blocks),
           SetPrefetch(call.args, plan.block.teams), map);
}

}  // namespace torch_ops::cuda
