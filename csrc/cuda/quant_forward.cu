// Fake quantization's forward kernels. They differ in how often a thread looks a grid up.
#include "cuda/elementwise.cuh"
#include "cuda/quant_plan.h"
#include "cuda/quantizer.cuh"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {
namespace {

template <class T, template <class> class Tensor>
struct Forward {
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>;

  int64_t count;
  uint8_t* mask;
  CodeRange<Real> range;
  Grids grids;
  Tensor<T> input, output;
  GridMap map;

  // Sets `y`, and returns the values' bits of the mask.
  template <int kCount, class Values, int kGrids>
  __device__ __forceinline__ uint32_t round(const Values& x, const Quantizer<Real> (&to)[kGrids],
                                            Real* y) const {
    const Codes<Real, kCount> codes(x, to, range);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      y[i] = (codes.clamped[i] - to[i % kGrids].zero_point) * to[i % kGrids].scale;
    }
    return codes.inside_bits();
  }

  // Whole warps must call it: neighbouring lanes pool their bits where a pack fills less than a
  // byte.
  __device__ __forceinline__ void write(int64_t index, int available, bool is_enabled,
                                        const Pack<T, N>& x, const Real* y, uint32_t bits) const {
    output.store(index, available, is_enabled ? Pack<T, N>::of(y) : x);
    if (!mask) return;
    bits = (is_enabled ? bits : ~0u) & ((1 << available) - 1);
#pragma unroll
    for (int filled = N; filled < 8; filled *= 2) {
      bits |= __shfl_down_sync(kAllLanes, bits, filled / N) << filled;
    }
    if (available > 0 && threadIdx.x % (8 / N) == 0) mask[index >> 3] = bits;
  }

  template <int kGrids>
  __device__ __forceinline__ void round_and_write(int64_t index, int available, bool is_enabled,
                                                  const Pack<T, N>& x,
                                                  const Quantizer<Real> (&to)[kGrids]) const {
    Real y[N];
    write(index, available, is_enabled, x, y, round<N>(x, to, y));
  }
};

// Out of line: a pack has room for many ends of runs, and they are rare.
__device__ __noinline__ GridMap::Run next_run(const GridMap& map, int64_t index) {
  return map.run_at(index);
}

// The quantizers of consecutive elements. Past the tensor's end, it repeats the last.
template <class Real>
class QuantizerWalk {
 public:
  __device__ __forceinline__ QuantizerWalk(const Grids& grids, const GridMap& map, int64_t index,
                                           int available)
      : grids_(grids), map_(map), index_(index), available_(available) {
    run_ = map.run_at(available > 0 ? index : 0);
    current_ = Quantizer<Real>::of(grids.at<Real>(run_.offsets));
  }

  // `i` must count up from 0.
  __device__ __forceinline__ const Quantizer<Real>& at(int i) {
    if (i > 0 && i < available_ && (--run_.length == 0 || !map_.is_constant())) {
      run_.offsets.advance(1, map_.step());
      if (run_.length == 0) run_ = next_run(map_, index_ + i);
      current_ = Quantizer<Real>::of(grids_.at<Real>(run_.offsets));
    }
    return current_;
  }

 private:
  const Grids& grids_;
  const GridMap& map_;
  const int64_t index_;
  const int available_;
  GridMap::Run run_;
  Quantizer<Real> current_;
};

// Each pack has one grid.
template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads, kQuantBlocks)
    fake_quantize_forward_packs(const __grid_constant__ Forward<T, Tensor> call) {
  using Real = Compute<T>;
  constexpr int N = kPackSize<T>;
  await_previous_kernel();
  with_own_pack<N>(call.count, [&](int64_t index, int available) {
    const Pack<T, N> x = call.input.load(index, available);
    const bool is_enabled = call.grids.enabled.is_on();
    const GridOffsets offsets = call.map.run_at(available > 0 ? index : 0).offsets;
    const Quantizer<Real> quantizer[] = {
        Quantizer<Real>::of(call.grids.template at<Real>(offsets))};
    call.round_and_write(index, available, is_enabled, x, quantizer);
  });
}

// The grids come round again, so a thread keeps those of one pack for several.
template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_forward_repeats(const __grid_constant__ Forward<T, Tensor> call,
                                  const Repeats repeats) {
  using Real = Compute<T>;
  constexpr int N = kPackSize<T>;
  // A strided tensor's loads take many instructions and registers.
  constexpr int kBatch = std::is_same_v<Tensor<T>, DenseTensor<T>> ? kRepeatBatch : 2;
  await_previous_kernel();
  const int64_t distance = repeats.distance.divisor();
  const auto [band, column] =
      repeats.distance.divide((int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N);
  int64_t index = band * repeats.count * distance + column;
  const bool is_enabled = call.grids.enabled.is_on();
  Quantizer<Real> quantizers[N];
#pragma unroll 1
  for (int done = 0; done < repeats.count; done += kBatch) {
    Pack<T, N> x[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      x[k] =
          call.input.load(index + k * distance, available_at<N>(index + k * distance, call.count));
    }
    if (done == 0) {
      QuantizerWalk<Real> walk(call.grids, call.map, index, available_at<N>(index, call.count));
#pragma unroll
      for (int i = 0; i < N; ++i) quantizers[i] = walk.at(i);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k, index += distance) {
      call.round_and_write(index, available_at<N>(index, call.count), is_enabled, x[k], quantizers);
    }
  }
}

// Anything else.
template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_forward_elements(const __grid_constant__ Forward<T, Tensor> call) {
  using Real = Compute<T>;
  constexpr int N = kPackSize<T>;
  await_previous_kernel();
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  const int available = available_at<N>(index, call.count);
  const Pack<T, N> x = call.input.load(index, available);
  const bool is_enabled = call.grids.enabled.is_on();
  QuantizerWalk<Real> walk(call.grids, call.map, index, available);
  Real y[N];
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Real value[] = {x[i]};
    const Quantizer<Real> quantizer[] = {walk.at(i)};
    bits |= call.template round<1>(value, quantizer, y + i) << i;
  }
  call.write(index, available, is_enabled, x, y, bits);
}

template <class T, template <class> class Tensor>
void launch_on(const QuantForward& args, Queue queue) {
  constexpr int N = kPackSize<T>;
  const QuantPass& pass = args.pass;
  const Forward<T, Tensor> call{pass.count,
                                args.mask,
                                CodeRange<Compute<T>>(args.grids),
                                args.grids,
                                Tensor<T>::of(pass.source, pass.source_layout),
                                Tensor<T>::of(pass.destination, pass.destination_layout),
                                args.map};
  const auto run = [&](int64_t elements, auto kernel, const auto&... more) {
    Launch(ceil_div(elements, kQuantThreads * N), kQuantThreads, queue)
        .early(device_facts(queue.device))
        .run(kernel, call, more...);
  };
  if (args.map.is_constant_over(N)) {
    run(pass.count, fake_quantize_forward_packs<T, Tensor>);
  } else if (const std::optional<Repeats> repeats = plan_repeats(args.map, pass.count)) {
    const int64_t distance = repeats->distance.divisor();
    run(ceil_div(pass.count, distance * repeats->count) * distance,
        fake_quantize_forward_repeats<T, Tensor>, *repeats);
  } else {
    run(pass.count, fake_quantize_forward_elements<T, Tensor>);
  }
}

}  // namespace

void launch(const QuantForward& args, Queue queue) {
  const QuantPass& pass = args.pass;
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    const bool is_dense = DenseTensor<T>::fits(pass.source, pass.source_layout) &&
                          DenseTensor<T>::fits(pass.destination, pass.destination_layout);
    is_dense ? launch_on<T, DenseTensor>(args, queue) : launch_on<T, StridedTensor>(args, queue);
  });
}

}  // namespace torch_ops::cuda
