// The sums over rows that give the gradients of a norm's weight and bias.
//
// Each walker (the blocks that share a blockIdx.x) sums its own rows, and a second kernel adds the
// walkers' partial sums in a fixed order. Without atomics, results repeat bit for bit.
#pragma once

#include "cuda/norm_plan.h"
#include "cuda/norm_row.cuh"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {

enum ParameterKind { kWeight, kBias, kParameterKinds };

__device__ __forceinline__ void* parameter_grad(const NormBackward& args, int kind) {
  return kind == kWeight ? args.grad_weight : args.grad_bias;
}

template <class In>
__device__ __forceinline__ void write_total(const NormBackward& args, int kind, int64_t column,
                                            Compute<In> total) {
  if (args.shape.parameter == args.shape.input) {
    static_cast<In*>(parameter_grad(args, kind))[column] = narrow<In>(total);
  } else {
    static_cast<Compute<In>*>(parameter_grad(args, kind))[column] = total;
  }
}

template <class Real>
__device__ __forceinline__ Real* partial_sum(const NormBackward& args, int64_t walker, int kind,
                                             int64_t column) {
  return static_cast<Real*>(args.partials) + (walker * kParameterKinds + kind) * args.shape.width +
         column;
}

// Hands on a walker's sums for N columns. A lone walker's are already the totals.
template <class In, int N>
__device__ __forceinline__ void write_walker_sums(const NormBackward& args, int walker, int walkers,
                                                  int kind, int64_t column,
                                                  Sums<Compute<In>, N> sums) {
  if (walkers > 1) {
    *reinterpret_cast<decltype(sums)*>(partial_sum<Compute<In>>(args, walker, kind, column)) = sums;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) write_total<In>(args, kind, column + i, sums[i]);
}

// The sum of `term(first)` to `term(first + kCount - 1)` as a tree, which loses less than a chain.
template <int kCount, class Term>
__device__ __forceinline__ auto sum_pairwise(int first, Term term) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return sum_pairwise<kCount / 2>(first, term) +
           sum_pairwise<kCount - kCount / 2>(first + kCount / 2, term);
  }
}

// Column kernels run blocks of kWarpSize columns by kColumnSlices slices of the rows.
constexpr int kColumnSlices = 8;

// Adds a value over the slices of a block, for the threads of the first slice.
template <class Real>
__device__ __forceinline__ Real sum_slices(Real value) {
  __shared__ Real slices[kColumnSlices][kWarpSize];
  slices[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.y > 0) return 0;
  return sum_pairwise<kColumnSlices>(0,
                                     [&](int slice) { return double{slices[slice][threadIdx.x]}; });
}

template <class In>
__global__ void __launch_bounds__(kWarpSize* kColumnSlices)
    norm_add_partials(NormBackward args, int walkers) {
  using Real = Compute<In>;
  // The kernel's time is load latency. One batch covers a walker on each of 136 multiprocessors.
  constexpr int kBatch = 17;
  await_previous_kernel();
  const int kind = blockIdx.y;
  if (!parameter_grad(args, kind)) return;

  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const bool in_row = column < args.shape.width;
  Real sum = 0;
  for (int first = threadIdx.y; in_row && first < walkers; first += kBatch * kColumnSlices) {
    const Real* partials = partial_sum<Real>(args, first, kind, column);
    const unsigned step = kColumnSlices * kParameterKinds * args.shape.width;
    Real batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = first + i * kColumnSlices < walkers ? __ldcg(partials + i * step) : 0;
    }
    sum += sum_pairwise<kBatch>(0, [&](int i) { return batch[i]; });
  }
  sum = sum_slices(sum);
  if (in_row && threadIdx.y == 0) write_total<In>(args, kind, column, sum);
}

// How many walkers the workspace has room for, out of `wanted`.
inline int64_t affordable_walkers(const NormBackward& args, int64_t wanted) {
  if (!args.wants_parameter_grads()) return wanted;
  return std::max<int64_t>(1, std::min(wanted, args.partial_capacity));
}

template <class In>
void add_partials(const NormBackward& args, int walkers, Queue queue) {
  if (walkers == 1 || !args.wants_parameter_grads()) return;
  Launch(dim3(ceil_div(args.shape.width, kWarpSize), kParameterKinds),
         dim3(kWarpSize, kColumnSlices), queue)
      .early(device_facts(queue.device))
      .run(norm_add_partials<In>, args, walkers);
}

}  // namespace torch_ops::cuda
