// Device code that all the norm's paths share: the constants of a row, the computation of its
// moments, and the loading of the weight and the bias.
//
// In all paths, an index called `own` counts the columns that one thread holds, starting from 0.
#pragma once

#include "core/cuda/math.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/team.cuh"
#include "norm/args.h"

namespace torch_ops::cuda {

#include "norm/activation.inl"
#include "norm/arithmetic.inl"

// Refines rsqrtf with one Newton step. Without that step, the two ulps by which rsqrtf can be off
// would be the largest error in a float32 output.
TORCH_OPS_DEVICE float inverse_sqrt(float value) {
  const float estimate = rsqrtf(value);
  return fmaf(fmaf(-value * estimate, estimate, 1), estimate / 2, estimate);
}
TORCH_OPS_DEVICE double inverse_sqrt(double value) {
  return isinf(value) ? NAN : 1 / sqrt(value);  // an infinite variance gives NaN, as in float32
}

// The scalars of a call, converted to the compute type. The host converts them, because a thread
// has too few elements to hide the cost of the conversions.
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

  // Returns sum / width. It multiplies by the reciprocal and corrects the result once, which avoids
  // the branches of a real division.
  TORCH_OPS_DEVICE Real average(Real sum) const {
    const Real estimate = sum * inverse_width;
    return fma(fma(-estimate, width, sum), inverse_width, estimate);
  }

  // Returns the moments, given the row's sums of (x - pivot) and of (x - pivot)^2.
  TORCH_OPS_DEVICE Moments<Real> moments(Real pivot, Sums<Real, 2> sums) const {
    return moments_about(pivot, centered ? average(sums[0]) : 0, average(sums[1]));
  }

  TORCH_OPS_DEVICE Real rstd(Real variance) const { return inverse_sqrt(variance + eps); }
  TORCH_OPS_DEVICE Normalizer<Real> normalizer(Moments<Real> moments) const {
    return Normalizer<Real>::of(moments, rstd(moments.variance));
  }

  // Returns the two means of the backward pass, given the row's sums from `add_gradient_terms`.
  TORCH_OPS_DEVICE RowGradient<Real> gradient(Sums<Real, 2> sums) const {
    return {centered ? average(sums[0]) : 0, average(sums[1])};
  }

  TORCH_OPS_DEVICE Real weight(Real stored) const { return stored + weight_offset; }
};

// Whether the pivot, the first estimate of a row's mean, is the mean of only one element from each
// pack of eight. Such an estimate lies within sqrt(7) standard deviations of the true mean. The
// variance then loses at most three bits, which is too little to show in a 16-bit output.
template <class In, class Out>
constexpr bool kSamplesPivot = sizeof(In) == 2 && sizeof(Out) == 2;

// Computes a row's moments in two sums over its team: first the pivot, and then the offsets from
// it.
//
// `for_each(visit)` must call `visit(x, present)` for each of this thread's elements. It may also
// pass zeros for padding, with `present` false. `estimate(visit)` does the same for the elements
// whose mean is the pivot, and `inverse_count` is 1 over their number in the whole row.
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

// Loads kPacks packs of the weight into `weight`, in the compute type and with the weight offset
// added. It does the same for the bias, unless `bias` is nullptr. An absent weight reads as 1, and
// an absent bias as 0. `load(data, pack)` must read one pack from a typed pointer. All loads are
// issued before any conversion, so that they are in flight together.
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

// The columns of a row that this block handles. In a cluster, each block takes `block_width`
// columns, and the last block takes all that remain.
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
