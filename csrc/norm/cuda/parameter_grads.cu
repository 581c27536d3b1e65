#include "core/cuda/runtime.cuh"
#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {
namespace {

constexpr int kThreads = 256;
// Loads in flight for a thread. With 8 slices, one batch covers a split on each of 136 SMs.
constexpr int kBatch = 17;

// The sum of `term(first)` to `term(first + kCount - 1)` as a tree, which loses less than a chain.
template <int kCount, class Term>
TORCH_OPS_DEVICE auto sum_pairwise(int first, Term term) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return sum_pairwise<kCount / 2>(first, term) +
           sum_pairwise<kCount - kCount / 2>(first + kCount / 2, term);
  }
}

// A thread takes N columns along x, and one of kSlices slices of the splits along y.
template <class Real, int N, int kSlices>
__global__ void __launch_bounds__(kThreads) norm_add_partials(ParameterGrads grads) {
  using Group = Sums<Real, N>;
  constexpr int kLanes = kThreads / kSlices;
  __shared__ Group slices[kSlices][kLanes];
  pdl_wait();
  pdl_launch_dependents();
  const int kind = blockIdx.y, splits = grads.splits();
  if (!grads.total(kind)) return;

  const int64_t column = (int64_t{blockIdx.x} * kLanes + threadIdx.x) * N;
  const bool in_row = column < grads.width();
  Group sum{};
  for (int first = threadIdx.y; in_row && first < splits; first += kBatch * kSlices) {
    const Real* partials = grads.partial<Real>(blockIdx.z * splits + first, kind, column);
    const unsigned step = kSlices * grads.split_pitch();
    Group batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kSlices < splits)
        batch[i] = *reinterpret_cast<const Group*>(partials + i * step);
    }
    sum = sum + sum_pairwise<kBatch>(0, [&](int i) { return batch[i]; });
  }
  if constexpr (kSlices > 1) {
    slices[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0) return;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum[i] = sum_pairwise<kSlices>(
          0, [&](int slice) { return double{slices[slice][threadIdx.x][i]}; });
    }
  }
  grads.write_totals(blockIdx.z, kind, column, sum);
}

template <class Real>
void launch_add_partials(const ParameterGrads& grads, Stream stream) {
  const auto run = [&](auto kernel, int columns, int slices) {
    const int lanes = kThreads / slices;
    Launch(dim3(ceil_div(grads.width(), lanes * columns), kParameterKinds, grads.sets()),
           dim3(lanes, slices), stream)
        .run(kernel, grads);
  };
  // Wide rows have few splits, and narrow ones many.
  constexpr int kWide = kPackBytes / sizeof(Real);
  if (grads.splits() <= kBatch) return run(norm_add_partials<Real, kWide, 1>, kWide, 1);
  if (grads.splits() <= 4 * kBatch) return run(norm_add_partials<Real, 2, 4>, 2, 4);
  if (grads.splits() <= 8 * kBatch) return run(norm_add_partials<Real, 1, 8>, 1, 8);
  run(norm_add_partials<Real, 1, 32>, 1, 32);
}

}  // namespace

void ParameterGrads::add_partials(Stream stream) const {
  if (splits_ == 1 || (!weight_ && !bias_)) return;
  (dtype_ == DType::kFloat64 ? launch_add_partials<double> : launch_add_partials<float>)(*this,
                                                                                         stream);
}

}  // namespace torch_ops::cuda
