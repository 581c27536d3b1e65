// The backward pass in one read of the input and of the incoming gradient.
//
// A thread keeps the same columns for every row that its team visits, so the weight and the sums
// for the parameter gradients stay in its registers. Columns and rows past the end read as zeros,
// which add nothing to any sum and keep the loop free of branches.
#pragma once

#include "cuda/norm_parameter_grads.cuh"
#include "cuda/pack.cuh"

namespace torch_ops::cuda {

template <class Real>
using BackwardTeam = Team<Real, backward_threads(16), kMaxClusterBlocks>;

// A thread's share of a row: `kWords` 32-bit words in the compute type.
template <class In, class Grad, int kWords>
struct BackwardTile {
  using Real = Compute<In>;
  static constexpr int N = kPackSize<In, Grad>;
  static constexpr int kColumns = kWords * 4 / sizeof(Real);
  static constexpr int kPacks = kColumns / N;

  // One row for each thread of a warp.
  struct Stage {
    Pack<In, N> input[kPacks][kWarpSize];
    Pack<Grad, N> grad[kPacks][kWarpSize];
    Real mean[kWarpSize], variance[kWarpSize];
  };

  // The row's column for the thread's own column `own`.
  __device__ __forceinline__ static int column_of(unsigned own) {
    return (own / N * BackwardTeam<Real>::size() + BackwardTeam<Real>::rank()) * N + own % N;
  }
};

template <class In, int N>
__device__ __forceinline__ void load_weight(const NormBackward& args, int column,
                                            Compute<In>* weight) {
  const auto unpack = [&](auto pack) {
#pragma unroll
    for (int i = 0; i < N; ++i) weight[i] = pack[i];
  };
  if (!args.weight) {
    unpack(Pack<Compute<In>, N>::filled(1));
  } else if (args.shape.parameter == args.shape.input) {
    unpack(load_cached<N>(static_cast<const In*>(args.weight) + column));
  } else {
    unpack(load_cached<N>(static_cast<const Compute<In>*>(args.weight) + column));
  }
}

// Adds the sums of a block's teams through `scratch`, and hands them on as one walker's.
template <class In, class Tile>
__device__ __forceinline__ void write_block_sums(const NormBackward& args, int kind,
                                                 const Compute<In> (&sums)[Tile::kColumns],
                                                 void* scratch) {
  constexpr int N = kPackSize<Compute<In>>, kGroups = Tile::kColumns / N, kBatch = 8;
  using Group = Sums<Compute<In>, N>;
  if (!parameter_grad(args, kind)) return;
  const auto slot = [&](int team, int group) -> Group& {
    return static_cast<Group*>(scratch)[(team * kGroups + group) * blockDim.x + threadIdx.x];
  };

  __syncthreads();
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    Group own;
#pragma unroll
    for (int i = 0; i < N; ++i) own[i] = sums[group * N + i];
    slot(threadIdx.y, group) = own;
  }
  __syncthreads();

  const int teams = blockDim.y;
#pragma unroll 1
  for (int group = threadIdx.y; group < kGroups; group += teams) {
    const int column = Tile::column_of(group * N);
    if (column >= args.shape.width) break;
    Group total{};
#pragma unroll 1
    for (int first = 0; first < teams; first += kBatch) {
      total = total + sum_pairwise<kBatch>(first, [&](int team) {
                return team < teams ? slot(team, group) : Group{};
              });
    }
    write_walker_sums<In>(args, blockIdx.x, gridDim.x, kind, column, total);
  }
}

template <class In, class Grad, int kWords>
__global__ void __launch_bounds__(backward_threads(kWords), 1)
    norm_backward_resident(NormBackward args, RowConstants<Compute<In>> constants, int stages) {
  using Tile = BackwardTile<In, Grad, kWords>;
  using Real = Compute<In>;
  using Stage = typename Tile::Stage;
  constexpr int N = Tile::N, kPacks = Tile::kPacks, kColumns = Tile::kColumns;
  static_assert(sizeof(Stage) >= sizeof(Real) * kColumns * kWarpSize,
                "the ring doubles as the scratch space of write_block_sums");
  extern __shared__ __align__(kPackBytes) unsigned char ring_memory[];
  __shared__ typename BackwardTeam<Real>::Shared shared;
  BackwardTeam<Real> team(shared);
  await_previous_kernel();

  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread % kWarpSize;
  Ring<Stage> ring(ring_memory, thread / kWarpSize, stages);
  const int width = args.shape.width;
  // From the last row down: whatever ran before left its last rows in the L2 cache.
  const int step = gridDim.x * blockDim.y;
  const auto exists = [](int64_t row) { return row >= 0; };
  const int64_t start = args.shape.rows - 1 - blockIdx.x * blockDim.y;

  const auto fetch = [&](Stage& stage, int64_t row) {
    const int present_width = exists(row) ? width : 0;
    const In* input = static_cast<const In*>(args.input) + row * width;
    const Grad* grad = static_cast<const Grad*>(args.grad_output) + row * width;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = Tile::column_of(pack * N);
      copy_async(&stage.input[pack][lane], input + column, column < present_width);
      copy_async(&stage.grad[pack][lane], grad + column, column < present_width);
    }
    copy_async(&stage.mean[lane], static_cast<const Real*>(args.mean) + row, exists(row));
    copy_async(&stage.variance[lane], static_cast<const Real*>(args.variance) + row, exists(row));
  };
#pragma unroll 1
  for (int ahead = 0; ahead < stages; ++ahead) {
    ring.refill([&](Stage& stage) { fetch(stage, start - threadIdx.y - ahead * step); });
  }

  Real weight[kColumns];
#pragma unroll
  for (int own = 0; own < kColumns; own += N) {
    load_weight<In, N>(args, min(Tile::column_of(own), width - N), weight + own);
  }

  Real weight_sums[kColumns] = {}, bias_sums[kColumns] = {};
  for (int64_t block_row = start; exists(block_row); block_row -= step) {
    const int64_t row = block_row - threadIdx.y;
    const Stage& stage = ring.await_oldest();
    const Real mean = stage.mean[lane];
    const Real scale = inverse_sqrt(exists(row) ? stage.variance[lane] + constants.eps : 1);
    Real normal[kColumns], scaled[kColumns];
    RowGradient<Real> gradient;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Pack<In, N> x = stage.input[pack][lane];
      const Pack<Grad, N> grad = stage.grad[pack][lane];
#pragma unroll
      for (int i = 0, own = pack * N; i < N; ++i, ++own) {
        normal[own] = (x[i] - mean) * scale;
        scaled[own] = rounded_product(grad[i], weight[own]);
        gradient.add(scaled[own], normal[own]);
        weight_sums[own] = fma(grad[i], normal[own], weight_sums[own]);
        bias_sums[own] += grad[i];
      }
    }
    ring.refill([&](Stage& stage) { fetch(stage, row - stages * step); });
    if (!args.grad_input) continue;

    gradient.average(team, constants);
    const int present_width = exists(row) ? width : 0;
    In* grad_input = static_cast<In*>(args.grad_input) + row * width;
#pragma unroll
    for (int own = 0; own < kColumns; own += N) {
      Real values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = gradient.at(scaled[own + i], normal[own + i], scale);
      const int column = Tile::column_of(own);
      store<true>(grad_input + column, Pack<In, N>::of(values), column < present_width);
    }
  }

  let_next_kernel_start();
  ring.drain();
  write_block_sums<In, Tile>(args, kWeight, weight_sums, ring_memory);
  write_block_sums<In, Tile>(args, kBias, bias_sums, ring_memory);
}

// Returns false, with nothing launched, where the rows do not fit this kernel.
template <class In, class Grad>
bool try_backward_resident(const NormBackward& args, Queue queue) {
  using Real = Compute<In>;
  if (args.shape.width % kPackSize<In, Grad> != 0 || !is_pack_aligned(args.input) ||
      !is_pack_aligned(args.grad_output) || !is_pack_aligned(args.grad_input) ||
      !is_pack_aligned(args.weight)) {
    return false;
  }
  const Device& device = device_facts(queue.device);
  const auto stage_bytes = [](int words) -> int {
    return words * 4 / sizeof(Real) * (sizeof(In) + sizeof(Grad)) + 2 * sizeof(Real);
  };
  const int ring_limit =
      device.shared_bytes - round_up(sizeof(typename BackwardTeam<Real>::Shared), 1024);
  const auto plan =
      plan_backward(args.shape.width * sizeof(Real) / 4, stage_bytes, ring_limit, device);
  if (!plan) return false;

  const dim3 block(plan->block.lanes, plan->block.teams);
  int walkers = 0;
  dispatch_constant<16, 24, 32>(plan->words_per_thread, [&](auto words) {
    constexpr auto kKernel = norm_backward_resident<In, Grad, words.value>;
    allow_shared_bytes<kKernel>(ring_limit, queue);
    const size_t ring_bytes = plan->stages * plan->block.threads() * stage_bytes(words);
    const int resident = resident_clusters<kKernel>(plan->cluster_blocks, backward_threads(words),
                                                    ring_limit, queue);
    if (resident == 0) return;
    walkers = plan_walkers(ceil_div(args.shape.rows, block.y), affordable_walkers(args, resident));
    Launch(dim3(walkers, plan->cluster_blocks), block, queue, ring_bytes)
        .early(device)
        .as_clusters()
        .run(kKernel, args, RowConstants<Real>(args.shape, args.eps), plan->stages);
  });
  if (walkers == 0) return false;
  add_partials<In>(args, walkers, queue);
  return true;
}

}  // namespace torch_ops::cuda
