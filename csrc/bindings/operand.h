// Defines `Operand`, which wraps a tensor argument of a native op and checks it. The kernels trust
// their arguments, so every tensor must pass these checks before it reaches one.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "core/index.h"
#include "eager/direct_call.h"

namespace torch_ops::bindings {

using Tensor = TensorView;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Throws std::runtime_error with the op's name, followed by all the `parts`.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const char* op, const Parts&... parts) {
  std::ostringstream message;
  message << "torch_ops." << op << ": ";
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

inline std::string describe(Sizes sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

// Returns the enumerator in `known` that has this number, or throws. `name` is the argument's name
// for the error message.
template <class Enum>
Enum enumerator(const char* op, const char* name, int64_t number,
                std::initializer_list<Enum> known) {
  for (Enum candidate : known) {
    if (static_cast<int64_t>(candidate) == number) return candidate;
  }
  fail(op, name, " ", number, " is unknown");
}

struct DTypeEntry {
  DType dtype;
  int32_t code;  // torch's number for the dtype
  int bytes;
  const char* name;
};

inline const DTypeEntry kDTypes[] = {
    {DType::kFloat16, aoti_torch_dtype_float16(), 2, "torch.float16"},
    {DType::kBFloat16, aoti_torch_dtype_bfloat16(), 2, "torch.bfloat16"},
    {DType::kFloat32, aoti_torch_dtype_float32(), 4, "torch.float32"},
    {DType::kFloat64, aoti_torch_dtype_float64(), 8, "torch.float64"},
    {DType::kUInt8, aoti_torch_dtype_uint8(), 1, "torch.uint8"},
    {DType::kInt8, aoti_torch_dtype_int8(), 1, "torch.int8"},
    {DType::kInt16, aoti_torch_dtype_int16(), 2, "torch.int16"},
    {DType::kInt32, aoti_torch_dtype_int32(), 4, "torch.int32"},
    {DType::kInt64, aoti_torch_dtype_int64(), 8, "torch.int64"},
};

inline const char* describe(DType dtype) {
  const auto matches = [&](const DTypeEntry& entry) { return entry.dtype == dtype; };
  return std::find_if(std::begin(kDTypes), std::end(kDTypes), matches)->name;
}

// A tensor argument, with the names of the op and of the argument for error messages. Each check
// throws or returns the operand, so checks can be chained. An optional tensor that is absent has a
// null `data`, and passes every check. The tensor must outlive the operand.
class Operand {
 public:
  Operand(const char* op, const char* name, const OptionalTensor& tensor) : op_(op), name_(name) {
    if (tensor && tensor->is_defined) read(*tensor);
  }

  Operand(const char* op, const char* name, const Tensor& tensor) : op_(op), name_(name) {
    if (!tensor.is_defined) reject("must be a tensor, got None");
    read(tensor);
  }

  explicit operator bool() const { return tensor_ != nullptr; }

  const char* op() const { return op_; }

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int32_t element_bytes = 0, device_type = 0, device_index = 0;
  int64_t numel = 0;
  Sizes sizes, strides;

  template <class... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    fail(op_, name_, " ", parts...);
  }

  const Operand& floating() const {
    if (*this && !is_floating(dtype)) {
      reject("must be float16, bfloat16, float32 or float64, got ", describe(dtype));
    }
    return *this;
  }

  const Operand& has_dtype(DType expected) const {
    if (*this && dtype != expected) {
      reject("must have dtype ", describe(expected), ", got ", describe(dtype));
    }
    return *this;
  }

  const Operand& has_shape(Sizes expected) const {
    if (*this && !sizes.equals(expected)) {
      reject("must have shape ", describe(expected), ", got ", describe(sizes));
    }
    return *this;
  }

  const Operand& contiguous() const {
    if (*this && !tensor_->is_contiguous) reject("must be contiguous");
    return *this;
  }

  // Checks that no two elements share an address.
  const Operand& without_shared_elements() const {
    if (!*this || numel == 0 || tensor_->is_contiguous) return *this;
    if (!has_nested_strides(1, 0)) reject("overlaps itself in memory");
    return *this;
  }

  // Returns whether the two operands are views of one form that share no element, although their
  // address ranges may overlap. The halves of a tensor's last dimension are such a pair.
  bool interleaves_with(const Operand& other) const {
    if (!data || !other.data || !has_same_form(other)) return false;
    const uintptr_t distance = std::max(begin(), other.begin()) - std::min(begin(), other.begin());
    return distance % element_bytes == 0 && has_nested_strides(2, distance / element_bytes);
  }

  const Operand& pack_aligned() const {
    if (!is_pack_aligned(data)) reject("must be aligned to ", kPackBytes, " bytes");
    return *this;
  }

  // Checks that the operand is on the same device as `other`.
  const Operand& beside(const Operand& other) const {
    if (*this && (device_type != other.device_type || device_index != other.device_index)) {
      reject("is on ", device_name(), ", but ", other.name_, " is on ", other.device_name());
    }
    return *this;
  }

  // Allows this output to be exactly the same view as `input`, for kernels that read each element
  // before they write it. A partial overlap is still refused.
  void may_replace(const Operand& input) { replaceable_ = &input; }

  // Checks that the address ranges of the two operands do not overlap.
  const Operand& apart_from(const Operand& other) const {
    if (this == &other || (replaceable_ == &other && is_same_view(other))) return *this;
    if (begin() < other.end() && other.begin() < end() && numel && other.numel) {
      reject("overlaps ", other.name_, " in memory");
    }
    return *this;
  }

  // Gives a copy-on-write tensor memory of its own, and updates `data`.
  void prepare_for_writing() {
    if (!*this || !tensor_->handle) return;
    const auto handle = static_cast<AtenTensorHandle>(tensor_->handle);
    TORCH_ERROR_CODE_CHECK(torch_get_mutable_data_ptr(handle, &data));
  }

 private:
  void read(const Tensor& tensor) {
    tensor_ = &tensor;
    const DTypeEntry* entry = std::begin(kDTypes);
    while (entry != std::end(kDTypes) && entry->code != tensor.dtype) ++entry;
    if (entry == std::end(kDTypes)) reject("has a boolean, complex or otherwise unsupported dtype");
    dtype = entry->dtype;
    element_bytes = entry->bytes;
    device_type = tensor.device_type;
    device_index = tensor.device_index;
    numel = tensor.numel;
    sizes = Sizes(tensor.sizes, tensor.rank);
    strides = Sizes(tensor.strides, tensor.rank);
    if (numel == 0) return;

    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    span_bytes_ = (last + 1) * entry->bytes;
    // Sharded training frees a parameter by resizing its storage to zero bytes, while the tensor
    // keeps its shape.
    if (tensor.storage_offset * entry->bytes + span_bytes_ > tensor.storage_bytes) {
      reject("reaches past the end of its storage, which has ", tensor.storage_bytes, " bytes");
    }
    data = const_cast<void*>(tensor.data);
    if (!data) reject("has no memory behind it");
  }

  // Returns whether each stride exceeds the span of all dimensions with smaller strides, for the
  // operand's dimensions and an extra one. No two elements then share an address. The rule is
  // stricter than necessary, and refuses some interleaved layouts.
  bool has_nested_strides(int64_t extra_size, int64_t extra_stride) const {
    const size_t rank = sizes.size();
    const auto size = [&](size_t dim) { return dim < rank ? sizes[dim] : extra_size; };
    const auto stride = [&](size_t dim) { return dim < rank ? strides[dim] : extra_stride; };
    for (size_t dim = 0; dim <= rank; ++dim) {
      int64_t inner_span = 0;
      for (size_t other = 0; other <= rank; ++other) {
        if (other != dim && stride(other) <= stride(dim))
          inner_span += (size(other) - 1) * stride(other);
      }
      if (size(dim) > 1 && stride(dim) <= inner_span) return false;
    }
    return true;
  }

  bool is_same_view(const Operand& other) const {
    return data == other.data && has_same_form(other);
  }

  // Returns whether the two operands have the same dtype, shape and strides.
  bool has_same_form(const Operand& other) const {
    if (dtype != other.dtype || !sizes.equals(other.sizes)) return false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] > 1 && strides[dim] != other.strides[dim]) return false;
    }
    return true;
  }

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
  uintptr_t end() const { return begin() + span_bytes_; }

  std::string device_name() const {
    if (device_type == aoti_torch_device_type_cpu()) return "cpu";
    if (device_type == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device_index);
    return "a device that is neither cpu nor cuda";
  }

  const char* op_;
  const char* name_;
  const Tensor* tensor_ = nullptr;
  const Operand* replaceable_ = nullptr;
  int64_t span_bytes_ = 0;
};

// Checks that all operands are on the first input's device, and that no output overlaps another
// operand. It also prepares the outputs for writing.
inline void check_placement(std::initializer_list<const Operand*> inputs,
                            std::initializer_list<Operand*> outputs) {
  const Operand& first = **inputs.begin();
  for (const Operand* input : inputs) input->beside(first);
  for (Operand* output : outputs) {
    output->beside(first);
    output->prepare_for_writing();
  }
  for (const Operand* output : outputs) {
    for (const Operand* input : inputs) output->apart_from(*input);
    for (const Operand* other : outputs) output->apart_from(*other);
  }
}

}  // namespace torch_ops::bindings
