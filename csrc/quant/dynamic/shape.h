// Turns the sizes and strides of a dynamic fake-quantization call into groups.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "quant/dynamic/args.h"

namespace torch_ops {

// Of tensors that are not empty. A layout is missing if it has no room for the dimensions.
class GroupShape {
 public:
  using Strides = GroupLayout::Start;

  // The last dimension comes first.
  void add_outer(int64_t size, const Strides& strides) {
    if (size > 1 || rank_ == 0) dims_[rank_++] = {size, strides};
  }

  // Each run of `members` along the last dimension is a group.
  std::optional<GroupLayout> in_groups(int64_t members) && {
    if (rank_ == 0) add_outer(1, {});
    const Strides steps = dims_[0].strides;
    dims_[0] = {dims_[0].size / members, times(members, steps)};
    int64_t number = 1;
    for (int i = 0; i < rank_; number *= dims_[i++].size) {
      dims_[i].strides[GroupLayout::kNumber] = number;
    }
    sort();
    return lay_out(members, steps, 0);
  }

  // Where all elements share one range, any of them may be a group.
  std::optional<std::vector<GroupLayout>> in_chunks() && {
    constexpr int64_t kChunk = 2048;
    if (rank_ == 0) add_outer(1, {});
    sort();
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

  void sort() {
    std::sort(dims_, dims_ + rank_, [](const Dim& a, const Dim& b) {
      return a.strides[GroupLayout::kWritten] < b.strides[GroupLayout::kWritten];
    });
  }

  std::optional<GroupLayout> lay_out(int64_t members, const Strides& steps, int first_dim) const {
    GroupLayout layout{1, members, steps, {}};
    for (int i = first_dim; i < rank_; ++i) {
      if (!layout.starts.add_outer(dims_[i].size, dims_[i].strides)) return std::nullopt;
      layout.count *= dims_[i].size;
    }
    return layout;
  }

  int rank_ = 0;
  Dim dims_[64];  // all but one have 2 or more indices, and their product fits in 63 bits
};

}  // namespace torch_ops
