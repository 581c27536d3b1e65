// The layout of a reduction over the elements that share a scale.
//
// Those elements are a *segment*, and its *members*. The dimension that is innermost in memory is
// the *run*. It lies along one segment (a row of a weight) or across many (channels-last), and
// kernels cut it into *pieces*. A *slot* is what has sums of its own: a segment, or across segments
// a piece's worth of them. Its *items* are the pieces that add to those sums.
//
// A reduction's arguments say whether it `reads_input` and `has_results`, what `nothing` gives, how
// to `merge` two results, and how to `finish` a segment.
#pragma once

#include "quant/static/qparams.h"

namespace torch_ops {

template <class Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real first, second;
};

// How many packs of a run are walked together where the gradient is contiguous another way.
constexpr int kCrossedPacks = 4;

struct SegmentLayout {
  // The first three have an element for each member, the others one for each segment.
  enum Role { kInput, kGrad, kWritten, kScale, kZeroPoint, kResult };
  using MemberOffsets = Offsets<3>;
  using SegmentOffsets = Offsets<6>;

  SegmentOffsets origin{};
  bool across = false;
  int64_t run = 1;
  SegmentOffsets run_strides{};
  // These leave out the run.
  Layout<6, kMaxQuantDims> segments;
  Layout<3, kMaxQuantDims> members;
  int64_t segment_count = 1, member_count = 1;
  // Whether the gradient's contiguous direction and the run differ in crossing segments.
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
  Divider pieces;  // of one run
  int piece_size;
  int64_t slots, items;

  // A run that may start up to `slack` elements into its first piece can need one more.
  SegmentTiling(const SegmentLayout& layout, int piece_size, int slack = 0)
      : SegmentLayout(layout),
        pieces(ceil_div(run + slack, piece_size)),
        piece_size(piece_size),
        slots(across ? segment_count * pieces.divisor() : segment_count),
        items(across ? member_count : member_count * pieces.divisor()) {}

  struct Slot {
    SegmentOffsets offsets;  // at the start of the run
    int64_t column;          // of its first segment within the run
    int64_t first_segment;
    int width;  // in segments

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
    MemberOffsets offsets;  // at the start of the run
    int64_t column;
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
