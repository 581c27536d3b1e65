// The forward pass of the crosswise path. squares.cuh explains the method and its terms.
#include "norm/cuda/crosswise/squares.cuh"

namespace torch_ops::cuda {
namespace {

// The numbers that a thread shares for each row: its pivot, which is its own estimate of the mean,
// and the sums of its offsets from that pivot and of their squares. Since each thread has its own
// pivot, one exchange gives both the mean and the variance.
enum { kPivot, kOffsets, kSquares, kShares };
// The numbers that the exchange returns for each row.
enum { kMean, kRstd, kShift, kVariance };

template <class In, class Out, int N>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    norm_forward_crosswise(const __grid_constant__ NormForward args, RowConstants<float> constants,
                           int sm_count, const __grid_constant__ CrosswiseMap<NormForward> map) {
  constexpr int kColumns = kCrosswiseColumns;
  const RowExchange<N, kShares> exchange;
  const CrosswisePlace<NormForward, N> place(args, map, blockIdx.x);
  pdl_wait();
  Patch<In, N> x = place.template load<In>(NormForward::kInput);
  // The first block on each SM prefetches the parameters into L1, so that they arrive with the
  // input.
  if (threadIdx.x == 0 && blockIdx.x < sm_count) {
    const int first = threadIdx.y * kColumns * element_bytes(args.parameter);
    for (const void* data : {args.weight, args.bias}) {
      if (data && threadIdx.y < map.sharers) prefetch(static_cast<const char*>(data) + first);
    }
  }
  x.orient(map.tensors[NormForward::kInput]);

  exchange.share([&](int row, float* shares) {
    float pivot = x.at(row, 0);
    if constexpr (!kSamplesPivot<In, Out>) {
#pragma unroll
      for (int column = 1; column < kColumns; ++column) pivot += x.at(row, column);
      pivot /= kColumns;
    }
    if (!constants.centered) pivot = 0;
    shares[kPivot] = pivot;
    float* sums = shares + kOffsets;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) add_offset(sums, x.at(row, column) - pivot);
  });
  x.forget_widened();

  exchange.combine(map.sharers, map.row_lanes, [&](auto sum) {
    const float pivots = sum([](auto share) { return Sums<float, 1>{share(kPivot)}; })[0];
    const float pivot = rounded_product(pivots * kColumns, constants.inverse_width);
    const Moments<float> moments =
        constants.moments(pivot, sum([&](auto share) {
                            const Sums<float, 2> own{share(kOffsets), share(kSquares)};
                            return move_pivot(own, float{kColumns}, share(kPivot) - pivot);
                          }));
    const Normalizer<float> normalize = constants.normalizer(moments);
    return Sums<float, 4>{normalize.mean, normalize.rstd, normalize.shift, moments.variance};
  });

  if (place.has_rows()) {
    for (int row = threadIdx.y; row < N; row += blockDim.y) {
      auto result = exchange.result(row);
      save_moments<float>(args, place.moments_offset(row), {result[kMean], 0, result[kVariance]});
    }
  }
  float weight[kColumns], bias[kColumns];
  load_affine<In, N, kColumns / N>(args, constants, weight, bias, [&](auto* data, int square) {
    return load_cached<N>(data + square_column<N>(square, map.sharers));
  });
  Patch<Out, N> y;
#pragma unroll
  for (int row = 0; row < N; ++row) {
    auto result = exchange.result(row);
    const Normalizer<float> normalize{result[kMean], result[kRstd], result[kShift]};
    float values[kColumns];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      values[column] = affine(normalize(x.at(row, column)), weight[column], bias[column]);
    }
    y.set_row(row, values);
  }
  place.store(NormForward::kOutput, y);
}

template <class In, class Out, int N>
bool try_crosswise_as(const NormCall<NormForward>& call) {
  const auto plan = plan_crosswise(call.args.width, N, sizeof(In), kShares, false,
                                   !call.is_packed(NormForward::kOutput, N), call.device);
  const auto map = plan ? CrosswiseMap<NormForward>::of(call, N, *plan) : std::nullopt;
  if (!map) return false;
  constexpr auto kKernel = norm_forward_crosswise<In, Out, N>;
  lift_limits<kKernel>(call.device.shared_bytes, call.stream);
  Launch(ceil_div(map->bands, plan->bands), dim3(plan->bands, plan->sharer_threads), call.stream,
         plan->shared_bytes)
      .run(kKernel, call.args, RowConstants<float>(call.args), call.device.sm_count, *map);
  return true;
}

}  // namespace

bool try_crosswise(const NormCall<NormForward>& call) {
  if (call.args.tensors[NormForward::kAddend]) return false;
  return dispatch_crosswise(call, NormForward::kOutput, [&](auto in, auto out, auto size) {
    return try_crosswise_as<decltype(in), decltype(out), size.value>(call);
  });
}

}  // namespace torch_ops::cuda
