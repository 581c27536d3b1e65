// Memory would be idle whenever all the blocks of an SM are computing. To keep it busy, each block
// of a forward kernel prefetches into the L2 cache a part of the input that a later block will
// read. This is only done for contiguous tensors.
#pragma once

#include "core/cuda/pack.cuh"
#include "elementwise/cuda/pack_layout.h"
#include "norm/cuda/paths.h"
#include "norm/cuda/resident/forward_plan.h"

namespace torch_ops::cuda {

// Prefetches the parameters if there are several sets of them. Otherwise the first blocks of each
// set would all wait for memory, once for each pack of the parameters.
class SetPrefetch {
 public:
  SetPrefetch(const NormForward& args, int tile_rows) {
    if (!args.sets.are_many() || args.rows > INT32_MAX) return;
    run_ = SmallDivider(args.sets.run.divisor());
    sets_ = args.sets.count.divisor();
    tile_rows_ = tile_rows;
    const auto span = [&](const void* data, int64_t pitch, DType dtype) -> Span {
      const int bytes = data && pitch ? args.width * element_bytes(dtype) & -kPackBytes : 0;
      return {static_cast<const char*>(data), pitch * element_bytes(dtype), bytes};
    };
    spans_[kWeight] = span(args.weight, args.sets.weight_pitch, args.parameter);
    spans_[kBias] = span(args.bias, args.sets.bias_pitch, args.parameter);
    spans_[kAddendGate] =
        span(args.addend_gate.data, args.addend_gate.pitch, args.addend_gate.dtype);
  }

  // Prefetches the last set that begins in this tile or in the one before it, if there is one.
  TORCH_OPS_DEVICE void operator()(unsigned tile) const {
    if (sets_ == 0) return;
    const unsigned row = tile * tile_rows_, set = run_.quotient(row);
    if (set >= sets_ || row - set * run_.divisor() >= tile_rows_) return;
#pragma unroll
    for (const Span& span : spans_) {
      if (span.bytes > 0) prefetch_to_l2(span.data + set * span.pitch, span.bytes);
    }
  }

 private:
  struct Span {
    const char* data;
    int64_t pitch;
    int bytes;
  };

  Span spans_[kAddendGate + 1] = {};
  SmallDivider run_;
  unsigned sets_ = 0, tile_rows_ = 0;
};

// Block x takes tile x, which has `tile_rows` rows, and the blocks along y share that tile. Both
// methods also call `also(tile)` in one thread, which may prefetch whatever else that tile needs.
class Lookahead {
 public:
  Lookahead(const NormCall<NormForward>& call, int tile_rows, int cluster_blocks) {
    if (!call.has_dense_tensors()) return;
    const NormTensor& input = call.args.tensors[NormForward::kInput];
    const int row_bytes = call.args.width * element_bytes(input.dtype);
    const int distance = lookahead_bytes(call.args.tensors[NormForward::kAddend] ? 2 : 1);
    start_ = input.as<char>();
    distance_ = distance;
    tile_bytes_ = tile_rows * row_bytes;
    first_tiles_ = smaller(call.args.rows * row_bytes, distance) / tile_bytes_;
    tiles_ = std::max<int64_t>(call.args.rows * row_bytes - distance, 0) / tile_bytes_;
    share_bytes_ = tile_bytes_ / cluster_blocks & -kPackBytes;
  }

  // No earlier block prefetches for the first blocks of the grid, so they prefetch their own rows
  // while they wait for the previous kernel.
  template <class Also>
  TORCH_OPS_DEVICE void prefetch_own(Also also) const {
    if (prefetch(first_tiles_, 0)) also(blockIdx.x);
  }

  template <class Also>
  TORCH_OPS_DEVICE void prefetch_ahead(Also also) const {
    if (prefetch(tiles_, distance_)) also(blockIdx.x + first_tiles_);
  }

 private:
  // Returns whether this thread has prefetched anything.
  TORCH_OPS_DEVICE bool prefetch(unsigned tiles, int distance) const {
    if (blockIdx.x >= tiles || threadIdx.x != 0 || threadIdx.y != 0) return false;
    const int64_t offset = int64_t{blockIdx.x} * tile_bytes_ + blockIdx.y * share_bytes_;
    prefetch_to_l2(start_ + distance + (offset & -kPackBytes), share_bytes_);
    return true;
  }

  const char* start_ = nullptr;
  unsigned first_tiles_ = 0, tiles_ = 0;
  int distance_ = 0, tile_bytes_ = 0, share_bytes_ = 0;
};

}  // namespace torch_ops::cuda
