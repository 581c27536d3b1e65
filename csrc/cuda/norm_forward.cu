#include "cuda/norm_plan.h"
#include "cuda/norm_row.cuh"
#include "cuda/pack.cuh"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {
namespace {

template <class Real>
using ForwardTeam = Team<Real, kMaxBlockThreads>;

template <class Real>
__device__ __forceinline__ void save_moments(const NormForward& args, int64_t row,
                                             Moments<Real> moments) {
  if (!args.mean || threadIdx.x != 0 || row >= args.shape.rows) return;
  static_cast<Real*>(args.mean)[row] = moments.mean;
  static_cast<Real*>(args.variance)[row] = moments.variance;
}

// One pack each of the weight and the bias.
template <class Parameter, int N>
struct Affine {
  Pack<Parameter, N> weight, bias;

  __device__ __forceinline__ static Affine at(const NormForward& args, unsigned column) {
    Affine affine{Pack<Parameter, N>::filled(1), {}};
    if (args.weight)
      affine.weight = load_cached<N>(static_cast<const Parameter*>(args.weight) + column);
    if (args.bias) affine.bias = load_cached<N>(static_cast<const Parameter*>(args.bias) + column);
    return affine;
  }
};

// Otherwise a multiprocessor's first rows wait for the parameters after waiting for the input.
__device__ __forceinline__ void prefetch_parameters(const NormForward& args, unsigned bytes) {
  constexpr int kSectorBytes = 32;
#pragma unroll 1
  for (unsigned byte = threadIdx.x * kSectorBytes; byte < bytes;
       byte += blockDim.x * kSectorBytes) {
    if (args.weight) prefetch(static_cast<const char*>(args.weight) + byte);
    if (args.bias) prefetch(static_cast<const char*>(args.bias) + byte);
  }
}

template <class In, class Out, class Parameter, int kPacks>
constexpr bool kIsBranchFree =
    forward_is_branch_free(kPacks, sizeof(In), std::max(sizeof(Out), sizeof(Parameter)));

template <class In, int kPacks>
constexpr bool kBypassesL1 = forward_bypasses_l1(kPacks, sizeof(In));

// Reads each row once: it stays in registers from the statistics to the output.
template <class In, class Out, class Parameter, int kPacks>
__global__ void __launch_bounds__(forward_threads(kPacks),
                                  forward_blocks(kPacks, sizeof(Parameter) > sizeof(Out) ||
                                                             sizeof(In) == 8))
    norm_forward_resident(NormForward args, RowConstants<Compute<In>> constants,
                          int multiprocessors) {
  using Real = Compute<In>;
  constexpr int N = kPackSize<In, Out>;
  constexpr bool kBranchFree = kIsBranchFree<In, Out, Parameter, kPacks>;
  constexpr bool kBypassL1 = kBypassesL1<In, kPacks>;
  __shared__ typename ForwardTeam<Real>::Shared shared;
  ForwardTeam<Real> team(shared);
  await_previous_kernel();

  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  // A team past the last row owns no column, but takes part in the block's sums.
  const unsigned width = row < args.shape.rows ? args.shape.width : 0;
  const auto column_of = [](int pack) -> unsigned { return (pack * blockDim.x + threadIdx.x) * N; };

  const In* input = static_cast<const In*>(args.input) + row * width;
  Pack<In, N> x[kPacks] = {};
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    if (column_of(pack) < width) x[pack] = load_once<N, kBypassL1>(input + column_of(pack));
  }
  if (blockIdx.x < multiprocessors) prefetch_parameters(args, width * sizeof(Parameter));

  const Moments<Real> moments = row_moments(team, constants, [&](auto visit) {
  // Last first, or the compiler slips additions between the loads and they wait for each other.
#pragma unroll
    for (int pack = kPacks - 1; pack >= 0; --pack) {
      const bool present = column_of(pack) < width;
      if (kBranchFree || present) {
#pragma unroll
        for (int i = 0; i < N; ++i) visit(x[pack][i], !kBranchFree || present);
      }
      x[pack].template forget_widened<kBranchFree>();
    }
  });

  const Normalizer<Real> normalize(moments, constants.eps);
  Out* output = static_cast<Out*>(args.output) + row * width;
  const auto write = [&](int pack, const Affine<Parameter, N>& affine) {
    Real y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) y[i] = fma(normalize(x[pack][i]), affine.weight[i], affine.bias[i]);
    store<kBypassL1>(output + column_of(pack), Pack<Out, N>::of(y),
                     !kBranchFree || column_of(pack) < width);
  };
  if constexpr (kBranchFree) {
    const unsigned last = args.shape.width - N;
    auto ahead = Affine<Parameter, N>::at(args, min(column_of(0), last));
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const auto affine = ahead;
      if (pack + 1 < kPacks) ahead = Affine<Parameter, N>::at(args, min(column_of(pack + 1), last));
      write(pack, affine);
    }
    save_moments(args, row, moments);
  } else {
    save_moments(args, row, moments);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (column_of(pack) >= width) break;
      write(pack, Affine<Parameter, N>::at(args, column_of(pack)));
    }
  }
}

// Any width and alignment. Reads each row three times, the last two from a cache if it fits.
template <class In, class Out, class Parameter>
__global__ void __launch_bounds__(kMaxBlockThreads)
    norm_forward_streaming(NormForward args, RowConstants<Compute<In>> constants) {
  using Real = Compute<In>;
  __shared__ typename ForwardTeam<Real>::Shared shared;
  ForwardTeam<Real> team(shared);
  await_previous_kernel();

  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t width = row < args.shape.rows ? args.shape.width : 0;
  const In* input = static_cast<const In*>(args.input) + row * width;
  const auto load_input = [&](int64_t column) { return widen(input[column]); };

  const Moments<Real> moments = row_moments(team, constants, [&](auto visit) {
    for_each_column(team, width, load_input, [&](int64_t, Real x) { visit(x, true); });
  });
  save_moments(args, row, moments);

  const Normalizer<Real> normalize(moments, constants.eps);
  Out* output = static_cast<Out*>(args.output) + row * width;
  for_each_column(
      team, width,
      [&](int64_t column) {
        return fma(normalize(load_input(column)), parameter_at<Parameter>(args.weight, column, 1),
                   parameter_at<Parameter>(args.bias, column, 0));
      },
      [&](int64_t column, Real y) { output[column] = narrow<Out>(y); });
}

}  // namespace

void launch(const NormForward& args, Queue queue) {
  const Device& device = device_facts(queue.device);
  dispatch_norm(args.shape, [&](auto in, auto out, auto parameter) {
    using In = decltype(in);
    using Out = decltype(out);
    using Parameter = decltype(parameter);
    constexpr int N = kPackSize<In, Out>;
    const auto run = [&](auto kernel, BlockShape block, auto... rest) {
      Launch(ceil_div(args.shape.rows, block.teams), dim3(block.lanes, block.teams), queue)
          .early(device)
          .run(kernel, args, RowConstants<Compute<In>>(args.shape, args.eps), rest...);
    };
    const bool packable = args.shape.width % N == 0 && is_pack_aligned(args.input) &&
                          is_pack_aligned(args.output) && is_pack_aligned(args.weight) &&
                          is_pack_aligned(args.bias);
    const auto plan = packable ? plan_forward(args.shape.width / N) : std::nullopt;
    if (!plan)
      return run(norm_forward_streaming<In, Out, Parameter>, plan_streaming(args.shape.width));
    dispatch_constant<2, 3, 4, 5, 6, 7, 8>(plan->packs_per_thread, [&](auto packs) {
      run(norm_forward_resident<In, Out, Parameter, packs.value>, plan->block,
          device.multiprocessors);
    });
  });
}

}  // namespace torch_ops::cuda
