#include "cuda/elementwise.cuh"
#include "cuda/quant_plan.h"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {
namespace {

// Unlike fmin and fmax, it keeps a NaN.
template <class Real>
__device__ __forceinline__ Real clamp(Real value, Real low, Real high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Real, float>) {
    asm("max.NaN.f32 %0, %0, %1; min.NaN.f32 %0, %0, %2;" : "+f"(value) : "f"(low), "f"(high));
    return value;
  }
#endif
  return value != value ? value : fmin(fmax(value, low), high);
}

// Rounds values to one grid.
template <class Real>
struct Quantizer {
  Real quant_min, quant_max, scale, inverse_scale, zero_point;
  // The zero point is in one of these, and zero in the other: both formulas are one expression.
  Real before_rounding, after_rounding;

  TORCH_OPS_HOST_DEVICE void use(Grid<Real> grid, bool fractional_zero_point) {
    scale = grid.scale;
    inverse_scale = 1 / scale;
    zero_point = grid.zero_point;
    before_rounding = fractional_zero_point ? zero_point : 0;
    after_rounding = fractional_zero_point ? 0 : zero_point;
  }

  __device__ __forceinline__ Real operator()(Real x, bool& inside) const {
    const Real q = rint(fma(x, inverse_scale, before_rounding)) + after_rounding;
    const Real clamped = clamp(q, quant_min, quant_max);
    inside = clamped == q;
    return (clamped - zero_point) * scale;
  }
};

// Out of line, because the switch over dtypes is long and torch's usual ones skip it.
template <class Real>
__device__ __noinline__ Grid<Real> load_any_grid(const Grids& grids, int64_t channel) {
  return grids.at<Real>(channel);
}

// How often a thread has to look its grid up.
enum class Lookup {
  kNever,       // the scale and the zero point are numbers
  kPerPack,     // no pack spans two channels
  kPerElement,  // anything
};

template <class Real>
__device__ __forceinline__ Grid<Real> load_grid(const Grids& grids, int64_t channel) {
  if (grids.scale.dtype != DType::kFloat32 || grids.zero_point.dtype != DType::kInt32) {
    return load_any_grid<Real>(grids, channel);
  }
  return {grids.scale.stored<float>(channel),
          static_cast<Real>(grids.zero_point.stored<int32_t>(channel))};
}

// Neighbouring lanes pool their bits where a pack fills less than a byte.
template <int N>
__device__ __forceinline__ void store_mask(uint8_t* mask, int64_t index, int available,
                                           uint32_t bits) {
  bits &= (1 << available) - 1;
#pragma unroll
  for (int filled = N; filled < 8; filled *= 2) {
    bits |= __shfl_down_sync(0xffffffff, bits, filled / N) << filled;
  }
  if (available > 0 && threadIdx.x % (8 / N) == 0) mask[index >> 3] = bits;
}

// `quantize` comes with its range, and with its grid if that is never looked up.
template <class T, class Source, Lookup kLookup>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_forward(const __grid_constant__ Source source, T* output, int64_t count,
                          uint8_t* mask, const __grid_constant__ Grids grids,
                          Quantizer<Compute<T>> quantize) {
  using Real = Compute<T>;
  constexpr int N = kPackSize<T>;
  await_previous_kernel();
  with_own_pack<N>(count, [&](int64_t index, int available) {
    const Pack<T, N> x = source.load(index, available);
    [[maybe_unused]] Grids::Position position;
    if constexpr (kLookup != Lookup::kNever) {
      position = grids.locate(index);
      quantize.use(load_grid<Real>(grids, position.channel), grids.fractional_zero_point);
    }
    Real y[N];
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kLookup == Lookup::kPerElement) {
        if (position.left == 0) {
          position = grids.next_run(position);
          quantize.use(load_grid<Real>(grids, position.channel), grids.fractional_zero_point);
        }
        --position.left;
      }
      bool inside;
      y[i] = quantize(x[i], inside);
      if (inside) bits |= 1 << i;
    }
    store_first(output + index, Pack<T, N>::of(y), available);
    if (mask) store_mask<N>(mask, index, available, bits);
  });
}

template <class T, class Source>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_backward(const __grid_constant__ Source source, T* grad_input, int64_t count,
                           const uint8_t* mask) {
  constexpr int N = kPackSize<T>;
  await_previous_kernel();
  with_own_pack<N>(count, [&](int64_t index, int available) {
    const Pack<T, N> grad = source.load(index, available);
    const uint32_t bits = available > 0 ? mask[index >> 3] >> (index & 7) : 0;
    T selected[N];
#pragma unroll
    for (int i = 0; i < N; ++i) selected[i] = bits >> i & 1 ? grad.element(i) : T{};
    store_first(grad_input + index, Pack<T, N>::of_elements(selected), available);
  });
}

// Calls `body(T{}, source)` with the source that suits the pass.
template <class Body>
void dispatch_source(const QuantPass& pass, Body body) {
  dispatch_floating(pass.dtype, [&](auto element) {
    using T = decltype(element);
    const T* data = static_cast<const T*>(pass.source);
    if (pass.source_layout.has_step(0, 1) && is_pack_aligned(data))
      return body(element, DenseSource<T>{data});
    body(element, StridedSource<T>{data, pass.source_layout});
  });
}

template <class T, class Kernel, class Source, class... Rest>
void run_pass(const QuantPass& pass, Queue queue, Kernel kernel, const Source& source,
              const Rest&... rest) {
  Launch(ceil_div(pass.count, kQuantThreads * kPackSize<T>), kQuantThreads, queue)
      .early(device_facts(queue.device))
      .run(kernel, source, static_cast<T*>(pass.destination), pass.count, rest...);
}

}  // namespace

void launch(const QuantForward& args, Queue queue) {
  const Grids& grids = args.grids;
  dispatch_source(args.pass, [&](auto element, auto source) {
    using T = decltype(element);
    using Source = decltype(source);
    using Real = Compute<T>;
    Quantizer<Real> quantizer{static_cast<Real>(grids.quant_min),
                              static_cast<Real>(grids.quant_max)};
    const auto run = [&](auto kernel) {
      run_pass<T>(args.pass, queue, kernel, source, args.mask, grids, quantizer);
    };
    if (!grids.scale.data && !grids.zero_point.data) {
      quantizer.use(grids.at<Real>(0), grids.fractional_zero_point);
      run(fake_quantize_forward<T, Source, Lookup::kNever>);
    } else if (grids.channels.divisor() == 1 || grids.run.divisor() % kPackSize<T> == 0) {
      run(fake_quantize_forward<T, Source, Lookup::kPerPack>);
    } else {
      run(fake_quantize_forward<T, Source, Lookup::kPerElement>);
    }
  });
}

void launch(const QuantBackward& args, Queue queue) {
  dispatch_source(args.pass, [&](auto element, auto source) {
    using T = decltype(element);
    run_pass<T>(args.pass, queue, fake_quantize_backward<T, decltype(source)>, source, args.mask);
  });
}

}  // namespace torch_ops::cuda
