#include "norm/cuda/crosswise/squares.cuh"
#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {
namespace {

template <int N>
using Exchange = RowExchange<N, 2>;

// A block walks over the tiles, from the last. Its threads keep their columns, and so their sums.
template <class In, class Grad, int N>
__global__ void __launch_bounds__(kCrosswiseBackwardThreads, 1)
    norm_backward_crosswise(const __grid_constant__ NormBackward args,
                            RowConstants<float> constants, int64_t tiles,
                            const __grid_constant__ ParameterGrads grads,
                            const __grid_constant__ CrosswiseMap<NormBackward> map) {
  constexpr int kColumns = kCrosswiseColumns;
  const Exchange<N> exchange;
  pdl_wait();
  float weight[kColumns], sums[kParameterKinds][kColumns] = {};
  load_weight<In, N, kColumns / N>(
      args, constants.weight_offset, weight, [&](auto* data, int square) {
        return load_cached<N>(data + square_column<N>(square, map.sharers));
      });

  for (int64_t tile = tiles - 1 - blockIdx.x; tile >= 0; tile -= gridDim.x) {
    const CrosswisePlace<NormBackward, N> place(args, map, tile);
    Patch<In, N> x = place.template load<In>(NormBackward::kInput);
    Patch<Grad, N> grad = place.template load<Grad>(NormBackward::kGradOutput);
    float mean[N], scale[N];
#pragma unroll
    for (int row = 0; row < N; ++row) {
      const Moments<float> moments = place.has_rows()
                                         ? saved_moments<float>(args, place.moments_offset(row))
                                         : Moments<float>{0, 0, 1};
      mean[row] = moments.mean;
      scale[row] = moments.variance;
    }
    x.orient(map.tensors[NormBackward::kInput]);
    grad.orient(map.tensors[NormBackward::kGradOutput]);
    const auto normal = [&](int row, int column) {
      return (x.at(row, column) - mean[row]) * scale[row];
    };
    const auto scaled = [&](int row, int column) {
      return rounded_product(grad.at(row, column), weight[column]);
    };

    exchange.share([&](int row, float* shares) {
      scale[row] = inverse_sqrt(scale[row] + constants.eps);
      Sums<float, 2> row_sums{};
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        RowGradient<float>::add(row_sums, scaled(row, column), normal(row, column));
        sums[kWeight][column] =
            fma(grad.at(row, column), normal(row, column), sums[kWeight][column]);
        sums[kBias][column] += grad.at(row, column);
      }
      shares[0] = row_sums[0];
      shares[1] = row_sums[1];
    });
    if (!args.tensors[NormBackward::kGradInput]) continue;
    x.forget_widened();
    grad.forget_widened();

    exchange.combine(map.sharers, map.row_lanes, [&](auto sum) {
      auto totals = sum([](auto share) { return Sums<float, 2>{share(0), share(1)}; });
      return Sums<float, 4>{constants.centered ? constants.average(totals[0]) : 0,
                            constants.average(totals[1])};
    });
    Patch<In, N> gradient;
#pragma unroll
    for (int row = 0; row < N; ++row) {
      auto averages = exchange.result(row);
      float values[kColumns];
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        values[column] =
            fma(-normal(row, column), averages[1], scaled(row, column) - averages[0]) * scale[row];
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
      const float* part = sums[kind] + own;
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
  const auto plan = plan_crosswise(call.args.width, N, N * sizeof(In), true,
                                   !call.is_packed(NormBackward::kGradInput, N));
  const auto map = plan ? CrosswiseMap<NormBackward>::of(call, N, *plan) : std::nullopt;
  if (!map) return false;
  const Device& device = call.device;
  constexpr auto kKernel = norm_backward_crosswise<In, Grad, N>;
  lift_limits<kKernel>(device.shared_bytes, call.stream);

  const int64_t tiles = ceil_div(map->bands, plan->bands);
  const int resident =
      kCrosswiseBackwardThreads / (plan->bands * plan->sharer_threads) * device.sm_count;
  const int affordable = ParameterGrads::affordable_splits(call, resident);
  const ParameterGrads grads(call, plan_splits(tiles, affordable));
  Launch(grads.splits(), dim3(plan->bands, plan->sharer_threads), call.stream,
         Exchange<N>::bytes(*plan))
      .with_pdl(device)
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
