// The tables of a rotary position embedding (RoPE) that is fused with an RMS norm.
//
// A row of the norm consists of one head or of several. The first `rotated` columns of each head
// are rotated in pairs, as elementwise/rotation.inl describes, and the others pass unchanged.
#pragma once

#include "norm/args.h"

namespace torch_ops {

// The strides of the two tables from one row of the norm to the next are in its NormLayout.
struct RotaryTables {
  struct Table {
    const void* data;
    int64_t head_stride, stride;  // from one head of a row to the next, and from entry to entry
  };

  Table cos, sin;
  DType dtype;
  int64_t head_width, rotated;
  bool interleaved;  // whether a pair is the columns (2i, 2i + 1) instead of (i, i + rotated / 2)
  bool per_pair;     // whether the tables have an entry for each pair instead of for each column
};

}  // namespace torch_ops
