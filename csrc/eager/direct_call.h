// How the eager layer calls a native op without the dispatcher. The bindings compile this file too,
// perhaps with another compiler and for another torch, so it holds plain data alone.
#pragma once

#include <cstdint>

namespace torch_ops {

// All that a native op asks of a tensor, which must outlive it.
struct TensorView {
  bool is_defined, is_contiguous;
  int32_t dtype, device_type, device_index;  // in torch's numbers
  int64_t rank, numel, storage_offset, storage_bytes;
  const int64_t *sizes, *strides;
  const void* data;
  void* handle;  // of the stable ABI, if the tensor may be copy-on-write
};

struct Argument {
  enum class Kind : int32_t { kNone, kTensor, kInteger, kReal, kBool } kind;
  union {
    TensorView tensor;
    int64_t integer;  // or a bool
    double real;
  };
};

// Takes the arguments of the op's schema, and returns its result or 0. If the op refuses them, it
// sets `error` to a text that lasts until the thread's next refusal.
using DirectOp = int64_t (*)(const Argument* arguments, int64_t count, const char** error);

// The type of each library's `torch_ops_find_op`.
using FindOp = DirectOp (*)(const char* name);

}  // namespace torch_ops
