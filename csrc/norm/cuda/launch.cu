// Gives each norm to the fastest kernels that take it.
#include "norm/cuda/paths.h"
#include "norm/cuda/spread/plan.h"

namespace torch_ops::cuda {
namespace {

template <class Args>
bool try_resident(const NormCall<Args>& call) {
  if constexpr (std::is_same_v<Args, NormForward>) {
    if (call.args.moments_given) return false;
  }
  return try_direct(call) || try_peeled(call) || try_crosswise(call) || try_staged(call);
}

template <class Args>
int64_t run(NormCall<Args> call) {
  int64_t reserved = 0;
  if (may_spread(call.args)) {
    const int bytes = AllReduceBuffer::word_count(call.device) * sizeof(uint64_t);
    reserved = bytes / element_bytes(compute_dtype(call.args.tensors[Args::kInput].dtype));
    if (call.workspace.size < reserved) return reserved;
    const AllReduceBuffer buffer{static_cast<uint64_t*>(call.workspace.data)};
    call.workspace = {static_cast<char*>(call.workspace.data) + bytes,
                      call.workspace.size - reserved};
    if (try_spread(call, buffer)) return 0;
  }
  if (try_resident(call)) return 0;
  const int64_t needed = run_streaming(call);
  return needed > 0 ? reserved + needed : 0;
}

}  // namespace

int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace workspace,
               Stream stream) {
  return run<NormForward>(
      {args, layout, workspace, stream, stream_facts(stream.device, stream.handle)});
}

int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout,
               Workspace workspace, Stream stream) {
  return run<NormBackward>(
      {args, layout, workspace, stream, stream_facts(stream.device, stream.handle)});
}

}  // namespace torch_ops::cuda
