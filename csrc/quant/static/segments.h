// The layout of a reduction over the elements that share a scale, as observers and the LSQ
// gradients need it. The kernels use these terms:
//
// - A *segment* is a set of elements that share qparams. Those elements are its *members*.
// - The *run* is the dimension that is innermost in memory. It lies either *along* one segment, as
//   a row of a weight does, or *across* many, as the channels of a channels-last image do.
// - A *piece* is a stretch of the run that a thread handles at once. On CUDA it is a pack.
// - A *slot* is the unit that has running results of its own. If the run lies along a segment, a
//   slot is that segment. If it lies across segments, a slot is all the segments in one piece.
// - A slot's *items* are the pieces that contribute to its results.
//
// The arguments of a reduction (QuantGradients or Observation) define it with these methods:
//
// - `reads_input()` says whether the input has to be read at all.
// - `has_results()` says whether any result is wanted for each segment.
// - `nothing()` returns the result for no elements.
// - `merge(a, b)` combines two partial results.
// - `finish(segment, result)` receives the final result of a segment.
#pragma once

#include "quant/static/qparams.h"

namespace torch_ops {

template <class Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real first, second;
};

// If the gradient is contiguous along another dimension than the run, the kernels take only this
// many packs along the run before they step along that other dimension.
constexpr int kCrossedPacks = 4;

struct SegmentLayout {
  // The tensors of a reduction. The first three have an element for each member, and the others
  // have one for each segment.
  enum Role { kInput, kGrad, kWritten, kScale, kZeroPoint, kResult };
  using MemberOffsets = Offsets<3>;
  using SegmentOffsets = Offsets<6>;

  // The offsets of the first element that this layout covers.
  SegmentOffsets origin{};
  bool across = false;  // whether the run lies across segments
  int64_t run = 1;      // the length of the run
  SegmentOffsets run_strides{};
  // The dimensions other than the run, split into those that lead to another segment and those that
  // stay within one. The two counts are the products of their sizes.
  Layout<6, kMaxQuantDims> segments;
  Layout<3, kMaxQuantDims> members;
  int64_t segment_count = 1, member_count = 1;
  // Whether the gradient is contiguous across segments while the run lies along one, or the other
  // way round.
  bool is_crossed = false;

  TORCH_OPS_HOST_DEVICE int64_t all_segments() const {
    return across ? run * segment_count : segment_count;
  }

  TORCH_OPS_HOST_DEVICE SegmentOffsets run_start(int64_t number) const {
    SegmentOffsets offsets = segments.run_within(number).offsets;
    offsets.advance(1, origin);
    return offsets;
  }

  TORCH_OPS_HOST_DEVICE SegmentOffsets segment_at(int64_t number) const {
    SegmentOffsets offsets = run_start(across ? number / run : number);
    if (across) offsets.advance(number % run, run_strides);
    return offsets;
  }
};

// A SegmentLayout whose run is cut into pieces.
struct SegmentTiling : SegmentLayout {
  Divider pieces;  // the number of pieces in one run
  int piece_size;
  int64_t slots, items;

  // A run may start up to `slack` elements into its first piece, so that the pieces are aligned in
  // memory. It may then need one more piece.
  SegmentTiling(const SegmentLayout& layout, int piece_size, int slack = 0)
      : SegmentLayout(layout),
        pieces(ceil_div(run + slack, piece_size)),
        piece_size(piece_size),
        slots(across ? segment_count * pieces.divisor() : segment_count),
        items(across ? member_count : member_count * pieces.divisor()) {}

  struct Slot {
    SegmentOffsets offsets;  // the offsets at the start of the run
    int64_t column;          // where the slot's first segment lies within the run
    int64_t first_segment;
    int width;  // the number of segments in the slot

    TORCH_OPS_HOST_DEVICE SegmentOffsets segment(const SegmentLayout& layout, int index) const {
      SegmentOffsets moved = offsets;
      moved.advance(column + index, layout.run_strides);
      return moved;
    }
  };

  template <bool kAcross>
  TORCH_OPS_HOST_DEVICE Slot slot_at(int64_t number) const {
    if constexpr (kAcross) {
      const Divider::Result split = pieces.divide(number);
      const int64_t column = split.remainder * piece_size;
      return {run_start(split.quotient), column, split.quotient * run + column,
              static_cast<int>(smaller(run - column, piece_size))};
    } else {
      return {run_start(number), 0, number, 1};
    }
  }

  struct Item {
    MemberOffsets offsets;  // the offsets at the start of the run
    int64_t column;         // where the piece starts within the run
  };

  template <bool kAcross>
  TORCH_OPS_HOST_DEVICE Item item_at(const Slot& slot, int64_t number) const {
    const Divider::Result split = kAcross ? Divider::Result{number, 0} : pieces.divide(number);
    Item item{members.run_within(split.quotient).offsets,
              slot.column + split.remainder * piece_size};
    for (int tensor = 0; tensor < 3; ++tensor) item.offsets[tensor] += slot.offsets[tensor];
    return item;
  }
};

TORCH_OPS_HOST_DEVICE QParamOffsets qparam_offsets(const SegmentLayout::SegmentOffsets& segment) {
  return {segment[SegmentLayout::kScale], segment[SegmentLayout::kZeroPoint]};
}

}  // namespace torch_ops
