// The backward pass of the crosswise path. squares.cuh explains the method and its terms.
#include "norm/cuda/crosswise/squares.cuh"
#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {
namespace {

constexpr int kShares = 2;  // for each row, a thread shares the two sums of `add_gradient_terms`

// A block loops over the tiles, starting from the last. A thread has the same columns in every
// tile, so its sums for the parameter gradients stay in registers.
template <class In, class Grad, int N>
__global__ void __launch_bounds__(kCrosswiseBackwardThreads, 1)
    norm_backward_crosswise(const __grid_constant__ NormBackward args,
                            RowConstants<float> constants, int64_t tiles,
                            const __grid_constant__ ParameterGrads grads,
                            const __grid_constant__ CrosswiseMap<NormBackward> map) {
  constexpr int kColumns = kCrosswiseColumns;
  const RowExchange<N, kShares> exchange;
  pdl_wait();
  AffineBackward<float, kColumns> parameters;
  load_affine<In, N, kColumns / N>(
      args, constants, parameters.weight, nullptr, [&](auto* data, int square) {
        return load_cached<N>(data + square_column<N>(square, map.sharers));
      });

  for (int64_t tile = tiles - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x) {
    const CrosswisePlace<NormBackward, N> place(args, map, tile);
    Patch<In, N> x = place.template load<In>(NormBackward::kInput);
    Patch<Grad, N> grad = place.template load<Grad>(NormBackward::kGradOutput);
    float mean[N], rstd[N];
#pragma unroll
    for (int row = 0; row < N; ++row) {
      const Moments<float> moments = place.has_rows()
                                         ? saved_moments<float>(args, place.moments_offset(row))
                                         : Moments<float>{0, 0, 1};
      mean[row] = moments.mean;
      rstd[row] = moments.variance;  // becomes rstd below, once all the loads are under way
    }
    x.orient(map.tensors[NormBackward::kInput]);
    grad.orient(map.tensors[NormBackward::kGradOutput]);
    const auto normal = [&](int row, int column) {
      return renormalize(x.at(row, column), mean[row], rstd[row]);
    };
    const auto g = [&](int row, int column) { return parameters(column, grad.at(row, column)); };

    exchange.share([&](int row, float* shares) {
      rstd[row] = constants.rstd(rstd[row]);
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        add_gradient_terms(shares, g(row, column), normal(row, column));
        parameters.accumulate(column, grad.at(row, column), normal(row, column));
      }
    });
    if (!args.tensors[NormBackward::kGradInput]) continue;
    x.forget_widened();
    grad.forget_widened();

    exchange.combine(map.sharers, map.row_lanes, [&](auto sum) {
      const RowGradient<float> means =
          constants.gradient(sum([](auto share) { return Sums<float, 2>{share(0), share(1)}; }));
      return Sums<float, 4>{means.mean_g, means.mean_g_normal};
    });
    Patch<In, N> gradient;
#pragma unroll
    for (int row = 0; row < N; ++row) {
      auto means = exchange.result(row);
      const RowGradient<float> row_gradient{means[0], means[1]};
      float values[kColumns];
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        values[column] = row_gradient(g(row, column), normal(row, column)) * rstd[row];
      }
      gradient.set_row(row, values);
    }
    place.store(NormBackward::kGradInput, gradient);
  }

  pdl_launch_dependents();
#pragma unroll
  for (int kind = 0; kind < kParameterKinds; ++kind) {
    if (!grads.total(kind)) continue;
#pragma unroll
    for (int own = 0; own < kColumns; own += 4) {
      const float* part = parameters.sums[kind] + own;
      const auto total =
          sum_lanes<kWarpSize>(Sums<float, 4>{part[0], part[1], part[2], part[3]}, blockDim.x);
      if (threadIdx.x == 0 && threadIdx.y < map.sharers) {
        grads.write(blockIdx.x, kind, square_column<N>(own / N, map.sharers) + own % N, total);
      }
    }
  }
}

template <class In, class Grad, int N>
bool try_crosswise_as(const NormCall<NormBackward>& call) {
  const auto plan = plan_crosswise(call.args.width, N, sizeof(In), kShares, true,
                                   !call.is_packed(NormBackward::kGradInput, N), call.device);
  const auto map = plan ? CrosswiseMap<NormBackward>::of(call, N, *plan) : std::nullopt;
  if (!map) return false;
  constexpr auto kKernel = norm_backward_crosswise<In, Grad, N>;
  lift_limits<kKernel>(call.device.shared_bytes, call.stream);

  const int64_t tiles = ceil_div(map->bands, plan->bands);
  const int resident =
      kCrosswiseBackwardThreads / (plan->bands * plan->sharer_threads) * call.device.sm_count;
  const int affordable = ParameterGrads::affordable_splits(call, resident);
  const ParameterGrads grads(call, plan_splits(tiles, affordable));
  Launch(grads.splits(), dim3(plan->bands, plan->sharer_threads), call.stream, plan->shared_bytes)
      .run(kKernel, call.args, RowConstants<float>(call.args), tiles, grads, *map);
  grads.add_partials(call.stream);
  return true;
}

}  // namespace

bool try_crosswise(const NormCall<NormBackward>& call) {
  const NormTensor* tensors = call.args.tensors;
  if (tensors[NormBackward::kGradSummed] || tensors[NormBackward::kGradAddend]) return false;
  return dispatch_crosswise(call, NormBackward::kGradOutput, [&](auto in, auto grad, auto size) {
    return try_crosswise_as<decltype(in), decltype(grad), size.value>(call);
  });
}

}  // namespace torch_ops::cuda
