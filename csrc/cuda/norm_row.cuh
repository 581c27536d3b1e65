// The per-row arithmetic that the resident and the streaming norm kernels share.
#pragma once

#include "common/norm.h"
#include "cuda/team.cuh"

namespace torch_ops::cuda {

// With a Newton step: rsqrtf's two ulps would be the largest error in an fp32 output.
__device__ __forceinline__ float inverse_sqrt(float value) {
  const float estimate = rsqrtf(value);
  return fmaf(fmaf(-value * estimate, estimate, 1), estimate / 2, estimate);
}
__device__ __forceinline__ double inverse_sqrt(double value) {
  return 1 / sqrt(value);
}

// A product that is never fused into a later addition.
__device__ __forceinline__ float rounded_product(float a, float b) {
  return __fmul_rn(a, b);
}
__device__ __forceinline__ double rounded_product(double a, double b) {
  return __dmul_rn(a, b);
}

// Converted on the host: a thread handles so few elements that its set-up shows in the time.
template <class Real>
struct RowConstants {
  Real width, inverse_width, eps;

  RowConstants(const NormShape& shape, double eps)
      : width(shape.width), inverse_width(1.0 / shape.width), eps(eps) {}

  // sum / width, without the branches of a division.
  __device__ __forceinline__ Real average(Real sum) const {
    const Real estimate = sum * inverse_width;
    return fma(fma(-estimate, width, sum), inverse_width, estimate);
  }
};

// Takes x to (x - mean) / sqrt(variance + eps).
template <class Real>
struct Normalizer {
  Real mean, scale, shift;

  __device__ __forceinline__ Normalizer(Moments<Real> moments, Real eps)
      : mean(moments.mean),
        scale(inverse_sqrt(moments.variance + eps)),
        shift(-moments.mean_residual * scale) {}

  __device__ __forceinline__ Real operator()(Real x) const { return fma(x - mean, scale, shift); }
};

// `for_each(visit)` calls `visit(x, present)` on this thread's elements of the row. It may add
// zeros that are not `present`.
template <class Real, class RowTeam, class ForEach>
__device__ __forceinline__ Moments<Real> row_moments(RowTeam& team, RowConstants<Real> row,
                                                     ForEach for_each) {
  Sums<Real, 1> total{};
  for_each([&](Real x, bool) { total[0] += x; });
  const Real pivot = rounded_product(team.sum(total)[0], row.inverse_width);

  Sums<Real, 2> sums{};
  for_each([&](Real x, bool present) {
    const Real offset = fma(-pivot, static_cast<Real>(present), x);
    sums[0] += offset;
    sums[1] = fma(offset, offset, sums[1]);
  });
  sums = team.sum(sums);
  return moments_about(pivot, row.average(sums[0]), row.average(sums[1]));
}

// The input's gradient in one row. `scaled` is the incoming gradient times the weight, and
// `normal` is the normalized input.
template <class Real>
class RowGradient {
 public:
  __device__ __forceinline__ void add(Real scaled, Real normal) {
    sums_[0] += scaled;
    sums_[1] = fma(scaled, normal, sums_[1]);
  }

  template <class RowTeam>
  __device__ __forceinline__ void average(RowTeam& team, RowConstants<Real> row) {
    sums_ = team.sum(sums_);
    sums_ = {row.average(sums_[0]), row.average(sums_[1])};
  }

  __device__ __forceinline__ Real at(Real scaled, Real normal, Real scale) {
    return fma(-normal, sums_[1], scaled - sums_[0]) * scale;
  }

 private:
  Sums<Real, 2> sums_{};
};

// Calls `use(column, load(column))` on this thread's share of a row, a batch of loads at a time.
template <class RowTeam, class Load, class Use>
__device__ __forceinline__ void for_each_column(RowTeam& team, int64_t width, Load load, Use use) {
  constexpr int kBatch = 4;
  const int step = team.size();
  int64_t column = team.rank();
#pragma unroll 1
  for (; column + (kBatch - 1) * step < width; column += kBatch * step) {
    decltype(load(column)) loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) loaded[i] = load(column + i * step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) use(column + i * step, loaded[i]);
  }
#pragma unroll 1
  for (; column < width; column += step) use(column, load(column));
}

// One element of a weight or a bias.
template <class Parameter>
__device__ __forceinline__ Compute<Parameter> parameter_at(const void* parameter, int64_t column,
                                                           Compute<Parameter> absent) {
  return parameter ? widen(static_cast<const Parameter*>(parameter)[column]) : absent;
}

}  // namespace torch_ops::cuda
