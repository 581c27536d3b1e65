// Fake quantization's arithmetic on the elements that a thread holds.
#pragma once

#include "common/grids.h"

namespace torch_ops::cuda {

// What all grids of a launch share.
template <class Real>
struct CodeRange {
  Real quant_min, quant_max;
  Rounding rounding;

  TORCH_OPS_HOST_DEVICE explicit CodeRange(const Grids& grids)
      : quant_min(grids.quant_min), quant_max(grids.quant_max), rounding(grids.rounding) {}
};

template <class Real>
struct Quantizer {
  Real scale, inverse_scale, zero_point;

  __device__ __forceinline__ static Quantizer of(Grid<Real> grid) {
    return {grid.scale, 1 / grid.scale, grid.zero_point};
  }
};

// The codes of N values, before and after clipping. They differ where a value is NaN, too.
template <class Real, int N>
struct Codes {
  Real free[N], clamped[N];

  // With one quantizer for all values, or one for each.
  template <class Values, int kGrids>
  __device__ __forceinline__ Codes(const Values& x, const Quantizer<Real> (&grids)[kGrids],
                                   const CodeRange<Real>& range) {
    const auto each = [&](auto code) {
#pragma unroll
      for (int i = 0; i < N; ++i) free[i] = code(x[i], grids[i % kGrids]);
    };
    using Grid = const Quantizer<Real>&;
    if (range.rounding == Rounding::kTorch) {
      each(
          [](Real value, Grid grid) { return rint(value * grid.inverse_scale) + grid.zero_point; });
    } else if (range.rounding == Rounding::kFractional) {
      each([](Real value, Grid grid) {
        return rint(fma(value, grid.inverse_scale, grid.zero_point));
      });
    } else {
      const bool ties_to_even = range.rounding == Rounding::kOnnx;
      each([&](Real value, Grid grid) {
        const Real steps = value / grid.scale, even = rint(steps), tie = copysign(Real{0.5}, steps);
        return (ties_to_even || steps - even != tie ? even : steps + tie) + grid.zero_point;
      });
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      clamped[i] = lower(higher(free[i], range.quant_min), range.quant_max);
    }
  }

  __device__ __forceinline__ bool is_inside(int i) const { return clamped[i] == free[i]; }

  __device__ __forceinline__ uint32_t inside_bits() const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (is_inside(i)) bits |= 1 << i;
    }
    return bits;
  }
};

}  // namespace torch_ops::cuda
