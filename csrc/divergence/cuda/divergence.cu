// The CUDA kernel of the KL divergence. A block takes a row, and reads it three times: for the
// maxima, for the sums and for the gradient. It moves single elements, because a vocabulary can
// have any size, and so its rows need not be aligned.
#include "core/cuda/math.cuh"
#include "core/cuda/merge.cuh"
#include "core/cuda/runtime.cuh"
#include "divergence/args.h"

namespace torch_ops::cuda {

#include "divergence/terms.inl"

namespace {

constexpr int kThreads = 512;

// Calls `visit(column, input, target)` for this thread's columns. It loads several columns before
// it visits the first, so that the loads overlap even if `visit` writes to the input.
template <class T, class Visit>
TORCH_OPS_DEVICE void for_each_column(const T* input, const T* target, int64_t width, Visit visit) {
  constexpr int kAtOnce = 8;
  int64_t first = threadIdx.x;
  for (; first + (kAtOnce - 1) * kThreads < width; first += kAtOnce * kThreads) {
    Compute<T> inputs[kAtOnce], targets[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      inputs[i] = widen(input[first + i * kThreads]);
      targets[i] = widen(target[first + i * kThreads]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) visit(first + i * kThreads, inputs[i], targets[i]);
  }
#pragma unroll 1
  for (; first < width; first += kThreads) visit(first, widen(input[first]), widen(target[first]));
}

template <class Value, class Merge>
TORCH_OPS_DEVICE Value merge_in_block(Value own, Merge merge) {
  return merge_warps<kThreads / kWarpSize>(merge_in_warp(own, kWarpSize, merge), 0, 1, merge);
}

template <class T>
__global__ void __launch_bounds__(kThreads) divergence(const __grid_constant__ Divergence args) {
  using Real = Compute<T>;
  using Sums = DivergenceSums<Real>;
  const int64_t start = blockIdx.x * args.width;
  const T* const input = static_cast<const T*>(args.input) + start;
  const T* const target = static_cast<const T*>(args.target) + start;
  pdl_wait();

  const auto larger = [](Pair<Real> a, Pair<Real> b) {
    return Pair<Real>{max_nan(a.first, b.first), max_nan(a.second, b.second)};
  };
  Pair<Real> tops{-INFINITY, -INFINITY};
  for_each_column(input, target, args.width,
                  [&](int64_t, Real x, Real y) { tops = larger(tops, {x, y}); });
  tops = merge_in_block(tops, larger);

  const auto add = [](Sums a, Sums b) {
    return Sums{a.input_powers + b.input_powers, a.target_powers + b.target_powers,
                a.gaps + b.gaps};
  };
  Sums sums{};
  for_each_column(input, target, args.width, [&](int64_t, Real x, Real y) {
    const auto terms = divergence_terms(x - tops.first, y - tops.second);
    sums = add(sums, {terms.input_power, terms.target_power, terms.gap});
  });
  sums = merge_in_block(sums, add);
  if (threadIdx.x == 0) static_cast<Real*>(args.output)[blockIdx.x] = sums.divergence();
  if (!args.grad_input) return;

  T* const grad = static_cast<T*>(args.grad_input) + start;
  const Real input_share = 1 / sums.input_powers, target_share = 1 / sums.target_powers;
  for_each_column(input, target, args.width, [&](int64_t column, Real x, Real y) {
    const auto terms = divergence_terms(x - tops.first, y - tops.second);
    // A fused product would leave a rounding error as the gradient of two equal rows.
    grad[column] = narrow<T>(rounded_product(terms.input_power, input_share) -
                             rounded_product(terms.target_power, target_share));
  });
}

}  // namespace

void launch(const Divergence& args, Stream stream) {
  dispatch_floating(args.dtype, [&](auto element) {
    Launch(args.rows, kThreads, stream).run(divergence<decltype(element)>, args);
  });
}

}  // namespace torch_ops::cuda
