// The kernel of the spread path, which reads very wide rows only once, even if no cluster can hold
// them. Each row is spread over the blocks along y, and each block has an SM to itself. The blocks
// along x take different rows, one in each round.
//
// The blocks of a row combine their sums in an all-reduce, which takes microseconds. To hide that,
// a block measures each row as it arrives, keeps it in shared memory, and applies the totals `lag`
// rounds later. The block's last warp runs the all-reduce, and the other threads are its workers.
//
// The forward and the backward pass each supply a `Work` class. It names the type of its sums,
// `Total`, and has these methods, which each worker calls:
//   fetch(row, stage)           starts to copy the thread's share of a row, which it alone reads
//   load_parameters()           loads the thread's columns of the parameters
//   measure(stage)              returns the thread's sums over its share of a row
//   apply(row, stage, totals)   writes the thread's results, given the sums of the whole row
//   finish()                    runs after the last row
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/paths.h"
#include "norm/cuda/pdl_prefetch.cuh"
#include "norm/cuda/row.cuh"
#include "norm/cuda/spread/all_reduce.cuh"
#include "norm/cuda/spread/plan.h"

namespace torch_ops::cuda {

// Locates, loads and stores a thread's packs of a row.
template <int N, int kPacks>
struct SpreadColumns {
  int column;  // the column at which the first pack starts
  int left;    // the number of columns from there to the end of the block's columns
  int distance;

  TORCH_OPS_DEVICE SpreadColumns(int width, const SpreadPlan& plan)
      : column(blockIdx.y * plan.block_width + threadIdx.x * N),
        left(min(width, static_cast<int>(blockIdx.y + 1) * plan.block_width) - column),
        distance(plan.workers * N) {}

  TORCH_OPS_DEVICE bool has(int pack) const { return pack * distance < left; }

  template <class T>
  TORCH_OPS_DEVICE Pack<T, N> load_parameter(const T* parameter, int pack) const {
    return load_cached<N>(parameter + (has(pack) ? column + pack * distance : 0));
  }

  // Starts to copy the thread's packs to shared memory. Packs past the block's columns become
  // zeros.
  template <class T>
  TORCH_OPS_DEVICE void copy(const T* row, Pack<T, N> (&packs)[kPacks][kWarpSize]) const {
    const T* from = in_registers(row + column);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      copy_async<Pack<T, N>>(shared_address(&packs[pack][threadIdx.x % kWarpSize]),
                             from + pack * distance, has(pack) ? sizeof(Pack<T, N>) : 0);
    }
  }

  template <class T>
  TORCH_OPS_DEVICE void write(T* row, int pack, const Compute<T>* values) const {
    store<Caching::kPastL1>(row + column + pack * distance, Pack<T, N>::of(values), has(pack));
  }
};

template <class Total>
struct SpreadShared {
  // The workers pass each warp's sums to the all-reduce warp, which passes the totals back. Even
  // and odd rounds have separate slots, so one barrier in each round is enough.
  Sums<Total, 2> of_warps[2][kSpreadWarps], totals[2];
};

// Unlike __syncthreads, different warps may reach this barrier at different places in the code.
TORCH_OPS_DEVICE void block_barrier() {
  asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory");
}

// The main loop of the all-reduce warp. In each round, it receives the totals of the row that was
// measured `lag` rounds earlier, and sends the block's sums for the current row.
template <class Total>
TORCH_OPS_DEVICE void all_reduce_rounds(SpreadShared<Total>& shared, AllReduceBuffer buffer,
                                        int rounds, int lag) {
  const AllReduce<Total> all_reduce(buffer);
  const int warps = threadIdx.x / kWarpSize, own = threadIdx.x % kSpreadWarps;
#pragma unroll 1
  for (int round = 0; round < rounds + lag; ++round) {
    if (round >= lag) {
      const Sums<Total, 2> totals = all_reduce.receive(round - lag);
      if (threadIdx.x % kWarpSize == 0) shared.totals[round % 2] = totals;
    }
    block_barrier();
    if (round >= rounds) continue;
    all_reduce.send(round, sum_lanes<kSpreadWarps>(own < warps ? shared.of_warps[round % 2][own]
                                                               : Sums<Total, 2>{}));
  }
}

// The main loop of a worker. In each round, it measures the row that has just arrived, applies the
// totals to the oldest row in the ring, and starts to fetch a new row into that row's stage.
template <class Work>
TORCH_OPS_DEVICE void work_rounds(SpreadShared<typename Work::Total>& shared, Work work,
                                  const SpreadPlan& plan, int rounds, int lag) {
  const int warp = threadIdx.x / kWarpSize;
  const auto row_of = [&](int round) { return round * gridDim.x + blockIdx.x; };
  const uint32_t ring = shared_memory() + warp * plan.stages * plan.stage_bytes;
  const auto stage = [&](int index) -> auto& {
    return in_shared<typename Work::Stage>(ring + index * plan.stage_bytes);
  };
  const auto next = [&](int index) { return index + 1 == plan.stages ? 0 : index + 1; };
  const auto fetch = [&](int round, int index) {
    if (round < rounds) work.fetch(row_of(round), stage(index));
    commit_copies();
  };

#pragma unroll 1
  for (int round = 0; round < plan.ahead; ++round) fetch(round, round);
  work.load_parameters();
  int newest = 0, oldest = plan.ahead;
#pragma unroll 1
  for (int round = 0; round < rounds + lag; ++round) {
    if (round == rounds + lag - kSpreadNoticeRounds) pdl_launch_dependents();
    if (round < rounds) {
      if (plan.ahead == 1) await_copies_but<0>();
      await_copies_but<1>();
      const auto sums = sum_lanes<kWarpSize>(work.measure(stage(newest)));
      if (threadIdx.x % kWarpSize == 0) shared.of_warps[round % 2][warp] = sums;
    }
    block_barrier();
    if (round >= lag) work.apply(row_of(round - lag), stage(oldest), shared.totals[round % 2]);
    fetch(round + plan.ahead, oldest);
    newest = next(newest);
    oldest = next(oldest);
  }
  work.finish();
}

template <class Work>
__global__ void __launch_bounds__((kSpreadWarps + 1) * kWarpSize, 1)
    norm_spread(const __grid_constant__ typename Work::Call call,
                const __grid_constant__ SpreadPlan plan, AllReduceBuffer buffer) {
  __shared__ SpreadShared<typename Work::Total> shared;
  const int rounds = (static_cast<unsigned>(call.args.rows) - 1 - blockIdx.x) / gridDim.x + 1;
  const int lag = plan.stages - plan.ahead;
  if (threadIdx.x < plan.workers) {
    work_rounds(shared, Work(call, plan), plan, rounds, lag);
  } else {
    all_reduce_rounds(shared, buffer, rounds, lag);
  }
}

// Zeroes the all-reduce buffer, so that no stale word passes for a message. This kernel also
// prefetches the first inputs while the previous kernel ends. The main kernel cannot do that,
// because a cooperative launch does not use PDL.
static __global__ void norm_clear_all_reduce(AllReduceBuffer buffer, PdlPrefetch pdl_prefetch) {
  pdl_prefetch.prefetch();
  pdl_wait();
  buffer.words[blockIdx.x * blockDim.x + threadIdx.x] = 0;
}

template <class Work>
std::optional<SpreadPlan> plan_spread_for(const NormProblem& args, int stage_bytes,
                                          const Device& device) {
  return plan_spread(args.rows, args.width, Work::kColumns, stage_bytes,
                     dynamic_shared_limit<SpreadShared<typename Work::Total>>(device), device);
}

template <class Args>
PdlPrefetch spread_pdl_prefetch(const NormCall<Args>& call) {
  const Args& args = call.args;
  const int64_t parameter_bytes = args.width * element_bytes(args.parameter);
  PdlPrefetch pdl_prefetch(call.device.sm_count);
  pdl_prefetch.add(args.weight, parameter_bytes);
  if constexpr (std::is_same_v<Args, NormForward>) {
    pdl_prefetch.add(args.bias, parameter_bytes);
    if (call.is_dense()) pdl_prefetch.add_first_rows(args, kSpreadPdlPrefetchBytes);
  } else if (call.is_dense()) {
    pdl_prefetch.add_last_rows(args, kSpreadPdlPrefetchBytes / 2);
  }
  return pdl_prefetch;
}

// Clears the buffer and launches the main kernel. Returns false, and writes no result, if the
// blocks cannot all run at once.
template <class Work, class Args>
bool launch_spread(const NormCall<Args>& call, const typename Work::Call& work,
                   const SpreadPlan& plan, AllReduceBuffer buffer) {
  using Shared = SpreadShared<typename Work::Total>;
  const Stream stream = call.stream;
  lift_limits<norm_spread<Work>>(dynamic_shared_limit<Shared>(call.device), stream);
  Launch(call.device.sm_count, buffer.kWordsPerSm, stream)
      .run(norm_clear_all_reduce, buffer, spread_pdl_prefetch(call));
  return Launch(dim3(plan.splits, plan.blocks), plan.workers + kWarpSize, stream,
                plan.workers / kWarpSize * plan.stages * plan.stage_bytes)
      .run_cooperatively(norm_spread<Work>, work, plan, buffer);
}

}  // namespace torch_ops::cuda
