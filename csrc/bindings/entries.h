// Generates the two entry points of each native op. Torch's dispatcher calls `boxed`, and the eager
// layer calls `direct` through a function pointer. Both convert their arguments to the same types
// and call the same function, so both get the same checks.
#pragma once

#include <utility>

#include "bindings/operand.h"

namespace torch_ops::bindings {

// Converts one argument to the type that the op takes. It arrives as a `Boxed` from the dispatcher,
// and as an `Argument` from the eager layer. This general form serves numbers.
template <class Number>
struct Parameter {
  using Boxed = Number;
  static Number of(Number number) { return number; }

  static Number of(const Argument& argument) {
    constexpr auto kKind = std::is_same_v<Number, double> ? Argument::Kind::kReal
                           : std::is_same_v<Number, bool> ? Argument::Kind::kBool
                                                          : Argument::Kind::kInteger;
    if (argument.kind != kKind) throw std::logic_error("torch_ops: a number has the wrong type");
    return kKind == Argument::Kind::kReal ? Number(argument.real) : Number(argument.integer);
  }
};

template <>
struct Parameter<Tensor> {
  using Boxed = torch::stable::Tensor;

  static Tensor of(const Boxed& tensor) {
    Tensor view{};
    if (!tensor.defined()) return view;
    const AtenTensorHandle handle = tensor.get();
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(handle, &view.dtype));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(handle, &view.device_type));
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(handle, &view.storage_bytes));
    const Sizes sizes = tensor.sizes();
    view.is_defined = true;
    view.is_contiguous = tensor.is_contiguous();
    view.device_index = tensor.get_device_index();
    view.rank = sizes.size();
    view.numel = tensor.numel();
    view.storage_offset = tensor.storage_offset();
    view.sizes = sizes.data();
    view.strides = tensor.strides().data();
    if (view.numel > 0 && view.storage_bytes > 0) view.data = tensor.const_data_ptr();
    view.handle = handle;
    return view;
  }

  static Tensor of(const Argument& argument) {
    return argument.kind == Argument::Kind::kTensor ? argument.tensor : Tensor{};
  }
};

template <class Value>
struct Parameter<std::optional<Value>> {
  using Boxed = std::optional<typename Parameter<Value>::Boxed>;

  static std::optional<Value> of(const Boxed& boxed) {
    if (!boxed) return {};
    return Parameter<Value>::of(*boxed);
  }

  static std::optional<Value> of(const Argument& argument) {
    if (argument.kind == Argument::Kind::kNone) return {};
    return Parameter<Value>::of(argument);
  }
};

template <auto kOp>
struct Entries;

template <class Result, class... Parameters, Result (*kOp)(Parameters...)>
struct Entries<kOp> {
  static Result boxed(typename Parameter<Parameters>::Boxed... arguments) {
    return kOp(Parameter<Parameters>::of(arguments)...);
  }

  // No exception leaves this function, because the caller may have been built by another compiler.
  // It reports a failure through `error`, whose text lasts until the thread's next failure.
  static int64_t direct(const Argument* arguments, int64_t count, const char** error) {
    try {
      if (count != sizeof...(Parameters)) throw std::logic_error("torch_ops: wrong argument count");
      return call(arguments, std::index_sequence_for<Parameters...>{});
    } catch (const std::exception& refusal) {
      thread_local std::string message;
      message = refusal.what();
      *error = message.c_str();
      return 0;
    }
  }

 private:
  template <size_t... kIndices>
  static int64_t call(const Argument* arguments, std::index_sequence<kIndices...>) {
    if constexpr (std::is_void_v<Result>) {
      kOp(Parameter<Parameters>::of(arguments[kIndices])...);
      return 0;
    } else {
      return kOp(Parameter<Parameters>::of(arguments[kIndices])...);
    }
  }
};

}  // namespace torch_ops::bindings
