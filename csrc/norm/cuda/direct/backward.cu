// Instantiates the direct and the peeled backward kernels for the plain norms, with or without a
// fused add. pipeline.cuh has their code.
#include "norm/cuda/direct/pipeline.cuh"

namespace torch_ops::cuda {
namespace {

template <bool kPeeled, class In, class Grad>
bool try_direct_as(const NormCall<NormBackward>& call, In, Grad) {
  return try_direct_backward<In, Grad, In, kPeeled, FromInput, AddResidualBackward>(call);
}

}  // namespace

bool try_direct(const NormCall<NormBackward>& call) {
  return dispatch_norm(call.args, NormBackward::kGradOutput,
                       [&](auto... types) { return try_direct_as<false>(call, types...); });
}

bool try_peeled(const NormCall<NormBackward>& call) {
  return dispatch_norm(call.args, NormBackward::kGradOutput,
                       [&](auto... types) { return try_direct_as<true>(call, types...); });
}

}  // namespace torch_ops::cuda
