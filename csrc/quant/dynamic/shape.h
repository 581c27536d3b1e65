// Turns the sizes and strides of a dynamic fake-quantization call into the GroupLayouts that its
// kernels take.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "quant/dynamic/args.h"

namespace torch_ops {

// Collects the dimensions of tensors that are not empty. Each `in_...` method returns nothing if a
// layout has no room for that many dimensions.
class GroupShape {
 public:
  using Strides = GroupLayout::Start;

  // The groups will be listed in the memory order of the tensor `leader`.
  explicit GroupShape(GroupLayout::Role leader) : leader_(leader) {}

  // Adds a dimension. Call it for the tensors' last dimension first. The last two are kept even if
  // their size is 1, because groups and tiles are cut from them.
  void add_outer(int64_t size, const Strides& strides) {
    if (size > 1 || rank_ < 2) dims_[rank_++] = {size, strides};
  }

  // Makes a group of each `members` consecutive elements along the last dimension.
  std::optional<GroupLayout> in_groups(int64_t members) && {
    if (rank_ == 0) add_outer(1, {});
    const Strides steps = dims_[0].strides;
    dims_[0] = {dims_[0].size / members, times(members, steps)};
    int64_t number = 1;
    for (int i = 0; i < rank_; number *= dims_[i++].size) {
      dims_[i].strides[GroupLayout::kNumber] = number;
    }
    sort(leader_);
    return lay_out(members, steps, 0);
  }

  // Makes a group of each tile of the last two dimensions. All the groups of a layout have one
  // size, so this returns up to four: one for the whole tiles, and others for the tiles that are
  // cut short by the right edge, the bottom edge or both.
  std::optional<std::vector<GroupLayout>> in_tiles(int64_t rows, int64_t columns) && {
    const int64_t sides[] = {columns, rows};
    int64_t number = 1;
    for (int i = 0; i < rank_; ++i) {
      dims_[i].strides[GroupLayout::kNumber] = number;
      number *= i < 2 ? (dims_[i].size - 1) / sides[i] + 1 : dims_[i].size;
    }
    std::vector<GroupLayout> parts;
    for (int edges = 0; edges < 4; ++edges) {
      GroupShape part = *this;
      Dim within[2];
      Strides origin{};
      for (int i = 0; i < 2; ++i) {
        const bool is_edge = edges >> i & 1;
        const int64_t side = smaller(sides[i], dims_[i].size), whole = dims_[i].size / side;
        within[i] = {is_edge ? dims_[i].size % side : side, dims_[i].strides};
        within[i].strides[GroupLayout::kNumber] = 0;
        part.dims_[i] = {is_edge ? 1 : whole, times(side, within[i].strides)};
        part.dims_[i].strides[GroupLayout::kNumber] = dims_[i].strides[GroupLayout::kNumber];
        if (is_edge) origin.advance(whole, part.dims_[i].strides);
      }
      if (within[0].size == 0 || within[1].size == 0) continue;
      // The rows within a tile run along whichever dimension is innermost in the written tensor.
      if (within[1].size > 1 && comes_first(within[1], within[0], GroupLayout::kWritten)) {
        std::swap(within[0], within[1]);
      }
      part.sort(leader_);
      std::optional<GroupLayout> layout = part.lay_out(within[0].size, within[0].strides, 0);
      if (!layout) return std::nullopt;
      layout->origin = origin;
      layout->rows = within[1].size;
      layout->row_steps = within[1].strides;
      parts.push_back(*layout);
    }
    return parts;
  }

  // Cuts the tensor into chunks in the order of its memory. If all elements share one range, it
  // does not matter how they are grouped. The remainders that do not fill a chunk get a layout of
  // their own.
  std::optional<std::vector<GroupLayout>> in_chunks() && {
    constexpr int64_t kChunk = 2048;
    if (rank_ == 0) add_outer(1, {});
    sort(GroupLayout::kWritten);
    Layout<4, 1> run;
    int first_outer = 0;
    while (first_outer < rank_ &&
           run.add_outer(dims_[first_outer].size, dims_[first_outer].strides)) {
      ++first_outer;
    }
    const int64_t length = run.size(0), chunks = length / kChunk;
    std::vector<GroupLayout> parts;
    if (length % kChunk != 0) {
      std::optional<GroupLayout> rests = lay_out(length % kChunk, run.strides(0), first_outer);
      if (!rests) return std::nullopt;
      rests->origin = times(chunks * kChunk, run.strides(0));
      parts.push_back(*rests);
    }
    if (chunks > 0) {
      dims_[--first_outer] = {chunks, times(kChunk, run.strides(0))};
      const std::optional<GroupLayout> whole = lay_out(kChunk, run.strides(0), first_outer);
      if (!whole) return std::nullopt;
      parts.push_back(*whole);
    }
    return parts;
  }

 private:
  struct Dim {
    int64_t size;
    Strides strides;
  };

  static Strides times(int64_t factor, const Strides& strides) {
    Strides product{};
    product.advance(factor, strides);
    return product;
  }

  static bool comes_first(const Dim& a, const Dim& b, GroupLayout::Role role) {
    return a.strides[role] < b.strides[role];
  }

  void sort(GroupLayout::Role role) {
    std::sort(dims_, dims_ + rank_, [=](auto& a, auto& b) { return comes_first(a, b, role); });
  }

  std::optional<GroupLayout> lay_out(int64_t members, const Strides& steps, int first_dim) const {
    GroupLayout layout{1, members, steps, {}};
    for (int i = first_dim; i < rank_; ++i) {
      if (!layout.starts.add_outer(dims_[i].size, dims_[i].strides)) return std::nullopt;
      layout.count *= dims_[i].size;
    }
    return layout;
  }

  GroupLayout::Role leader_;
  int rank_ = 0;
  // All sizes but two are at least 2, and their product fits in 63 bits, so this array cannot
  // overflow.
  Dim dims_[65];
};

}  // namespace torch_ops
