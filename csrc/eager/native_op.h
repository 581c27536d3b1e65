// Calls the native ops through the dispatcher, so that they check their operands and profilers see
// them, as they do in a call from Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "arguments.h"

namespace torch_ops::eager {

inline Tensor new_empty(const Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::empty(sizes, at::TensorOptions(like.device()).dtype(dtype));
}

// As `torch.empty_like`, which dispatches twice.
inline Tensor empty_like(const Tensor& like, at::ScalarType dtype) {
  const auto options = at::TensorOptions(like.device()).dtype(dtype);
  if (!like.is_non_overlapping_and_dense()) return at::empty_like(like, options);
  return at::empty_strided(like.sizes(), like.strides(), options);
}

// In a forward pass a refusal declines the call, so that Python words the error.
enum class OnRefusal { kDecline, kThrow };

class NativeOp {
 public:
  NativeOp(const char* name, OnRefusal on_refusal)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")),
        on_refusal_(on_refusal) {}

  // An argument may be a list of values. Returns the size of the workspace that the op lacks, or 0.
  template <class... Arguments>
  int64_t operator()(const Arguments&... arguments) const {
    Values stack;
    stack.reserve(24);
    (push(stack, arguments), ...);
    try {
      handle_.callBoxed(stack);
    } catch (const std::runtime_error&) {
      require(on_refusal_ == OnRefusal::kThrow);
      throw;
    }
    return stack.empty() ? 0 : stack.back().toInt();
  }

  // Appends a workspace of `size` numbers for `input`, and tries again while that is too small.
  template <class... Arguments>
  void with_workspace(const Tensor& input, int64_t size, const Arguments&... arguments) const {
    do {
      const auto dtype = compute_dtype(input.scalar_type());
      size = (*this)(arguments..., size > 0 ? new_empty(input, size, dtype) : Tensor());
    } while (size > 0);
  }

 private:
  template <class Argument>
  static void push(Values& stack, const Argument& argument) {
    if constexpr (std::is_same_v<Argument, Tensor>) {
      stack.push_back(optional(argument));
    } else if constexpr (std::is_convertible_v<Argument, c10::ArrayRef<IValue>> &&
                         !std::is_same_v<Argument, IValue>) {
      stack.insert(stack.end(), argument.begin(), argument.end());
    } else {
      stack.emplace_back(argument);
    }
  }

  c10::OperatorHandle handle_;
  OnRefusal on_refusal_;
};

// As `for_reduction` in torch_ops/_core/workspace.py.
inline int64_t reduction_workspace(const Tensor& input, int64_t scales) {
  return input.is_cuda() ? 2 * scales + setup.spare_workspace : 0;
}

}  // namespace torch_ops::eager
