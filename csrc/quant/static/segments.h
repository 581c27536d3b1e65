// The layout of a reduction over the elements that share a scale.
//
// Those elements are a *cell*, and its *members*. The dimension that is innermost in memory is the
// *run*. It lies along one cell (a row of a weight) or across many (channels-last), and kernels cut
// it into *pieces*. A *slot* is what has sums of its own: a cell, or across cells a piece's worth
// of them. Its *items* are the pieces that add to those sums.
//
// A reduction's arguments say whether it `reads_input` and `has_results`, what `nothing` gives, how
// to `merge` two results, and how to `finish` a cell.
#pragma once

#include "quant/static/qparams.h"

namespace torch_ops {

template <class Real>
struct alignas(2 * sizeof(Real)) Pair {
  Real first, second;
};

// How many packs of a run are walked together where the gradient is contiguous another way.
constexpr int kCrossedPacks = 4;

struct CellLayout {
  // The first three have an element for each member, the others one for each cell.
  enum Role { kInput, kGrad, kWritten, kScale, kZeroPoint, kResult };
  using MemberOffsets = Offsets<3>;
  using CellOffsets = Offsets<6>;

  CellOffsets origin{};
  bool across = false;
  int64_t run = 1;
  CellOffsets run_strides{};
  // These leave out the run.
  Layout<6, kMaxQuantDims> cells;
  Layout<3, kMaxQuantDims> members;
  int64_t cell_count = 1, member_count = 1;
  // Whether the gradient is contiguous across cells though the run lies along one, or the reverse.
  bool is_crossed = false;

  TORCH_OPS_HOST_DEVICE int64_t all_cells() const { return across ? run * cell_count : cell_count; }

  TORCH_OPS_HOST_DEVICE CellOffsets run_start(int64_t number) const {
    CellOffsets offsets = cells.run_within(number).offsets;
    offsets.advance(1, origin);
    return offsets;
  }

  TORCH_OPS_HOST_DEVICE CellOffsets cell_at(int64_t number) const {
    CellOffsets offsets = run_start(across ? number / run : number);
    if (across) offsets.advance(number % run, run_strides);
    return offsets;
  }
};

// A CellLayout whose run is cut into pieces.
struct CellWalk : CellLayout {
  Divider pieces;  // of one run
  int piece_size;
  int64_t slots, items;

  // A run that may start up to `slack` elements into its first piece can need one more.
  CellWalk(const CellLayout& layout, int piece_size, int slack = 0)
      : CellLayout(layout),
        pieces(ceil_div(run + slack, piece_size)),
        piece_size(piece_size),
        slots(across ? cell_count * pieces.divisor() : cell_count),
        items(across ? member_count : member_count * pieces.divisor()) {}

  struct Slot {
    CellOffsets offsets;  // at the start of the run
    int64_t column;       // of its first cell within the run
    int64_t first_cell;
    int width;  // in cells

    TORCH_OPS_HOST_DEVICE CellOffsets cell(const CellLayout& layout, int index) const {
      CellOffsets moved = offsets;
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

TORCH_OPS_HOST_DEVICE GridOffsets grid_offsets(const CellLayout::CellOffsets& cell) {
  return {cell[CellLayout::kScale], cell[CellLayout::kZeroPoint]};
}

}  // namespace torch_ops
