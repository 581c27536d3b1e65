// The CUDA kernel that chooses and stores the kept columns. norm/kept_columns.h explains them.
#include "core/cuda/runtime.cuh"
#include "norm/cuda/plan.h"
#include "norm/kept_columns.h"

namespace torch_ops::cuda {
namespace {

// Each block goes through all the columns, blockDim.x at a time, and numbers the kept ones with a
// prefix sum. All blocks get the same numbers, so they need not communicate, and only block 0
// writes the slots. The blocks then share the work of storing those columns' elements.
template <class In>
__global__ void __launch_bounds__(kMaxBlockThreads)
    norm_keep_columns(const __grid_constant__ KeepColumns args,
                      const __grid_constant__ NormLayout<KeepColumns> layout) {
  __shared__ int in_warps[kWarpSize], columns[kMaxBlockThreads];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  pdl_wait();
  pdl_launch_dependents();
  int taken = 0;
  for (int column = threadIdx.x; column - threadIdx.x < args.width; column += blockDim.x) {
    const bool keeps = column < args.width && args.keeps<Compute<In>>(column);
    const unsigned votes = __ballot_sync(kAllLanes, keeps);
    if (lane == 0) in_warps[warp] = __popc(votes);
    const int count = __syncthreads_count(keeps);
    int place = __popc(votes & ((1u << lane) - 1));
    for (int earlier = 0; keeps && earlier < warp; ++earlier) place += in_warps[earlier];
    if (keeps) columns[place] = column;
    if (blockIdx.x == 0 && column < args.width)
      args.kept.slots[column] = keeps ? taken + place : -1;
    __syncthreads();
    const int fitting = smaller(count, args.kept.capacity - taken);
    for (int64_t task = blockIdx.x * blockDim.x + threadIdx.x; task < args.rows * fitting;
         task += gridDim.x * blockDim.x) {
      const int64_t row = task / fitting, own = task - row * fitting;
      args.keep<In>(layout, row, columns[own], taken + own);
    }
    taken += count;
  }
}

}  // namespace

int64_t launch(const KeepColumns& args, const NormLayout<KeepColumns>& layout, Workspace,
               Stream stream) {
  const int threads = smaller(round_up(args.width, kWarpSize), kMaxBlockThreads);
  const int blocks =
      smaller(ceil_div(4 * args.rows, threads), device_facts(stream.device).sm_count);
  dispatch_floating(args.tensors[KeepColumns::kInput].dtype, [&](auto in) {
    Launch(blocks, threads, stream).run(norm_keep_columns<decltype(in)>, args, layout);
  });
  return 0;
}

}  // namespace torch_ops::cuda
