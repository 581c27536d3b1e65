// The backward pass of the streaming path, in the three steps that parts.cuh describes. The first
// two find each row's sums for the input's gradient. The third writes that gradient, and also sums
// the gradients of the weight and the bias.
#include "norm/cuda/parameter_grads.cuh"
#include "norm/cuda/streaming/parts.cuh"

namespace torch_ops::cuda {
namespace {

using BackwardLayout = NormLayout<NormBackward>;

template <class In, class Grad, Access kAccess>
__global__ void __launch_bounds__(kStreamingThreads)
    // Step 1: each team computes the two sums of `add_gradient_terms` over one part of one row.
    norm_sum_gradient_parts(const __grid_constant__ NormBackward args, Divider parts,
                            RowConstants<Compute<In>> constants, Sums<Compute<In>, 2>* partials,
                            const __grid_constant__ BackwardLayout layout) {
  using Real = Compute<In>;
  using Columns = PartColumns<NormBackward, In, Grad, kAccess, kStreamingBatch>;
  __shared__ typename StreamingTeam<Real>::Shared shared;
  StreamingTeam<Real> team(shared);

  const Divider::Result place = parts.divide(blockIdx.x);
  const int64_t row = place.quotient * blockDim.y + threadIdx.y, part = place.remainder;
  const auto offsets = layout.rows.offsets_at(min(row, args.rows - 1));
  const Columns columns(args, layout, part);
  pdl_wait();

  const auto x = columns.template load<In, NormBackward::kInput>(offsets);
  const auto grad = columns.template load<Grad, NormBackward::kGradOutput>(offsets);
  const Moments<Real> moments = saved_moments<Real>(args, offsets[layout.kMoments]);
  AffineBackward<Real, Columns::kCount> parameters;
  load_affine<In, Columns::N, kStreamingBatch>(
      args, constants, parameters.weight, nullptr,
      [&](auto* data, int group) { return columns.load_parameter(data, group); });
  const Normalizer<Real> normalize = constants.normalizer(moments);
  Sums<Real, 2> sums{};
#pragma unroll
  for (int own = 0; own < Columns::kCount; ++own) {
    add_gradient_terms(sums, parameters(own, grad[own]), normalize(x[own]));
  }
  sums = team.sum(sums);
  if (threadIdx.x == 0 && row < args.rows) partials[row * parts.divisor() + part] = sums;
}

template <class Real>
__global__ void __launch_bounds__(kStreamingThreads)
    // Step 2: each team adds up the sums of all the parts of one row.
    norm_merge_gradient_sums(RowResults<Sums<Real, 2>> results, int64_t rows) {
  __shared__ StreamingTeam<double>::Shared shared;
  StreamingTeam<double> team(shared);
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  pdl_wait();
  pdl_launch_dependents();
  Sums<Real, 2> totals;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    totals[i] =
        results.sum(team, row, row < rows, [&](Sums<Real, 2> part, int64_t) { return part[i]; });
  }
  if (threadIdx.x == 0 && row < rows) results.totals[row] = totals;
}

// Adds up the sums that a block's teams hold for one parameter's gradient, and writes them as the
// partial sums of the block's split.
template <class Real, class Columns, class Sum>
TORCH_OPS_DEVICE void write_block_sums(const ParameterGrads& grads, int split, int kind,
                                       const Columns& columns, const Sum (&sums)[Columns::N]) {
  __shared__ Real slots[Columns::N][kStreamingThreads];
  if (!grads.total(kind)) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < Columns::N; ++i) slots[i][threadIdx.y * blockDim.x + threadIdx.x] = sums[i];
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.y; i < Columns::N; i += blockDim.y) {
    double total = 0;
#pragma unroll 1
    for (int team = 0; team < blockDim.y; ++team)
      total += slots[i][team * blockDim.x + threadIdx.x];
    if (columns.has(i))
      grads.write<Real, 1>(split, kind, columns.column(i), {static_cast<Real>(total)});
  }
}

// Step 3: writes the input's gradient. A thread has the same columns in every row, so that it can
// sum the parameter gradients in registers. It loops over the rows from the last, a batch at a
// time.
template <class In, class Grad, Access kAccess>
__global__ void __launch_bounds__(kStreamingThreads, kStreamingBlocksPerSm)
    norm_apply_gradient(const __grid_constant__ NormBackward args, Divider parts,
                        RowConstants<Compute<In>> constants, const Sums<Compute<In>, 2>* totals,
                        const __grid_constant__ ParameterGrads grads,
                        const __grid_constant__ BackwardLayout layout) {
  using Real = Compute<In>;
  using Columns = PartColumns<NormBackward, In, Grad, kAccess, 1>;
  constexpr int N = Columns::N, kBatch = kStreamingBatch;
  const Divider::Result place = parts.divide(blockIdx.x);
  const int split = place.quotient;
  const Columns columns(args, layout, place.remainder);
  const bool adds = bool(args.tensors[NormBackward::kGradSummed]);
  pdl_wait();

  // A thread sums over many rows, which needs float64 to be accurate enough for a float32 input.
  // That costs little, because this kernel is bound by memory.
  AffineBackward<Real, N, std::conditional_t<sizeof(In) == 2, float, double>> parameters;
  load_affine<In, N, 1>(args, constants, parameters.weight, nullptr,
                        [&](auto* data, int) { return columns.load_parameter(data, 0); });
  const int step = grads.splits() * blockDim.y;
  for (int64_t first = args.rows - 1 - split * blockDim.y - threadIdx.y; first >= 0;
       first -= kBatch * step) {
    typename Columns::template Elements<In> x[kBatch], grad_summed[kBatch] = {};
    typename Columns::template Elements<Grad> grad[kBatch];
    Moments<Real> moments[kBatch];
    Sums<Real, 2> sums[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int64_t row = first - k * step;
      if (row < 0) break;
      const auto offsets = layout.rows.offsets_at(row);
      x[k] = columns.template load<In, NormBackward::kInput>(offsets);
      grad[k] = columns.template load<Grad, NormBackward::kGradOutput>(offsets);
      if (adds) grad_summed[k] = columns.template load<In, NormBackward::kGradSummed>(offsets);
      moments[k] = saved_moments<Real>(args, offsets[layout.kMoments]);
      if (args.tensors[NormBackward::kGradInput]) sums[k] = totals[row];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const int64_t row = first - k * step;
      if (row < 0) break;
      const Normalizer<Real> normalize = constants.normalizer(moments[k]);
      const RowGradient<Real> row_gradient = constants.gradient(sums[k]).times(normalize.rstd);
      Real gradient[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Real normal = normalize(x[k][i]);
        const Real g = rounded_product(parameters(i, grad[k][i]), normalize.rstd);
        gradient[i] = row_gradient(g + grad_summed[k][i], normal);
        parameters.accumulate(i, grad[k][i], normal);
      }
      const auto offsets = layout.rows.offsets_at(row);
      for_each_input_gradient<In>(args, [&](auto type, auto tensor) {
        columns.template store<decltype(type), tensor.value>(offsets, gradient);
      });
    }
  }
  write_block_sums<Real>(grads, split, kWeight, columns, parameters.sums[kWeight]);
  write_block_sums<Real>(grads, split, kBias, columns, parameters.sums[kBias]);
}

template <class In, class Grad, Access kAccess>
int64_t run_streaming_as(const NormCall<NormBackward>& call) {
  using Real = Compute<In>;
  using Results = RowResults<Sums<Real, 2>>;
  constexpr int N = PartColumns<NormBackward, In, Grad, kAccess, 1>::N;
  const NormBackward& args = call.args;
  const StreamingGrid summing(args.width, N * kStreamingBatch), applying(args.width, N);
  const int64_t parts = summing.parts.divisor();
  const int64_t splits =
      plan_streaming_splits(ceil_div(args.rows, applying.block.teams * kStreamingBatch),
                            applying.parts.divisor(), call.device);

  const int64_t split_size = ParameterGrads::workspace_size(args, splits);
  const bool sums_rows = bool(args.tensors[NormBackward::kGradInput]);
  const int64_t needed = split_size + (sums_rows ? 2 * Results::count(args.rows, parts) : 0);
  if (call.workspace.size < needed) return needed;
  const ParameterGrads grads(call, splits);
  const Results results(static_cast<Real*>(call.workspace.data) + split_size, args.rows, parts);

  const RowConstants<Real> constants(args);
  if (sums_rows) {
    summing.run(ceil_div(args.rows, summing.block.teams), call.stream,
                norm_sum_gradient_parts<In, Grad, kAccess>, args, summing.parts, constants,
                results.partials, call.layout);
    results.merge(args.rows, call.stream, norm_merge_gradient_sums<Real>);
  }
  applying.run(splits, call.stream, norm_apply_gradient<In, Grad, kAccess>, args, applying.parts,
               constants, results.totals, grads, call.layout);
  grads.add_partials(call.stream);
  return 0;
}

}  // namespace

int64_t run_streaming(const NormCall<NormBackward>& call) {
  return dispatch_streaming(call, NormBackward::kGradOutput, [&](auto in, auto grad, auto access) {
    return run_streaming_as<decltype(in), decltype(grad), access.value>(call);
  });
}

}  // namespace torch_ops::cuda
