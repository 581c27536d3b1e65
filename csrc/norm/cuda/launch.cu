// The entry points of the CUDA norms. They try the paths of paths.h, fastest first, until one
// accepts the call.
#include "norm/cuda/parameter_grads.cuh"
#include "norm/cuda/resident/backward_plan.h"

namespace torch_ops::cuda {
namespace {

// Runs a call with a gate, with a rotation, with several sets of parameters, or from a saved
// output. Only the direct and the rotated paths have kernels for these.
template <class Args>
bool try_fused(const NormCall<Args>& call) {
  if (call.args.addend_gate) return try_gated_add(call);
  if (call.args.tables) return try_rotated(call);
  if constexpr (std::is_same_v<Args, NormBackward>) {
    if (call.args.is_from_output()) return try_from_output(call);
  }
  return call.args.is_gated() ? try_gated(call) : try_direct(call);
}

template <class Args>
int64_t run(NormCall<Args> call) {
  if (call.args.is_fused()) return try_fused(call) ? 0 : kNotFused;
  int64_t reserved = 0;
  // The spread kernels exchange their sums through a buffer at the start of the workspace.
  if (may_spread(call.args)) {
    const int bytes = AllReduceBuffer::kWordsPerSm * call.device.sm_count * sizeof(uint64_t);
    reserved = bytes / element_bytes(compute_dtype(call.args.tensors[Args::kInput].dtype));
    if (call.workspace.size < reserved) return reserved;
    const AllReduceBuffer buffer{static_cast<uint64_t*>(call.workspace.data)};
    call.workspace = {static_cast<char*>(call.workspace.data) + bytes,
                      call.workspace.size - reserved};
    if (try_spread(call, buffer)) return 0;
  }
  if (try_direct(call) || try_peeled(call) || try_crosswise(call) || try_images(call) ||
      try_staged(call))
    return 0;
  const int64_t needed = run_streaming(call);
  return needed > 0 ? reserved + needed : 0;
}

}  // namespace

int64_t norm_backward_workspace(int64_t elements, int64_t width, int sm_count) {
  const int64_t sums = plan_partial_sums(elements, width, sm_count);
  return sums == 0 ? 0 : sums + 2 * AllReduceBuffer::kWordsPerSm * sm_count;
}

int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace workspace,
               Stream stream) {
  const NormCall<NormForward> call{args, layout, workspace, stream, stream_facts(stream)};
  return args.moments_given ? run_streaming(call) : run(call);
}

int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout,
               Workspace workspace, Stream stream) {
  const NormCall<NormBackward> call{args, layout, workspace, stream, stream_facts(stream)};
  if (args.addend_gate) {
    if (has_short_sets(args.rows, args.sets.count.divisor(), call.device)) return kNotFused;
    const int64_t least = ParameterGrads::least_workspace(args);
    if (workspace.size < least) return least;
  }
  return run(call);
}

}  // namespace torch_ops::cuda
