// The CUDA kernels of static fake quantization's forward pass. There are three, which differ in how
// often a thread looks up qparams, and `launch_on` chooses among them.
#include "core/cuda/runtime.cuh"
#include "quant/static/cuda/elementwise.cuh"
#include "quant/static/cuda/plan.h"
#include "quant/static/cuda/qparam_lookup.cuh"

namespace torch_ops::cuda {
namespace {

// The arguments and the steps that the three kernels share. `Tensor` is one of the tensor types of
// elementwise.cuh.
template <class T, template <class> class Tensor>
struct Forward {
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>;
  static constexpr bool kIsDense = std::is_same_v<Tensor<T>, DenseTensor<T>>;
  static constexpr bool kIsStrided = std::is_same_v<Tensor<T>, StridedTensor<T>>;
  using Output = std::conditional_t<kIsStrided, StridedTensor<T>, DenseTensor<T>>;

  int64_t count;
  uint8_t* mask;
  CodeRange<Real> range;
  QParamTable qparams;
  Tensor<T> input;
  Output output;
  QParamMap map;

  struct Rounded {
    Pack<T, N> values;
    uint32_t inside;  // the pack's bits of the mask
  };

  template <int kQuantizers>
  TORCH_OPS_DEVICE Rounded round(const Pack<T, N>& x,
                                 const Quantizer<Real> (&to)[kQuantizers]) const {
    const Codes<Real, N> codes(x, to, range);
    Real y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      y[i] = (codes.clamped[i] - to[i % kQuantizers].zero_point) * to[i % kQuantizers].scale;
    }
    return {Pack<T, N>::of(y), codes.inside_bits()};
  }

  // Rounds the whole pack with the qparams of the element at `index`. Sets `sharing` to the number
  // of elements from `index` on, up to N, for which those are the right qparams.
  TORCH_OPS_DEVICE Rounded round_as(int64_t index, Pack<T, N> x, int& sharing) const {
    const QParamMap::Run run = map.run_at(index);
    sharing = map.is_constant() ? smaller(run.length, N) : 1;
    Quantizer<Real> quantizer[1];
    look_up(qparams, run.offsets, {}, 1, quantizer);
    // This keeps the compiler from widening the pack before the lookup, which would then have to
    // wait for the pack's load.
    x.template forget_widened<false>();
    return round(x, quantizer);
  }

  // Stores the pack and its bits of the mask. Whole warps must call it, because neighbouring lanes
  // combine their bits with shuffles if a pack has fewer than eight elements.
  TORCH_OPS_DEVICE void write(int64_t index, int available, const Rounded& y) const {
    output.store(index, available, y.values);
    if (!mask) return;
    uint32_t bits = y.inside & ((1 << available) - 1);
#pragma unroll
    for (int filled = N; filled < 8; filled *= 2) {
      bits |= __shfl_down_sync(kAllLanes, bits, filled / N) << filled;
    }
    if (available > 0 && threadIdx.x % (8 / N) == 0) mask[index >> 3] = bits;
  }
};

// Prefetches into the L2 cache the part of a dense input that a later block will read.
template <class T>
TORCH_OPS_DEVICE void look_ahead(const T* input, BlocksAhead lookahead) {
  if (threadIdx.x < kWarpSize && blockIdx.x < lookahead.last_block) {
    __syncwarp();  // forces a real branch, so that the other warps skip this code
    const int64_t block = int64_t{blockIdx.x} + lookahead.blocks;
    if (threadIdx.x == 0) {
      prefetch_to_l2(input + block * kQuantThreads * kPackSize<T>, kQuantThreads * kPackBytes);
    }
  }
}

// This kernel serves layouts in which all the elements of a pack have the same qparams.
template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads, kQuantBlocks)
    fake_quantize_forward_packs(const __grid_constant__ Forward<T, Tensor> call,
                                const BlocksAhead lookahead) {
  pdl_wait();
  with_own_pack<kPackSize<T>>(call.count, [&](int64_t index, int available) {
    const auto x = call.input.load(index, available);
    const LateSwitch enabled(call.qparams.enabled);
    if (Forward<T, Tensor>::kIsDense) look_ahead(call.input.data, lookahead);
    int sharing;
    auto y = call.round_as(available > 0 ? index : 0, x, sharing);
    if (!enabled.is_on()) y = {x, ~0u};
    call.write(index, available, y);
  });
}

// This kernel serves any layout. A thread rounds its pack once for each segment that the pack
// touches, and keeps each result only for that segment's elements.
template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads, kQuantBlocks * 5 / 8)
    fake_quantize_forward_runs(const __grid_constant__ Forward<T, Tensor> call) {
  constexpr int N = kPackSize<T>;
  pdl_wait();
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  const int available = available_at<N>(index, call.count);
  const Pack<T, N> x = call.input.load(index, available);
  const LateSwitch enabled(call.qparams.enabled);
  int done;
  auto y = call.round_as(available > 0 ? index : 0, x, done);
#pragma unroll 1
  for (int sharing; done < available; done += sharing) {
    const auto next = call.round_as(index + done, x, sharing);
    const uint32_t kept = (1 << done) - 1;
    y = {y.values.within(0, done) | next.values.within(done, N),
         (y.inside & kept) | (next.inside & ~kept)};
  }
  if (!enabled.is_on()) y = {x, ~0u};
  call.write(index, available, y);
}

// Returns the quantizer of a single element. It is not inlined, because a thread calls it for each
// element of a pack.
template <class Real>
__device__ __noinline__ Quantizer<Real> look_up_one(const QParamTable& qparams,
                                                    const QParamMap& map, int64_t index) {
  Quantizer<Real> quantizer[1];
  look_up(qparams, map.run_at(index).offsets, {}, 1, quantizer);
  return quantizer[0];
}

// This kernel serves qparams that change within a pack but repeat at a fixed distance. A thread
// looks up a quantizer for each element of a pack, and uses those for several packs.
template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads, kRepeatBlocks)
    fake_quantize_forward_repeats(const __grid_constant__ Forward<T, Tensor> call,
                                  const Repeats repeats) {
  using Real = Compute<T>;
  using Rounded = typename Forward<T, Tensor>::Rounded;
  constexpr int N = kPackSize<T>;
  // A strided tensor's loads take many instructions and registers, so fewer of them are in flight.
  constexpr int kBatch = Forward<T, Tensor>::kIsStrided ? 2 : kRepeatBatch;
  pdl_wait();
  const int64_t distance = repeats.distance.divisor();
  const auto [band, column] =
      repeats.distance.divide((int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N);
  int64_t index = band * repeats.count * distance + column;

  const LateSwitch enabled(call.qparams.enabled);
  Quantizer<Real> quantizers[N];
  const QParamMap::Run run = call.map.run_at(smaller(index, call.count - 1));
  if (run.length >= N) {
    look_up(call.qparams, run.offsets, call.map.step(), N, quantizers);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      quantizers[i] = look_up_one<Real>(call.qparams, call.map, smaller(index + i, call.count - 1));
    }
  }
  const bool is_enabled = enabled.is_on();
  const auto finish = [&](const Pack<T, N>& x, int available) {
    call.write(index, available, is_enabled ? call.round(x, quantizers) : Rounded{x, ~0u});
    index += distance;
  };

  const bool is_whole =
      __all_sync(kAllLanes, index + (repeats.count - 1) * distance + N <= call.count);
#pragma unroll 1
  for (int done = 0; is_whole && done < repeats.count; done += kBatch) {
    Pack<T, N> x[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) x[k] = call.input.load(index + k * distance, N);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) finish(x[k], N);
  }
#pragma unroll 1
  for (int done = 0; !is_whole && done < repeats.count; ++done) {
    const int available = available_at<N>(index, call.count);
    finish(call.input.load(index, available), available);
  }
}

template <class T, template <class> class Tensor>
void launch_on(const QuantForward& args, Stream stream) {
  constexpr int N = kPackSize<T>;
  const QuantPass& pass = args.pass;
  const Forward<T, Tensor> call{
      pass.count,
      args.mask,
      CodeRange<Compute<T>>(args.qparams),
      args.qparams,
      Tensor<T>::of(pass.source, pass.source_layout),
      Forward<T, Tensor>::Output::of(pass.destination, pass.destination_layout),
      args.map};
  const Device& device = device_facts(stream.device);
  const auto run = [&](int64_t elements, auto kernel, const auto&... more) {
    Launch(ceil_div(elements, kQuantThreads * N), kQuantThreads, stream).run(kernel, call, more...);
  };
  if (args.map.is_constant_over(N)) {
    run(pass.count, fake_quantize_forward_packs<T, Tensor>, plan_lookahead(pass.count / N, device));
  } else if (const std::optional<Repeats> repeats = plan_repeats(args.map, pass.count, N, device)) {
    const int64_t distance = repeats->distance.divisor();
    run(ceil_div(pass.count, distance * repeats->count) * distance,
        fake_quantize_forward_repeats<T, Tensor>, *repeats);
  } else {
    run(pass.count, fake_quantize_forward_runs<T, Tensor>);
  }
}

}  // namespace

void launch(const QuantForward& args, Stream stream) {
  const QuantPass& pass = args.pass;
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    const bool writes_densely = DenseTensor<T>::fits(pass.destination, pass.destination_layout);
    if (writes_densely && DenseTensor<T>::fits(pass.source, pass.source_layout)) {
      launch_on<T, DenseTensor>(args, stream);
    } else if (writes_densely && SlicedTensor<T>::fits(pass.source, pass.source_layout)) {
      launch_on<T, SlicedTensor>(args, stream);
    } else {
      launch_on<T, StridedTensor>(args, stream);
    }
  });
}

}  // namespace torch_ops::cuda
