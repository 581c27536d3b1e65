// Collapses the dimensions of a norm's tensors into rows and columns, merging dimensions wherever
// the strides allow.
#pragma once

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
//
// The rows keep their order where the kernels allow that, unless `follows` names a tensor. They are
// then sorted in the order of that tensor's memory.
template <class Args>
bool collapse(const NormShape& shape, const int64_t* const (&strides)[Args::kTensors],
              NormLayout<Args>& layout, int follows = Args::kTensors) {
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
  if (leader == Args::kTensors) leader = follows;
  if (leader == Args::kTensors) {
    for_each_row_dim(add);
    return fits;
  }
  // An insertion sort in a fixed array allocates nothing. Each dimension that it keeps at least
  // doubles the number of elements, so there are fewer than 64.
  struct {
    int64_t size, key;
    RowStrides all;
  } dims[64];
  int count = 0;
  for_each_row_dim([&](int64_t size, const RowStrides& all) {
    if (size == 1) return;
    const int64_t key = all[leader] == 0 ? INT64_MAX : all[leader];
    int place = count++;
    for (; place > 0 && dims[place - 1].key > key; --place) dims[place] = dims[place - 1];
    dims[place] = {size, key, all};
  });
  for (int dim = 0; dim < count; ++dim) add(dims[dim].size, dims[dim].all);
  return fits;
}

}  // namespace torch_ops
