// The CUDA entry points of the group norm. They use the resident kernels where those take the call,
// and otherwise the streaming ones.
#include "group_norm/cuda/walk.cuh"

namespace torch_ops::cuda {
namespace {

template <class Args>
int64_t run(const Args& args, Workspace workspace, Stream stream) {
  const bool may_reside = !args.channels_last && args.input.dtype != DType::kFloat64;
  const auto needed = may_reside ? try_resident(args, workspace, stream) : std::nullopt;
  return needed ? *needed : run_streaming(args, workspace, stream);
}

}  // namespace

int64_t launch(const GroupNormForward& args, Workspace workspace, Stream stream) {
  return run(args, workspace, stream);
}

int64_t launch(const GroupNormBackward& args, Workspace workspace, Stream stream) {
  return run(args, workspace, stream);
}

}  // namespace torch_ops::cuda
