// What the backward kernels copy to shared memory ahead of their work.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "core/cuda/device.h"
#include "core/cuda/pack.cuh"
#include "norm/args.h"

namespace torch_ops::cuda {

// What does not exist reads as zero.
template <class Real>
TORCH_OPS_DEVICE void fetch_moments(const NormBackward& args, int64_t offset, bool exists,
                                    uint32_t mean, uint32_t variance) {
  const int bytes = exists ? sizeof(Real) : 0;
  copy_async<Real>(mean, static_cast<const Real*>(args.mean) + offset, args.centered ? bytes : 0);
  copy_async<Real>(variance, static_cast<const Real*>(args.variance) + offset, bytes);
}

// A share of a row for each thread of a warp. The last member takes room only where it is used.
template <class In, class Grad, int kPacks, int N = kPackSize<In, Grad>>
struct BackwardStage {
  using Real = Compute<In>;

  Pack<In, N> input[kPacks][kWarpSize];
  Pack<Grad, N> grad[kPacks][kWarpSize];
  Real mean[kWarpSize], variance[kWarpSize];
  Pack<In, N> grad_summed[kPacks][kWarpSize];

  TORCH_OPS_HOST_DEVICE static int bytes(const NormBackward& args) {
    const bool adds = bool(args.tensors[NormBackward::kGradSummed]);
    return sizeof(BackwardStage) - (adds ? 0 : sizeof(grad_summed));
  }

  TORCH_OPS_DEVICE void fetch_moments(const NormBackward& args, int64_t row, bool exists,
                                      int lane) {
    cuda::fetch_moments<Real>(args, row, exists, shared_address(&mean[lane]),
                              shared_address(&variance[lane]));
  }
};

}  // namespace torch_ops::cuda
