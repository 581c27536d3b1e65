// The backward pass of the images path. slabs.cuh explains the method and its terms.
#include "norm/cuda/images/slabs.cuh"
#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {
namespace {

// What a block holds for each channel, in shared memory.
struct Channel {
  float weight, sums[kParameterKinds];
};

// Adds the parameter-gradient sums of one batch of packs to the sums of their channels. A pack can
// span two channels, so `shared.of_packs` has four numbers for it: the sums for the weight and the
// bias of its first channel, and then those of its second.
template <int N>
TORCH_OPS_DEVICE void add_to_channels(ImageShared<N>& shared, int pixels, Channel* channels,
                                      int count) {
  __syncthreads();
  for (int channel = threadIdx.x; channel < count; channel += blockDim.x) {
    const unsigned begin = channel * pixels, end = begin + pixels;
    Sums<float, 2> total{};
    if (begin % N != 0) total = {shared.of_packs[begin / N][2], shared.of_packs[begin / N][3]};
#pragma unroll 4
    for (unsigned pack = (begin + N - 1) / N; pack * N < end; ++pack) {
      total = total + Sums<float, 2>{shared.of_packs[pack][0], shared.of_packs[pack][1]};
    }
    for (int kind : {kWeight, kBias}) channels[channel].sums[kind] += total[kind];
  }
  __syncthreads();
}

// A block loops over the images, starting from the last, and sweeps over each twice. The first
// sweep finds the sums of each pixel and of each channel. The second writes the input's gradient.
template <class In, class Grad>
__global__ void __launch_bounds__(kImageThreads, 1)
    norm_backward_images(const __grid_constant__ NormBackward args, RowConstants<float> constants,
                         const __grid_constant__ ParameterGrads grads,
                         const __grid_constant__ ImageMap map) {
  constexpr int N = kPackSize<In, Grad>;
  __shared__ ImageShared<N> shared;
  // There is one spare entry, because a thread always reads the next channel's weight too.
  Channel* channels = &in_shared<Channel>(shared_memory());
  const SlabPlace<N> place(map);
  const NormTensor &input = args.tensors[NormBackward::kInput],
                   &grad = args.tensors[NormBackward::kGradOutput],
                   &grad_input = args.tensors[NormBackward::kGradInput];
  const auto prefetch = [&](int64_t image) {
    if (image < 0) return;
    place.template prefetch<In>(input, image);
    place.template prefetch<Grad>(grad, image);
  };
  prefetch(map.images - 1 - blockIdx.x);
  pdl_wait();
  for (int channel = threadIdx.x; channel < args.width; channel += blockDim.x) {
    channels[channel] = {constants.weight(
        args.weight ? parameter_at<float>(args.weight, args.parameter, channel) : 1)};
  }

  for (int64_t image = map.images - 1 - blockIdx.x; image >= 0; image -= gridDim.x) {
    float mean[N], rstd[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Moments<float> moments =
          saved_moments<float>(args, image * map.pixels + place.pixel(i));
      mean[i] = moments.mean;
      rstd[i] = constants.rstd(moments.variance);
    }
    __syncthreads();
    // Calls `use(step, grad, g, normal)` for each pack of a batch.
    const auto for_each_pack = [&](int first, auto use) {
      Pack<In, N> x[kSweepBatch];
      Pack<Grad, N> incoming[kSweepBatch];
      place.load(input, image, first, x);
      place.load(grad, image, first, incoming);
#pragma unroll
      for (int step = 0; step < kSweepBatch; ++step) {
        if (!place.has(first + step)) break;
        const Channel* own = channels + place.first_channel(first + step);
        const float weights[] = {own[0].weight, own[1].weight};
        float g[N], normal[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          g[i] = rounded_product(incoming[step][i], place.is_in_first(i) ? weights[0] : weights[1]);
          normal[i] = renormalize(x[step][i], mean[i], rstd[i]);
        }
        use(step, incoming[step], g, normal);
      }
    };

    Sums<float, 2> sums[N] = {};
    place.sweep([&](int first) {
      for_each_pack(
          first, [&](int step, const Pack<Grad, N>& incoming, const float* g, const float* normal) {
            Sums<float, 4> own{};
#pragma unroll
            for (int i = 0; i < N; ++i) {
              add_gradient_terms(sums[i], g[i], normal[i]);
              if (place.is_in_first(i)) {
                own[kWeight] = fma(incoming[i], normal[i], own[kWeight]);
                own[kBias] += incoming[i];
              } else {
                own[2 + kWeight] = fma(incoming[i], normal[i], own[2 + kWeight]);
                own[2 + kBias] += incoming[i];
              }
            }
            shared.of_packs[place.pack(step)] = own;
          });
      const int begin = first * map.slabs_at_once * N;
      add_to_channels(shared, map.pixels, channels + begin,
                      min(kSweepBatch * map.slabs_at_once * N, int(args.width) - begin));
    });
    prefetch(image - gridDim.x);
    if (!grad_input) continue;

    place.add_up(shared, sums, [&](int, Sums<float, 2> total) {
      const RowGradient<float> means = constants.gradient(total);
      return Sums<float, 4>{means.mean_g, means.mean_g_normal};
    });
    RowGradient<float> row_gradient[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      row_gradient[i] = {shared.results[place.pixel(i)][0], shared.results[place.pixel(i)][1]};
    }
    place.sweep([&](int first) {
      for_each_pack(first, [&](int step, const auto&, float* g, const float* normal) {
#pragma unroll
        for (int i = 0; i < N; ++i) g[i] = row_gradient[i](g[i], normal[i]) * rstd[i];
        store<Caching::kPastL1>(place.template address<In>(grad_input, image, first + step),
                                Pack<In, N>::of(g));
      });
    });
  }

  pdl_launch_dependents();
  for (int channel = threadIdx.x; channel < args.width; channel += blockDim.x) {
    for (int kind : {kWeight, kBias}) {
      if (grads.total(kind))
        grads.write<float, 1>(blockIdx.x, kind, channel, {channels[channel].sums[kind]});
    }
  }
}

}  // namespace

bool try_images(const NormCall<NormBackward>& call) {
  const NormTensor* tensors = call.args.tensors;
  if (tensors[NormBackward::kGradSummed] || tensors[NormBackward::kGradAddend]) return false;
  return dispatch_images(
      call, NormBackward::kGradOutput, [&](auto in, auto grad, const ImageMap& map) {
        constexpr auto kKernel = norm_backward_images<decltype(in), decltype(grad)>;
        const int bytes = (call.args.width + 1) * sizeof(Channel);
        const int limit =
            dynamic_shared_limit<ImageShared<kPackSize<decltype(in), decltype(grad)>>>(call.device);
        if (bytes > limit) return false;
        lift_limits<kKernel>(limit, call.stream);
        const int affordable = ParameterGrads::affordable_splits(call, call.device.sm_count);
        const ParameterGrads grads(call, plan_splits(map.images, affordable));
        Launch(grads.splits(), map.threads(), call.stream, bytes)
            .run(kKernel, call.args, RowConstants<float>(call.args), grads, map);
        grads.add_partials(call.stream);
        return true;
      });
}

}  // namespace torch_ops::cuda
