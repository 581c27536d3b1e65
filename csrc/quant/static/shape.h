// Turns the sizes and strides of a static fake-quantization call into the layouts that its kernels
// take.
#pragma once

#include <optional>

#include "quant/static/args.h"

namespace torch_ops {

// Collects the dimensions that have more than one index. They are sorted by their strides in one of
// the tensors, the `leader`, with the innermost first. Each `lay_out` method returns false if the
// layout has no room for that many dimensions.
class QuantShape {
 public:
  using Strides = SegmentLayout::SegmentOffsets;

  explicit QuantShape(SegmentLayout::Role leader) : leader_(leader) {}

  // Adds a dimension. If `group` is above 1, each `group` indices share qparams, and the strides of
  // the per-segment tensors lead from one group to the next.
  void add(int64_t size, const Strides& strides, int64_t group = 1) {
    if (!varies(strides) || group == 1) return insert({size, strides, 1});
    if (size % group != 0) return insert({size, strides, group});
    add_groups(size / group, group, strides);
  }

  bool is_dense(int tensor) const {
    int64_t covered = 1;
    for (int i = 0; i < rank_; covered *= dims_[i++].size) {
      if (dims_[i].strides[tensor] != covered) return false;
    }
    return true;
  }

  bool lay_out(int tensor, QuantLayout& layout) const {
    for (int i = 0; i < rank_; ++i) {
      if (!layout.add_outer(dims_[i].size, {dims_[i].strides[tensor]})) return false;
    }
    return true;
  }

  bool lay_out(QParamMap& map) const {
    int64_t inner = 1;
    for (int i = 0; i < rank_; inner *= dims_[i++].size) {
      const Dim& dim = dims_[i];
      const QParamOffsets strides = qparam_offsets(dim.strides);
      if (dim.ragged_group > 1) {
        map.is_ragged = true;
        map.ragged = {Divider(inner), Divider(dim.size), Divider(dim.ragged_group), strides};
      }
      if (!map.layout.add_outer(dim.size, dim.ragged_group > 1 ? QParamOffsets{} : strides)) {
        return false;
      }
    }
    return true;
  }

  // A reduction needs segments of equal size. If the last group of a dimension is short, this
  // removes those groups from the shape, and returns them as a shape of their own.
  std::optional<QuantShape> split_off_short_groups() {
    const Dim* ragged = dims_;
    while (ragged != dims_ + rank_ && ragged->ragged_group == 1) ++ragged;
    if (ragged == dims_ + rank_) return std::nullopt;

    const auto [size, strides, group] = *ragged;
    QuantShape rest(leader_);
    for (int i = 0; i < rank_; ++i) {
      if (dims_ + i != ragged) rest.insert(dims_[i]);
    }
    *this = rest;
    add_groups(size / group, group, strides);
    rest.add_groups(1, size % group, strides);
    rest.origin_.advance(size / group, between_groups(group, strides));
    return rest;
  }

  bool lay_out(SegmentLayout& layout, DType dtype) const {
    Layout<6, kMaxQuantDims> merged;
    for (int i = 0; i < rank_; ++i) {
      if (!merged.add_outer(dims_[i].size, dims_[i].strides)) return false;
    }
    layout.origin = origin_;
    layout.run = merged.size(0);
    layout.run_strides = merged.strides(0);
    layout.across = varies(layout.run_strides);
    const auto add = [&](int64_t size, const Strides& strides) {
      (varies(strides) ? layout.segment_count : layout.member_count) *= size;
      return varies(strides) ? layout.segments.add_outer(size, strides)
                             : layout.members.add_outer(size, {strides[0], strides[1], strides[2]});
    };

    // A transposed gradient is read one element at a time. So that consecutive pieces share its
    // cache lines, we make its contiguous dimension the next one after the run, and shorten the run
    // where that is possible.
    int crossing = 0;
    for (int dim = 1; dim < merged.rank() && layout.run_strides[SegmentLayout::kGrad] > 1; ++dim) {
      if (merged.strides(dim)[SegmentLayout::kGrad] == 1) crossing = dim;
    }
    if (crossing) {
      add(merged.size(crossing), merged.strides(crossing));
      layout.is_crossed = varies(merged.strides(crossing)) != layout.across;
      const int64_t short_run = kCrossedPacks * kPackBytes / element_bytes(dtype);
      if (!layout.is_crossed && layout.run % short_run == 0) {
        Strides strides{};
        strides.advance(short_run, layout.run_strides);
        add(layout.run / short_run, strides);
        layout.run = short_run;
      }
    }
    for (int dim = 1; dim < merged.rank(); ++dim) {
      if (dim != crossing && !add(merged.size(dim), merged.strides(dim))) return false;
    }
    return true;
  }

 private:
  struct Dim {
    int64_t size;
    Strides strides;
    int64_t ragged_group;  // the group size if that does not divide `size`, and otherwise 1
  };

  // Returns whether a step with these strides leads to another segment.
  static bool varies(const Strides& strides) {
    return strides[SegmentLayout::kScale] || strides[SegmentLayout::kZeroPoint] ||
           strides[SegmentLayout::kResult];
  }

  static Strides between_groups(int64_t group, Strides strides) {
    for (int tensor = 0; tensor < SegmentLayout::kScale; ++tensor) strides[tensor] *= group;
    return strides;
  }

  // Adds one dimension within a group, and one that leads from group to group.
  void add_groups(int64_t groups, int64_t group, const Strides& strides) {
    insert({group, {strides[0], strides[1], strides[2]}, 1});
    insert({groups, between_groups(group, strides), 1});
  }

  void insert(const Dim& dim) {
    if (dim.size == 1) return;
    // The key is stride - 1 as an unsigned number, so that a dimension with stride 0 sorts last.
    const auto place = [&](const Dim& d) { return static_cast<uint64_t>(d.strides[leader_] - 1); };
    int i = rank_++;
    for (; i > 0 && place(dims_[i - 1]) > place(dim); --i) dims_[i] = dims_[i - 1];
    dims_[i] = dim;
  }

  SegmentLayout::Role leader_;
  Strides origin_{};
  int rank_ = 0;
  // Every size is at least 2 and their product fits in 63 bits, so this array cannot overflow.
  Dim dims_[64];
};

}  // namespace torch_ops
