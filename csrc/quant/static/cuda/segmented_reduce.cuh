// The CUDA kernels of a reduction over segments (segments.h has the terms). They merge in a fixed
// order and use no atomics, so their results repeat bit for bit.
//
// A `Reduction` class says what is computed. Each thread constructs one from the arguments, and
// calls these methods:
//
// - `load(piece)` starts the loads of one piece.
// - `open(slot)` reads what the thread needs once for its slot, such as the qparams.
// - `add(piece, loaded, results)` adds a piece to the running results. There is one result if the
//   run lies along a segment, and one for each element of a pack if it lies across segments.
#pragma once

#include "core/cuda/runtime.cuh"
#include "quant/static/cuda/elementwise.cuh"
#include "quant/static/cuda/plan.h"

namespace torch_ops::cuda {

// The place of one pack in the tensors that have an element for each member.
struct Piece {
  SegmentLayout::MemberOffsets offsets;
  Extent extent;
};

// Merges the results of `lanes` threads that lie `stride` apart in the block. The first of those
// threads ends up with the merged results. All threads of the block must call it.
template <class Args, class Real, int kCount>
TORCH_OPS_DEVICE void merge_lanes(Pair<Real> (&results)[kCount], int lanes, int stride) {
  __shared__ Pair<Real> shared[kCount][kQuantThreads];
  const int span = lanes * stride;
  for (int distance = stride; distance < min(span, kWarpSize); distance *= 2) {
#pragma unroll
    for (Pair<Real>& own : results) {
      own = Args::merge(own, Pair<Real>{__shfl_xor_sync(kAllLanes, own.first, distance),
                                        __shfl_xor_sync(kAllLanes, own.second, distance)});
    }
  }
  const int step = max(stride, kWarpSize), thread = threadIdx.y * blockDim.x + threadIdx.x;
  if (span <= step) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) shared[i][thread] = results[i];
  __syncthreads();
  if ((thread & (span - 1)) >= stride) return;
  for (int other = thread + step; other < thread + span; other += step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) results[i] = Args::merge(results[i], shared[i][other]);
  }
}

// Shifts the pieces of a misaligned run, so that they coincide with the aligned packs of the tensor
// `role`. The run's first and last piece are then only partly filled.
struct Peeling {
  uintptr_t data;  // that tensor's address, or 0 if the pieces are not shifted
  SegmentLayout::Role role;
};

// Each block reduces one part of the items of some slots, and writes its results to `partial`. If
// `partial` is null, there is only one part, and the kernel finishes the segments itself.
template <class Reduction, bool kAcross>
__global__ void __launch_bounds__(kQuantThreads, Reduction::kBlocks)
    fake_quantize_reduce(const __grid_constant__ typename Reduction::Args args,
                         const __grid_constant__ SegmentTiling tiling, const SegmentPlan plan,
                         const Peeling peeling, Pair<typename Reduction::Real>* partial) {
  using Args = typename Reduction::Args;
  using Real = typename Reduction::Real;
  constexpr int N = Reduction::N, kBatch = Reduction::kBatch;
  pdl_wait();
  if (!args.reads_input()) return;

  // Blocks start at the end of the tensor, which the previous kernel left in the L2 cache. They
  // finish at its start, which is then in the cache for the next kernel.
  const unsigned block = gridDim.x - 1 - blockIdx.x, slot_blocks = plan.slot_blocks;
  const int64_t part = block / slot_blocks;
  const int lane = kAcross ? threadIdx.y : threadIdx.x;
  const int64_t slot_number =
      int64_t{block % slot_blocks} * plan.slots_per_block + (kAcross ? threadIdx.x : threadIdx.y);
  const bool has_slot = slot_number < tiling.slots;
  // The slot is computed anew at each use, because its offsets would otherwise occupy registers
  // throughout the loop. The empty asm statement keeps the compiler from reusing an earlier result.
  const auto own_slot = [&] {
    int64_t number = has_slot ? slot_number : 0;
    asm volatile("" : "+l"(number));
    return tiling.slot_at<kAcross>(number);
  };
  const SegmentTiling::Slot start = own_slot();
  const int64_t first = part * plan.items_per_part + lane;
  const int64_t end = has_slot ? smaller((part + 1) * plan.items_per_part, tiling.items) : 0;

  const auto piece_at = [&](int64_t number) {
    if (number >= end) return Piece{};
    SegmentTiling::Item item = tiling.item_at<kAcross>(start, number);
    if (!kAcross && peeling.data) {
      const int64_t offset = peeling.role == SegmentLayout::kInput
                                 ? item.offsets[SegmentLayout::kInput]
                                 : item.offsets[SegmentLayout::kWritten];
      item.column -= (peeling.data / (kPackBytes / N) + offset) % N;
    }
    const auto& strides = tiling.run_strides;
    item.offsets.advance(item.column, {strides[0], strides[1], strides[2]});
    return Piece{item.offsets, Extent::in_run<N>(item.column, tiling.run)};
  };

  Reduction reduction(args, tiling);
  Pair<Real> results[kAcross ? N : 1];
#pragma unroll
  for (Pair<Real>& result : results) result = Args::template nothing<Real>();
#pragma unroll 1
  for (int64_t number = first; number < end; number += kBatch * plan.lanes) {
    Piece pieces[kBatch];
    typename Reduction::Loaded loaded[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      pieces[k] = piece_at(number + k * plan.lanes);
      if (!pieces[k].extent.is_empty()) loaded[k] = reduction.load(pieces[k]);
    }
    // The slot is opened here, so that its loads overlap with those of the first pieces.
    if (number == first) reduction.open(own_slot());
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (!pieces[k].extent.is_empty()) reduction.add(pieces[k], loaded[k], results);
    }
  }

  if (!args.has_results()) return;
  merge_lanes<Args>(results, plan.lanes, kAcross ? plan.slots_per_block : 1);
  if (!has_slot || lane != 0) return;
  const SegmentTiling::Slot slot = own_slot();
#pragma unroll
  for (int i = 0; i < (kAcross ? N : 1); ++i) {
    if (i >= slot.width) break;
    if (Reduction::kFinishesInPlace && !partial) {
      args.finish(slot.segment(tiling, i), results[i]);
    } else {
      partial[part * tiling.all_segments() + slot.first_segment + i] = results[i];
    }
  }
}

// Merges the parts of each segment, with blockDim.y threads for each, and finishes the segment.
template <class Args, class Real>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_finish(const __grid_constant__ Args args,
                         const __grid_constant__ SegmentLayout layout, const Pair<Real>* partial,
                         int64_t parts) {
  pdl_wait();
  const int64_t segments = layout.all_segments(),
                segment = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  Pair<Real> result[] = {Args::template nothing<Real>()};
  if (segment < segments && args.reads_input()) {
#pragma unroll 8
    for (int64_t part = threadIdx.y; part < parts; part += blockDim.y) {
      result[0] = Args::merge(result[0], partial[part * segments + segment]);
    }
  }
  merge_lanes<Args>(result, blockDim.y, blockDim.x);
  if (segment < segments && threadIdx.y == 0) args.finish(layout.segment_at(segment), result[0]);
}

// Launches a reduction. The pieces are aligned to the tensor `role`, whose data is at `leader`.
// Returns 0, or launches nothing and returns the size of the workspace that it needs.
template <template <class, bool> class Reduction, class T, class Args>
int64_t reduce_segments(const Args& args, const SegmentLayout& layout, SegmentLayout::Role role,
                        const void* leader, Workspace workspace, Stream stream) {
  using Real = Compute<T>;
  using Along = Reduction<T, false>;
  constexpr int N = kPackSize<T>;
  const bool is_aligned = is_pack_aligned(static_cast<const T*>(leader) + layout.origin[role]) &&
                          layout.segments.has_multiples_of(role, N) &&
                          layout.members.has_multiples_of(role, N);
  const bool peels =
      !is_aligned && !layout.across && layout.run_strides[role] == 1 && layout.run >= 2 * N;
  const SegmentTiling tiling(layout, N, peels ? N - 1 : 0);
  const SegmentPlan plan = plan_segments(tiling, Along::kBatch, device_facts(stream.device));

  const int64_t segments = tiling.all_segments();
  const bool merges = args.has_results() && (plan.parts > 1 || !Along::kFinishesInPlace);
  if (merges && workspace.size < 2 * segments * plan.parts) return 2 * segments * plan.parts;
  Pair<Real>* partial = merges ? static_cast<Pair<Real>*>(workspace.data) : nullptr;

  const dim3 block = tiling.across ? dim3(plan.slots_per_block, plan.lanes)
                                   : dim3(plan.lanes, plan.slots_per_block);
  Launch(plan.slot_blocks * plan.parts, block, stream)
      .run(tiling.across ? fake_quantize_reduce<Reduction<T, true>, true>
                         : fake_quantize_reduce<Along, false>,
           args, tiling, plan, Peeling{peels ? reinterpret_cast<uintptr_t>(leader) : 0, role},
           partial);
  if (merges) {
    const int lanes = merging_lanes(segments, plan.parts);
    Launch(ceil_div(segments, kQuantThreads / lanes), dim3(kQuantThreads / lanes, lanes), stream)
        .run(fake_quantize_finish<Args, Real>, args, layout, partial, plan.parts);
  }
  return 0;
}

}  // namespace torch_ops::cuda
