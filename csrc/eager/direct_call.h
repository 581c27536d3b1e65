// The interface through which the eager layer calls a native op without torch's dispatcher. The
// bindings compile this file too, perhaps with another compiler and for another version of torch,
// so it may only use plain data.
#pragma once

#include <cstdint>

namespace torch_ops {

// Everything that a native op reads from a tensor. The tensor must outlive the view.
struct TensorView {
  bool is_defined, is_contiguous;
  int32_t dtype, device_type, device_index;  // the values of torch's enums, and the index
  int64_t rank, numel, storage_offset, storage_bytes;
  const int64_t *sizes, *strides;
  const void* data;
  void* handle;  // the stable ABI's handle, if the tensor may be copy-on-write
};

struct Argument {
  enum class Kind : int32_t { kNone, kTensor, kInteger, kReal, kBool } kind;
  union {
    TensorView tensor;
    int64_t integer;  // also holds a bool
    double real;
  };
};

// Takes the arguments of the op's schema, and returns the op's result, or 0 if it has none. If the
// op refuses the arguments, it points `error` to a message that is valid until the thread's next
// refusal.
using DirectOp = int64_t (*)(const Argument* arguments, int64_t count, const char** error);

// The type of each library's `torch_ops_find_op`.
using FindOp = DirectOp (*)(const char* name);

}  // namespace torch_ops
