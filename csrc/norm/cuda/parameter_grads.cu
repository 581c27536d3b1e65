// The kernel that ends a backward pass. It adds up the partial sums that the splits wrote, to give
// the gradients of the parameters. See parameter_grads.cuh.
#include "core/cuda/runtime.cuh"
#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {
namespace {

constexpr int kThreads = 256;
// The number of loads that a thread has in flight. With 16 slices, one batch covers 144 splits,
// which is enough for one split on each SM of an H100.
constexpr int kBatch = 9;

// Returns term(first) + ... + term(first + kCount - 1). It adds in a tree, which has less rounding
// error than adding the terms one after another.
template <int kCount, class Term>
TORCH_OPS_DEVICE auto sum_pairwise(int first, Term term) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return sum_pairwise<kCount / 2>(first, term) +
           sum_pairwise<kCount - kCount / 2>(first + kCount / 2, term);
  }
}

// threadIdx.x selects a pack of columns, and threadIdx.y selects a slice, which is every kSlices-th
// split. blockIdx.y selects the kind of parameter, and blockIdx.z the set of parameters.
//
// Only the work before `pdl_wait` overlaps with the previous kernel, so all addresses are computed
// there. The empty asm statement stops the compiler from moving that work past the wait.
template <class Real, int kSlices>
__global__ void __launch_bounds__(kThreads, 4)
    norm_add_partials(const __grid_constant__ ParameterGrads grads) {
  constexpr int N = kPackSize<Real>, kLanes = kThreads / kSlices, kColumns = kLanes * N;
  using Group = Sums<Real, N>;
  __shared__ Group slices[kSlices][kLanes];
  const int kind = blockIdx.y, terms = grads.terms(kind);
  // A gradient that all sets share has only one row.
  if (!grads.total(kind) || terms == 1 || (terms > grads.splits() && blockIdx.z > 0)) return;

  const int64_t first = int64_t{blockIdx.x} * kColumns;
  const Real* partials =
      grads.partial<Real>(blockIdx.z * grads.splits() + threadIdx.y, kind, first + threadIdx.x * N);
  const DType dtype = grads.dtype(kind);
  char* totals = static_cast<char*>(grads.total(kind)) +
                 (blockIdx.z * grads.width() + first) * grads.total_bytes(kind);
  unsigned step = kSlices * grads.split_pitch();
  int columns = min(grads.width() - first, int64_t{kColumns});
  int splits_left = threadIdx.x * N < columns ? terms - threadIdx.y : 0;
  asm volatile("" : "+l"(partials), "+l"(totals), "+r"(step), "+r"(columns), "+r"(splits_left));
  __builtin_assume(__isGlobal(partials));
  __builtin_assume(__isGlobal(totals));
  pdl_wait();
  pdl_launch_dependents();

  Group sum{};
#pragma unroll 1
  for (; splits_left > 0; splits_left -= kBatch * kSlices, partials += kBatch * step) {
    Group batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i * kSlices < splits_left)
        batch[i] = *reinterpret_cast<const Group*>(partials + i * step);
    }
    sum = sum + sum_pairwise<kBatch>(0, [&](int i) { return batch[i]; });
  }
  slices[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < kColumns; turn += kThreads) {
    const int column = turn + threadIdx.y * kLanes + threadIdx.x;
    if (column >= columns) return;
    const Real total = sum_pairwise<kSlices>(
        0, [&](int slice) { return double{slices[slice][column / N][column % N]}; });
    dispatch_beside<Real>(dtype, [&](auto type) {
      reinterpret_cast<decltype(type)*>(totals)[column] = narrow<decltype(type)>(total);
    });
  }
}

}  // namespace

void ParameterGrads::add_partials(Stream stream) const {
  int most_terms = 1;
  for (int kind = 0; kind < kinds_; ++kind) {
    if (total(kind)) most_terms = std::max(most_terms, terms(kind));
  }
  if (most_terms == 1) return;
  // Wide rows come with few splits and narrow rows with many, so the block's shape follows suit.
  const int slices =
      most_terms < 4 ? 1 : std::max<int>(4, power_of_two(ceil_div(most_terms, kBatch), 32));
  const int lanes = kThreads / slices;
  const auto run = [&](auto real) {
    using Real = decltype(real);
    dispatch_constant<1, 4, 8, 16, 32>(slices, [&](auto constant) {
      Launch(dim3(ceil_div(width_, lanes * kPackSize<Real>), kinds_, sets_), dim3(lanes, slices),
             stream)
          .run(norm_add_partials<Real, constant.value>, *this);
    });
  };
  dtype(kWeight) == DType::kFloat64 ? run(double{}) : run(float{});
}

}  // namespace torch_ops::cuda
