// Vectors of eight elements. The quantizers work on eight at a time whatever the dtype, because
// eight elements fill one byte of their mask.
#pragma once

#include "core/cuda/pack.cuh"

namespace torch_ops::cuda {

constexpr int kVecSize = 8;

// Eight elements that have been widened to the compute type.
template <class Real>
struct Wide8 {
  Real lanes[kVecSize];

  TORCH_OPS_DEVICE Real operator[](int i) const { return lanes[i]; }
};

// Returns the Wide8 whose element i is `lane(i)`.
template <class Lane>
TORCH_OPS_DEVICE auto from_lanes(Lane lane) {
  Wide8<decltype(lane(0))> result;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) result.lanes[i] = lane(i);
  return result;
}

// Eight elements in their stored type. They take one, two or four packs, depending on the type.
template <class T>
struct Vec8 {
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>, kPacks = kVecSize / N;
  Pack<T, N> packs[kPacks];

  TORCH_OPS_DEVICE static Vec8 of(const Wide8<Real>& values) {
    Vec8 vec;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) vec.packs[i] = Pack<T, N>::of(values.lanes + i * N);
    return vec;
  }

  TORCH_OPS_DEVICE Real operator[](int i) const { return packs[i / N][i % N]; }
  TORCH_OPS_DEVICE Wide8<Real> widened() const {
    return from_lanes([&](int i) { return (*this)[i]; });
  }

  TORCH_OPS_DEVICE void forget_widened() {
#pragma unroll
    for (Pack<T, N>& pack : packs) pack.template forget_widened<false>();
  }
};

}  // namespace torch_ops::cuda
