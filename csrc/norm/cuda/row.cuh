// What every CUDA path needs beside the shared arithmetic: a row's constants, its statistics, and
// the loading of its parameters.
#pragma once

#include "core/cuda/pack.cuh"
#include "core/cuda/team.cuh"
#include "norm/args.h"

namespace torch_ops::cuda {

template <class Real>
TORCH_OPS_DEVICE Real multiply_add(Real a, Real b, Real c) {
  return fma(a, b, c);
}
template <class Real>
TORCH_OPS_DEVICE Real broadcast(Real value) {
  return value;
}

TORCH_OPS_DEVICE float sigmoid(float x) {
  float power, result;  // flushing what is subnormal spares the instructions that would scale it
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}
TORCH_OPS_DEVICE double sigmoid(double x) {
  return 1 / (1 + exp(-x));
}

#include "norm/activation.inl"
#include "norm/arithmetic.inl"

// rsqrtf and a Newton step. Without it, rsqrtf's two ulps would dominate an fp32 output's error.
TORCH_OPS_DEVICE float inverse_sqrt(float value) {
  const float estimate = rsqrtf(value);
  return fmaf(fmaf(-value * estimate, estimate, 1), estimate / 2, estimate);
}
TORCH_OPS_DEVICE double inverse_sqrt(double value) {
  return isinf(value) ? NAN : 1 / sqrt(value);  // an overflow gives NaN, as in fp32
}

// Converted on the host, because a thread has too few elements to hide the conversions.
template <class Real>
struct RowConstants {
  Real width, inverse_width, eps, weight_offset;
  bool centered;

  RowConstants(const NormProblem& problem, int64_t width)
      : width(width),
        inverse_width(1.0 / width),
        eps(problem.eps),
        weight_offset(problem.weight_offset),
        centered(problem.centered) {}
  explicit RowConstants(const NormProblem& problem) : RowConstants(problem, problem.width) {}

  // sum / width, without the branches of a division.
  TORCH_OPS_DEVICE Real average(Real sum) const {
    const Real estimate = sum * inverse_width;
    return fma(fma(-estimate, width, sum), inverse_width, estimate);
  }

  // From the sums of the offsets from `pivot`, and of their squares.
  TORCH_OPS_DEVICE Moments<Real> moments(Real pivot, Sums<Real, 2> sums) const {
    return moments_about(pivot, centered ? average(sums[0]) : 0, average(sums[1]));
  }

  TORCH_OPS_DEVICE Real rstd(Real variance) const { return inverse_sqrt(variance + eps); }
  TORCH_OPS_DEVICE Normalizer<Real> normalizer(Moments<Real> moments) const {
    return Normalizer<Real>::of(moments, rstd(moments.variance));
  }

  // From the sums of `add_gradient_terms` over the whole row.
  TORCH_OPS_DEVICE RowGradient<Real> gradient(Sums<Real, 2> sums) const {
    return {centered ? average(sums[0]) : 0, average(sums[1])};
  }

  TORCH_OPS_DEVICE Real weight(Real stored) const { return stored + weight_offset; }
};

// Whether the pivot is the mean of one element from each pack. That lies within sqrt(7) deviations
// of the mean, and so costs three bits of the variance at most, which a 16-bit output cannot show.
template <class In, class Out>
constexpr bool kSamplesPivot = sizeof(In) == 2 && sizeof(Out) == 2;

// `for_each(visit)` calls `visit(x, present)` on this thread's elements of the row, and may add
// zeros that are not `present`. `estimate(visit)` does so for those whose mean is the pivot.
template <class Real, class RowTeam, class Estimate, class ForEach>
TORCH_OPS_DEVICE Moments<Real> row_moments(RowTeam& team, RowConstants<Real> row,
                                           Real inverse_count, Estimate estimate,
                                           ForEach for_each) {
  Real pivot = 0;
  if (row.centered) {
    Sums<Real, 1> total{};
    estimate([&](Real x, bool) { total[0] += x; });
    pivot = rounded_product(team.sum(total)[0], inverse_count);
  }

  Sums<Real, 2> sums{};
  for_each([&](Real x, bool present) { add_offset(sums, fma(-pivot, Real(present), x)); });
  return row.moments(pivot, team.sum(sums));
}

// Widens kPacks packs of the weight, and of the bias unless that is nullptr, with all the loads in
// flight together. `load(data, pack)` reads one pack from a pointer of its type.
template <class In, int N, int kPacks, class Bias, class Load>
TORCH_OPS_DEVICE void load_affine(const NormProblem& args, const RowConstants<Compute<In>>& row,
                                  Compute<In>* weight, Bias bias, Load load) {
  constexpr bool kHasBias = std::is_pointer_v<Bias>;
  dispatch_beside<In>(args.parameter, [&](auto type) {
    using T = decltype(type);
    Pack<T, N> weights[kPacks], biases[kPacks] = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      weights[pack] = Pack<T, N>::filled(1);
      if (args.weight) weights[pack] = load(static_cast<const T*>(args.weight), pack);
      if constexpr (kHasBias) {
        if (args.bias) biases[pack] = load(static_cast<const T*>(args.bias), pack);
      }
    }
#pragma unroll
    for (int own = 0; own < kPacks * N; ++own) {
      weight[own] = row.weight(weights[own / N][own % N]);
      if constexpr (kHasBias) bias[own] = biases[own / N][own % N];
    }
  });
}

// A block's columns, where the blocks of a cluster take `block_width` each and the last the rest.
struct BlockColumns {
  int first, count;

  template <bool kClustered>
  TORCH_OPS_DEVICE static BlockColumns of(int width, int block_width) {
    if constexpr (!kClustered) return {0, width};
    const int first = blockIdx.y * block_width;
    return {first, blockIdx.y + 1 == gridDim.y ? width - first : block_width};
  }
};

}  // namespace torch_ops::cuda
