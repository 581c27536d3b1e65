// Allocates results and calls the native ops. Those check their operands, as in a call from Python.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>

#include "arguments.h"

namespace torch_ops::eager {

inline Tensor new_empty(const Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::empty(sizes, at::TensorOptions(like.device()).dtype(dtype));
}

// Gives the result of `at::empty_like`, but for a dense tensor with one dispatch instead of two.
inline Tensor empty_like(const Tensor& like, at::ScalarType dtype) {
  const auto options = at::TensorOptions(like.device()).dtype(dtype);
  if (!like.is_non_overlapping_and_dense()) return at::empty_like(like, options);
  return at::empty_strided(like.sizes(), like.strides(), options);
}

// What happens when a native op refuses its operands. A forward pass declines the call, so that
// Python can raise an error that names the caller's own argument.
enum class OnRefusal { kDecline, kThrow };

class NativeOp {
 public:
  NativeOp(const char* name, OnRefusal on_refusal)
      : name_(std::string("torch_ops::") + name),
        on_cpu_(setup.find_cpu_op(name)),
        on_cuda_(setup.find_cuda_op ? setup.find_cuda_op(name) : nullptr),
        on_refusal_(on_refusal) {}

  // Takes the arguments in the order of the op's schema. A list of values, such as the fields of an
  // options record, counts as that many arguments. No tensor that the op writes may be
  // copy-on-write. Returns 0 if the op ran, the size of the workspace that it needs if that was too
  // small, or -1 if it has no fused kernel for this layout.
  template <class... Rest>
  int64_t operator()(const Tensor& first, const Rest&... rest) const {
    Stack stack;
    push(stack, first);
    (push(stack, rest), ...);
    return call(first.is_cuda() ? on_cuda_ : on_cpu_, stack);
  }

  // Calls the op with a workspace of `size` numbers as its last argument, and again with a larger
  // one for as long as it asks for that. `input` gives the workspace its device and its precision.
  template <class... Operands>
  void with_workspace(const Tensor& input, int64_t size, const Operands&... operands) const {
    do {
      const auto dtype = compute_dtype(input.scalar_type());
      size = (*this)(operands..., size > 0 ? new_empty(input, size, dtype) : Tensor());
    } while (size > 0);
    require(size == 0);  // Without a fused kernel, Python composes the call from other ops.
  }

 private:
  static constexpr int kMostArguments = 24;
  using Stack = c10::SmallVector<IValue, kMostArguments>;

  static void push(Stack& stack, const Tensor& tensor) { stack.push_back(optional(tensor)); }
  static void push(Stack& stack, const IValue& value) { stack.push_back(value); }

  template <class List, class = typename List::const_iterator>
  static void push(Stack& stack, const List& list) {
    stack.append(list.begin(), list.end());
  }

  static Argument argument_of(const IValue& value) {
    using Kind = Argument::Kind;
    Argument argument;
    argument.kind = Kind::kNone;
    if (value.isTensor()) {
      const c10::TensorImpl& tensor = *value.toTensor().unsafeGetTensorImpl();
      argument.kind = Kind::kTensor;
      argument.tensor = {true,
                         tensor.is_contiguous(),
                         int32_t(tensor.dtype().toScalarType()),
                         int32_t(tensor.device().type()),
                         tensor.device().index(),
                         tensor.dim(),
                         tensor.numel(),
                         tensor.storage_offset(),
                         int64_t(tensor.storage().nbytes()),
                         tensor.sizes().data(),
                         tensor.strides().data(),
                         tensor.data(),
                         nullptr};
    } else if (value.isDouble()) {
      argument.kind = Kind::kReal;
      argument.real = value.toDouble();
    } else if (!value.isNone()) {
      argument.kind = value.isBool() ? Kind::kBool : Kind::kInteger;
      argument.integer = value.isBool() ? value.toBool() : value.toInt();
    }
    return argument;
  }

  int64_t call(DirectOp op, const Stack& values) const {
    TORCH_CHECK(op, name_, " has no kernel for this device");
    RECORD_FUNCTION(name_.c_str(), c10::ArrayRef<const IValue>(values.data(), values.size()));
    c10::SmallVector<Argument, kMostArguments> arguments;
    for (const IValue& value : values) arguments.push_back(argument_of(value));
    const char* error = nullptr;
    const int64_t result = op(arguments.data(), arguments.size(), &error);
    if (!error) return result;
    require(on_refusal_ == OnRefusal::kThrow);
    throw std::runtime_error(error);
  }

  std::string name_;
  DirectOp on_cpu_, on_cuda_;
  OnRefusal on_refusal_;
};

// The first guess at a reduction's workspace, as `for_reduction` in torch_ops/_core/workspace.py
// makes it.
inline int64_t reduction_workspace(const Tensor& input, int64_t scales) {
  return input.is_cuda() ? 2 * scales + setup.spare_workspace : 0;
}

}  // namespace torch_ops::eager
