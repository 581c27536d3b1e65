// Collapses the dimensions of a norm's tensors into rows and columns, merging dimensions wherever
// the strides allow.
#pragma once

#include <algorithm>
#include <vector>

#include "norm/args.h"

namespace torch_ops {

// The tensors' common shape, of which the dimensions [first, first + count) are normalized.
struct NormShape {
  const int64_t* sizes;
  int rank, first, count;

  bool is_normalized(int dim) const { return dim >= first && dim < first + count; }
};

// Fills in `layout` from the tensors' shape and strides. `strides[tensor]` is null for an absent
// tensor, and no size may be zero. Returns false if too many dimensions remain after merging.
template <class Args>
bool collapse(const NormShape& shape, const int64_t* const (&strides)[Args::kTensors],
              NormLayout<Args>& layout) {
  const auto strides_of = [&](int dim, auto all) {
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      all[tensor] = strides[tensor] ? strides[tensor][dim] : 0;
    }
    return all;
  };
  for (int dim = shape.first + shape.count - 1; dim >= shape.first; --dim) {
    if (!layout.columns.add_outer(shape.sizes[dim], strides_of(dim, Offsets<Args::kTensors>{}))) {
      return false;
    }
  }

  using RowStrides = Offsets<Args::kTensors + 1>;
  const auto for_each_row_dim = [&](auto visit) {
    int64_t inner_rows = 1;
    for (int dim = shape.rank - 1; dim >= 0; --dim) {
      if (shape.is_normalized(dim)) continue;
      RowStrides all = strides_of(dim, RowStrides{});
      all[layout.kMoments] = inner_rows;
      visit(shape.sizes[dim], all);
      inner_rows *= shape.sizes[dim];
    }
  };
  bool fits = true;
  const auto add = [&](int64_t size, const RowStrides& all) {
    fits = fits && layout.rows.add_outer(size, all);
  };

  // If the elements of a row are not adjacent in some tensor, the kernels must process together the
  // rows that are neighbours in that tensor's memory. The first such tensor is the leader, and the
  // dimensions of the rows are sorted by its strides.
  int leader = 0;
  while (leader < Args::kTensors && layout.columns.strides(0)[leader] <= 1) ++leader;
  if (leader == Args::kTensors) {
    for_each_row_dim(add);
    return fits;
  }
  std::vector<std::pair<int64_t, RowStrides>> dims;
  for_each_row_dim([&](int64_t size, const RowStrides& all) { dims.emplace_back(size, all); });
  std::stable_sort(dims.begin(), dims.end(), [&](const auto& a, const auto& b) {
    const auto key = [&](int64_t stride) { return stride == 0 ? INT64_MAX : stride; };
    return key(a.second[leader]) < key(b.second[leader]);
  });
  for (const auto& [size, all] : dims) add(size, all);
  return fits;
}

}  // namespace torch_ops
