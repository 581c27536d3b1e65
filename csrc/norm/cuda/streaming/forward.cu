// The forward pass of the streaming path, in the three steps that parts.cuh describes. If the
// caller gives the moments, only the last step runs.
#include "norm/cuda/streaming/parts.cuh"

namespace torch_ops::cuda {
namespace {

using ForwardLayout = NormLayout<NormForward>;

// The constants for a part of full width, and for the last part of a row, which may be shorter.
template <class Real>
struct PartConstants {
  RowConstants<Real> whole, last;
};

// Step 1: each team computes the moments of one part of one row. With an addend, it also writes
// `kSummed`, which step 3 then reads instead of the input.
template <class In, class Out, Access kAccess>
__global__ void __launch_bounds__(kStreamingThreads)
    norm_measure_parts(const __grid_constant__ NormForward args, Divider parts,
                       PartConstants<Compute<In>> constants, Moments<Compute<In>>* partials,
                       const __grid_constant__ ForwardLayout layout) {
  using Real = Compute<In>;
  using Columns = PartColumns<NormForward, In, Out, kAccess, kStreamingBatch>;
  __shared__ typename StreamingTeam<Real>::Shared shared;
  StreamingTeam<Real> team(shared);

  const Divider::Result place = parts.divide(blockIdx.x);
  const int64_t row = place.quotient * blockDim.y + threadIdx.y, part = place.remainder;
  const auto offsets = layout.rows.offsets_at(row);
  const Columns columns(args, layout, part, row < args.rows);
  pdl_wait();

  const auto input = columns.template load<In, NormForward::kInput>(offsets);
  Real x[Columns::kCount];
  if (const NormTensor& tensor = args.tensors[NormForward::kAddend]) {
    dispatch_addend<In>(tensor.dtype, [&](auto type) {
      const auto addend = columns.template load<decltype(type), NormForward::kAddend>(offsets);
#pragma unroll
      for (int own = 0; own < Columns::kCount; ++own)
        x[own] = widen(narrow<In>(input[own] + addend[own]));
    });
    columns.template store<In, NormForward::kSummed>(offsets, x);
  } else {
#pragma unroll
    for (int own = 0; own < Columns::kCount; ++own) x[own] = input[own];
  }

  const auto elements = [&](auto visit) {
#pragma unroll
    for (int own = 0; own < Columns::kCount; ++own) visit(x[own], columns.has(own));
  };
  const RowConstants<Real> own = part + 1 == parts.divisor() ? constants.last : constants.whole;
  const Moments<Real> moments = row_moments(team, own, own.inverse_width, elements, elements);
  if (threadIdx.x == 0 && row < args.rows) partials[row * parts.divisor() + part] = moments;
}

template <class Real>
__global__ void __launch_bounds__(kStreamingThreads)
    // Step 2: each team merges the moments of all the parts of one row.
    norm_merge_moments(RowResults<Moments<Real>> results, int64_t rows, int64_t width,
                       int64_t part_width) {
  __shared__ StreamingTeam<double>::Shared shared;
  StreamingTeam<double> team(shared);
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  pdl_wait();
  pdl_launch_dependents();
  const Moments<Real> moments = merge_moments<Real>([&](auto term) {
    const auto weighted = [&](Moments<Real> part, int64_t index) {
      return term(part) * min(part_width, width - index * part_width);
    };
    return results.sum(team, row, row < rows, weighted) / width;
  });
  if (threadIdx.x == 0 && row < rows) results.totals[row] = moments;
}

template <class In, class Out, Access kAccess>
__global__ void __launch_bounds__(kStreamingThreads)
    // Step 3: normalizes the rows and saves their moments. A thread takes the same columns in
    // kStreamingBatch rows.
    norm_apply_moments(const __grid_constant__ NormForward args, Divider parts,
                       RowConstants<Compute<In>> constants, const Moments<Compute<In>>* totals,
                       const __grid_constant__ ForwardLayout layout) {
  using Real = Compute<In>;
  using Columns = PartColumns<NormForward, In, Out, kAccess, 1>;
  constexpr int N = Columns::N;
  const Divider::Result place = parts.divide(gridDim.x - 1 - blockIdx.x);
  const Columns columns(args, layout, place.remainder);
  const auto row_of = [&](int k) {
    return (place.quotient * kStreamingBatch + k) * blockDim.y + threadIdx.y;
  };
  pdl_wait();

  typename Columns::template Elements<In> x[kStreamingBatch];
  Moments<Real> moments[kStreamingBatch];
#pragma unroll
  for (int k = 0; k < kStreamingBatch; ++k) {
    const int64_t row = min(row_of(k), args.rows - 1);
    const auto offsets = layout.rows.offsets_at(row);
    x[k] = args.tensors[NormForward::kAddend]
               ? columns.template load<In, NormForward::kSummed>(offsets)
               : columns.template load<In, NormForward::kInput>(offsets);
    moments[k] =
        args.moments_given ? saved_moments<Real>(args, offsets[layout.kMoments]) : totals[row];
  }
  Real weight[N], bias[N];
  load_affine<In, N, 1>(args, constants, weight, bias,
                        [&](auto* data, int) { return columns.load_parameter(data, 0); });

#pragma unroll
  for (int k = 0; k < kStreamingBatch; ++k) {
    if (row_of(k) >= args.rows) break;
    const auto offsets = layout.rows.offsets_at(row_of(k));
    const Normalizer<Real> normalize = constants.normalizer(moments[k]);
    Real y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = affine(normalize(x[k][i]), weight[i], bias[i]);
    columns.template store<Out, NormForward::kOutput>(offsets, y);
    if (columns.column(0) == 0 && !args.moments_given) {
      save_moments(args, offsets[layout.kMoments], moments[k]);
    }
  }
}

template <class In, class Out, Access kAccess>
int64_t run_streaming_as(const NormCall<NormForward>& call) {
  using Real = Compute<In>;
  using Results = RowResults<Moments<Real>>;
  constexpr int N = PartColumns<NormForward, In, Out, kAccess, 1>::N;
  const NormForward& args = call.args;
  const StreamingGrid measuring(args.width, N * kStreamingBatch), applying(args.width, N);
  const int64_t parts = measuring.parts.divisor();
  const Results results(call.workspace.data, args.rows, parts);

  if (!args.moments_given) {
    const int64_t needed = Results::count(args.rows, parts) * sizeof(Moments<Real>) / sizeof(Real);
    if (call.workspace.size < needed) return needed;
    const int64_t part_width = measuring.block.lanes * N * kStreamingBatch;
    const PartConstants<Real> constants{{args, part_width},
                                        {args, args.width - (parts - 1) * part_width}};
    measuring.run(ceil_div(args.rows, measuring.block.teams), call.stream,
                  norm_measure_parts<In, Out, kAccess>, args, measuring.parts, constants,
                  results.partials, call.layout);
    results.merge(args.rows, call.stream, norm_merge_moments<Real>, args.width, part_width);
  }
  applying.run(ceil_div(args.rows, applying.block.teams * kStreamingBatch), call.stream,
               norm_apply_moments<In, Out, kAccess>, args, applying.parts, RowConstants<Real>(args),
               results.totals, call.layout);
  return 0;
}

}  // namespace

int64_t run_streaming(const NormCall<NormForward>& call) {
  return dispatch_streaming(call, NormForward::kOutput, [&](auto in, auto out, auto access) {
    return run_streaming_as<decltype(in), decltype(out), access.value>(call);
  });
}

}  // namespace torch_ops::cuda
