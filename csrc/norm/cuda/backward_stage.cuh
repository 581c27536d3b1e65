// The layout of a stage in the direct and the spread backward kernels. A stage is a buffer in
// shared memory, into which a later row is copied while the kernel works on the current one.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "core/cuda/device.h"
#include "core/cuda/pack.cuh"
#include "norm/args.h"

namespace torch_ops::cuda {

// Starts to copy a row's mean and variance to the shared addresses `mean` and `variance`. Both
// become zero if the row does not exist, and the mean also does in an RMS norm.
template <class Real>
TORCH_OPS_DEVICE void fetch_moments(const NormBackward& args, int64_t offset, bool exists,
                                    uint32_t mean, uint32_t variance) {
  const int bytes = exists ? sizeof(Real) : 0;
  copy_async<Real>(mean, static_cast<const Real*>(args.mean) + offset, args.centered ? bytes : 0);
  copy_async<Real>(variance, static_cast<const Real*>(args.variance) + offset, bytes);
}

// The part of a stage that only a fused add with a gate has. `Addend` is void for other calls.
template <class Addend, int kPacks, int N>
struct AddendStage {
  Pack<Addend, N> addend[kPacks][kWarpSize];
};
template <int kPacks, int N>
struct AddendStage<void, kPacks, N> {};

// The stage of one warp, which holds each thread's share of its row. `grad_summed` comes last, so
// that a call without that tensor can leave it out (see `bytes`).
template <class In, class Grad, int kPacks, int N = kPackSize<In, Grad>, class Addend = void>
struct BackwardStage : AddendStage<Addend, kPacks, N> {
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
