// Gives each norm to the fastest kernels that take it.
#include "cuda/norm_paths.h"

namespace torch_ops::cuda {
namespace {

template <class Args>
bool try_resident(const NormCall<Args>& call) {
  return try_direct(call) || try_peeled(call) || try_crosswise(call) || try_staged(call);
}

}  // namespace

int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace workspace,
               Queue queue) {
  const NormCall<NormForward> call{args, layout, workspace, queue};
  if (!args.moments_given && try_resident(call)) return 0;
  return run_streaming(call);
}

int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout,
               Workspace workspace, Queue queue) {
  const NormCall<NormBackward> call{args, layout, workspace, queue};
  return try_resident(call) ? 0 : run_streaming(call);
}

}  // namespace torch_ops::cuda
