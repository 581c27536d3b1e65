// The forward pass of the images path. slabs.cuh explains the method and its terms.
#include "norm/cuda/images/slabs.cuh"

namespace torch_ops::cuda {
namespace {

template <class In, class Out>
__global__ void __launch_bounds__(kImageThreads, 2)
    // A block takes one image. It sweeps over it to estimate each pixel's mean (unless this is an
    // RMS norm), again to find the moments, and a last time to write the output.
    norm_forward_images(const __grid_constant__ NormForward args, RowConstants<float> constants,
                        const __grid_constant__ ImageMap map) {
  constexpr int N = kPackSize<In, Out>;
  __shared__ ImageShared<N> shared;
  // Each channel's weight and bias. There is one spare entry, because a thread always reads the
  // next channel's too. No element uses the values in that entry.
  float2* parameters = &in_shared<float2>(shared_memory());
  const SlabPlace<N> place(map);
  const NormTensor& input = args.tensors[NormForward::kInput];
  const int64_t image = blockIdx.x;
  place.template prefetch<In>(input, image);
  pdl_wait();
  pdl_launch_dependents();
  for (int channel = threadIdx.x; channel < args.width; channel += blockDim.x) {
    parameters[channel] = {
        constants.weight(args.weight ? parameter_at<float>(args.weight, args.parameter, channel)
                                     : 1),
        args.bias ? parameter_at<float>(args.bias, args.parameter, channel) : 0};
  }

  const auto for_each_pack = [&](auto use) {
    place.sweep([&](int first) {
      Pack<In, N> x[kSweepBatch];
      place.load(input, image, first, x);
#pragma unroll
      for (int step = 0; step < kSweepBatch; ++step) {
        if (place.has(first + step)) use(first + step, x[step]);
      }
    });
  };
  float pivots[N] = {};
  if (constants.centered) {
    Sums<float, 2> sums[N] = {};
    for_each_pack([&](int, const Pack<In, N>& x) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i][0] += x[i];
    });
    place.add_up(shared, sums, [&](int, Sums<float, 2> total) {
      return Sums<float, 4>{rounded_product(total[0], constants.inverse_width)};
    });
#pragma unroll
    for (int i = 0; i < N; ++i) pivots[i] = shared.results[place.pixel(i)][0];
  }

  Sums<float, 2> sums[N] = {};
  for_each_pack([&](int, const Pack<In, N>& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) add_offset(sums[i], x[i] - pivots[i]);
  });
  place.add_up(shared, sums, [&](int pixel, Sums<float, 2> total) {
    const Moments<float> moments =
        constants.moments(constants.centered ? shared.results[pixel][0] : 0, total);
    save_moments(args, image * map.pixels + pixel, moments);
    const Normalizer<float> normalize = constants.normalizer(moments);
    return Sums<float, 4>{normalize.mean, normalize.rstd, normalize.shift};
  });

  Normalizer<float> normalize[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Sums<float, 4> result = shared.results[place.pixel(i)];
    normalize[i] = {result[0], result[1], result[2]};
  }
  for_each_pack([&](int step, const Pack<In, N>& x) {
    const float2 first = parameters[place.first_channel(step)],
                 second = parameters[place.first_channel(step) + 1];
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float2 own = place.is_in_first(i) ? first : second;
      y[i] = affine(normalize[i](x[i]), own.x, own.y);
    }
    store<Caching::kPastL1>(
        place.template address<Out>(args.tensors[NormForward::kOutput], image, step),
        Pack<Out, N>::of(y));
  });
}

}  // namespace

bool try_images(const NormCall<NormForward>& call) {
  if (call.args.tensors[NormForward::kAddend]) return false;
  return dispatch_images(call, NormForward::kOutput, [&](auto in, auto out, const ImageMap& map) {
    constexpr auto kKernel = norm_forward_images<decltype(in), decltype(out)>;
    const int bytes = (call.args.width + 1) * sizeof(float2);
    const int limit =
        dynamic_shared_limit<ImageShared<kPackSize<decltype(in), decltype(out)>>>(call.device);
    if (bytes > limit) return false;
    lift_limits<kKernel>(limit, call.stream);
    Launch(map.images, map.threads(), call.stream, bytes)
        .run(kKernel, call.args, RowConstants<float>(call.args), map);
    return true;
  });
}

}  // namespace torch_ops::cuda
