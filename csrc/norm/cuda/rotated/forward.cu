// The forward pass of the RMS norm with RoPE.
//
// A row can be as short as one head, and a thread would then spend more instructions on finding its
// columns and its weights than on the row. So unlike in the resident forward kernel, each team
// takes several consecutive rows, which usually also share their table entries.
#include "core/cuda/runtime.cuh"
#include "norm/cuda/resident/lookahead.cuh"
#include "norm/cuda/rotated/heads.cuh"
#include "norm/cuda/rotated/plan.h"

namespace torch_ops::cuda {
namespace {

// Describes the rows of a team and of a block.
struct Rounds {
  int count;
  SmallOffsets<HeadMap::kOffsets> steps;  // from one row of a team to the next
  unsigned tile_rows;
  int tile_table_bytes;  // the bytes of each table that a block reads, or 0 to prefetch none
};

template <class In, class Out, class Table, int N>
__global__ void __launch_bounds__(kRotatedThreads, 1)
    norm_forward_rotated(const __grid_constant__ NormForward args, RowConstants<float> constants,
                         Rounds rounds, Lookahead lookahead, const __grid_constant__ HeadMap map) {
  constexpr int kPacks = kRotatedColumns / N;
  using RowTeam = Team<float, kRotatedThreads>;
  __shared__ RowTeam::Shared shared;
  RowTeam team(shared);
  const auto prefetch_tables = [&](unsigned tile) {
    const uint32_t offset = map.rows.offsets_at(tile * rounds.tile_rows)[HeadMap::kTables];
    prefetch_entries<Table>(map, offset, rounds.tile_table_bytes);
  };
  lookahead.prefetch_own(prefetch_tables);

  const unsigned first = (blockIdx.x * blockDim.y + threadIdx.y) * rounds.count;
  const int width = first < map.rows.count() ? args.width : 0;
  const auto offsets = map.rows.offsets_at(first);
  Rotator<Table, N, kPacks> rotator(map, width);
  PackPlace<N> places[kPacks];
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) places[pack] = PackPlace<N>(map, width, pack);

  Pack<In, N> x[kPacks] = {};
  const In* from = in_registers(args.tensors[NormForward::kInput].as<In>() +
                                uint64_t{offsets[HeadMap::kInput]} * N);
  const auto load_row = [&] {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (places[pack].exists) x[pack] = load_once<N>(from + places[pack].column);
    }
    from += uint64_t{rounds.steps[HeadMap::kInput]} * N;
  };
  uint32_t in_tables = offsets[HeadMap::kTables], in_moments = offsets[HeadMap::kMoments];
  pdl_wait();
  load_row();
  rotator.load(map, in_tables);
  pdl_launch_dependents();
  lookahead.prefetch_ahead(prefetch_tables);
  float weight[kRotatedColumns];
  load_affine<In, N, kPacks>(args, constants, weight, nullptr, [&](auto* data, int pack) {
    return load_cached<N>(data + (places[pack].exists ? places[pack].column : 0));
  });
  Out* to = in_registers(args.tensors[NormForward::kOutput].as<Out>() +
                         uint64_t{first} * static_cast<unsigned>(width));

#pragma unroll 1
  for (int left = rounds.count; left > 0; --left) {
    float values[kPacks][N];
    Sums<float, 1> squares{};
#pragma unroll
    for (int own = 0; own < kRotatedColumns; ++own) {
      const float element = x[own / N][own % N];
      squares[0] = fma(element, element, squares[0]);
      values[own / N][own % N] = element * weight[own];
    }
    if (left > 1) load_row();
    // The rotation is linear, so it can come before the multiplication by rstd. That frees the
    // registers of the entries for the next row's.
    rotator.template rotate<false>(map, values);
    if (left > 1 && rounds.steps[HeadMap::kTables] != 0) {
      rotator.load(map, in_tables += rounds.steps[HeadMap::kTables]);
    }

    const float variance = constants.average(team.sum(squares)[0]), rstd = constants.rstd(variance);
    if (threadIdx.x == 0 && width > 0 && args.variance) {
      static_cast<float*>(args.variance)[in_moments] = variance;
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
#pragma unroll
      for (float& value : values[pack]) value *= rstd;
      store(to + places[pack].column, Pack<Out, N>::of(values[pack]), places[pack].exists);
    }
    in_moments += rounds.steps[HeadMap::kMoments];
    to += width;
  }
}

Rounds rounds_of(const HeadMap& map, const RotatedPlan& plan) {
  const unsigned tile_rows = plan.block.teams * plan.rounds;
  return {plan.rounds, map.rows.offsets_at(1), tile_rows, map.table_bytes_for(tile_rows)};
}

}  // namespace

bool try_rotated(const NormCall<NormForward>& call) {
  const auto plan = plan_rotated_forward(call.args.width, call.layout.rows.size(0));
  if (!plan) return false;
  return dispatch_rotated(
      call, NormForward::kOutput,
      [&](auto in, auto out, auto table, auto size, const HeadMap& map) {
        const Rounds rounds = rounds_of(map, *plan);
        const auto kernel =
            norm_forward_rotated<decltype(in), decltype(out), decltype(table), size.value>;
        Launch(ceil_div(call.args.rows, rounds.tile_rows),
               dim3(plan->block.lanes, plan->block.teams), call.stream)
            .run(kernel, call.args, RowConstants<float>(call.args), rounds,
                 Lookahead(call, rounds.tile_rows, 1), map);
        return true;
      });
}

}  // namespace torch_ops::cuda
