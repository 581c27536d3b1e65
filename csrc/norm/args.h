// The arguments of the layer norm and RMS norm kernels, on the CPU and on CUDA, and the helpers
// that dispatch on their dtypes.
//
// The kernels see each tensor as a matrix of `rows` by `width` elements, and normalize each row. A
// row's mean and variance are called its moments.
#pragma once

#include "core/layout.h"
#include "norm/moments.h"

namespace torch_ops {

// A tensor that has the input's shape. `data` is null if the call does not have this tensor.
struct NormTensor {
  void* data;
  DType dtype;

  TORCH_OPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  TORCH_OPS_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }
};

// A launch returns this if no kernel has the requested fusion for the call's layout and dtypes.
// Python then composes the op from plain ones.
constexpr int64_t kNotFused = -1;

// The activation of a gate. torch_ops/_ops/norm/options.py uses the same numbers.
enum class Activation { kNone, kSilu, kSigmoid };

// Describes a weight and a bias that differ between rows, such as one pair for each sample of a
// batch. Each such pair is a set, and there are `count` sets. The first `run` rows use set 0, the
// next `run` rows use set 1, and so on, starting again after the last set.
struct ParameterSets {
  Divider run{1}, count{1};
  // The elements from one set to the next. The parameters' gradients are always contiguous.
  int64_t weight_pitch = 0, bias_pitch = 0;

  TORCH_OPS_HOST_DEVICE bool are_many() const { return count.divisor() > 1; }

  // Returns the set that a row uses.
  TORCH_OPS_HOST_DEVICE int64_t of_row(int64_t row) const {
    return are_many() ? count.divide(run.divide(row).quotient).remainder : 0;
  }

  // Returns the number of the `index`th row that uses `set`. If the set has too few rows for that,
  // the result lies past the last row of the tensor.
  TORCH_OPS_HOST_DEVICE int64_t row_at(int64_t set, int64_t index) const {
    const auto [turn, within] = run.divide(index);
    return (turn * count.divisor() + set) * run.divisor() + within;
  }
};

// The gate of a fused add, which makes the sum input + addend * gate. It broadcasts as a weight
// does. If both the gate and the weight have several sets, the rows use them in the same order.
struct AddendGate {
  const void* data;  // [sets, width], or null if the call has no such gate
  DType dtype;
  int64_t pitch;  // the elements from one set to the next
  // Only one of the two may have several sets. All sets then share the other, and its gradient is
  // summed over them. These say whether that is so for the gate, or for the weight and the bias.
  bool is_shared, affine_is_shared;

  TORCH_OPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

struct RotaryTables;  // see rotary_tables.h

// The arguments that the forward and the backward pass share. A row consists of the `width`
// elements that are normalized together.
struct NormProblem {
  int64_t rows, width;
  double eps;
  double weight_offset;       // added to the weight; zero if there is no weight
  bool centered;              // false for an RMS norm
  DType parameter;            // the dtype of the weight, the bias and their gradients
  const void *weight, *bias;  // [sets, width] or null
  void* mean;                 // [rows] in the compute dtype; null unless centered
  void* variance;             // [rows], biased and without eps
  ParameterSets sets;
  // A gated RMS norm multiplies by activation(gate). With `gate_first`, the input is multiplied
  // before it is normalized. Otherwise the output is multiplied.
  Activation activation;
  bool gate_first;
  AddendGate addend_gate;
  // If this is set, the output of an RMS norm is rotated. It points to the host's memory.
  const RotaryTables* tables;

  TORCH_OPS_HOST_DEVICE bool is_gated() const { return activation != Activation::kNone; }

  // Whether the call needs a fusion that only some layouts have, so that a launch may return
  // kNotFused. An addend without a gate does not count, because it works with every layout.
  bool is_fused() const { return is_gated() || sets.are_many() || addend_gate || tables; }
};

// Holds the normalized input for those columns in which the backward pass cannot recover it from
// the output. See kept_columns.h.
struct KeptColumns {
  int32_t* slots;  // [width]: each column's index in a row of `values`, or -1 if it is not kept
  void* values;    // [rows, capacity], in the output's dtype
  int64_t capacity;

  // Returns a kept value. If the column did not fit into `capacity`, the result is NaN.
  template <class Out>
  TORCH_OPS_HOST_DEVICE Compute<Out> at(int64_t row, int32_t slot) const {
    return slot < capacity ? widen(static_cast<const Out*>(values)[row * capacity + slot]) : NAN;
  }
};

template <class Real>
TORCH_OPS_HOST_DEVICE void save_moments(const NormProblem& problem, int64_t offset,
                                        Moments<Real> moments) {
  if (problem.mean) static_cast<Real*>(problem.mean)[offset] = moments.mean;
  if (problem.variance) static_cast<Real*>(problem.variance)[offset] = moments.variance;
}

template <class Real>
TORCH_OPS_HOST_DEVICE Moments<Real> saved_moments(const NormProblem& problem, int64_t offset) {
  return {problem.mean ? static_cast<const Real*>(problem.mean)[offset] : 0, 0,
          static_cast<const Real*>(problem.variance)[offset]};
}

// The arguments of a forward pass. In the enum, the tensors from kFirstWritten on are written, and
// those before it are read.
//
// With an addend, the pass normalizes summed = input + addend, rounded to the input's dtype, and
// writes that sum too. The addend has the input's dtype, or a 16-bit dtype if the input is float32.
// A gated norm has no addend, so its gate uses that entry. The gate has the input's dtype.
// A rotated norm has no addend either, so the layout has its tables' strides at `kCos` and `kSin`.
struct NormForward : NormProblem {
  enum {
    kInput,
    kAddend,
    kOutput,
    kSummed,
    kTensors,
    kFirstWritten = kOutput,
    kGate = kAddend,
    kCos = kAddend,
    kSin = kSummed
  };

  // If true, `mean` and `variance` are inputs. Otherwise the pass writes those that are not null.
  bool moments_given;
  NormTensor tensors[kTensors];
};

// The parameters whose gradients are sums over rows. Every norm has the first kParameterKinds of
// them, and only a fused add with a gate has the last.
enum ParameterKind { kWeight, kBias, kParameterKinds, kAddendGate = kParameterKinds };

// Where the gradient of one kind of parameter goes. `data` is null if it is not wanted.
struct ParameterGradient {
  void* data;
  DType dtype;
  bool is_shared;  // whether it is one row for all sets, instead of one row for each
};

// The arguments of a backward pass. `kInput` is the tensor that was normalized, which is the sum if
// the forward pass had an addend.
//
// `kGradSummed` is the gradient that reaches that sum from its other uses, and the pass adds it to
// `kGradInput`. `kGradAddend` receives a 16-bit copy of a float32 `kGradInput`. A gated norm has
// neither of the two, so its gate and the gate's gradient use their entries. In the layout of a
// rotated norm, the tables' strides do.
//
// With an `addend_gate`, `kGradAddend` receives `kGradInput` times the gate, in the addend's dtype.
struct NormBackward : NormProblem {
  enum {
    kInput,
    kGradOutput,
    kGradSummed,
    kGradInput,
    kGradAddend,
    kTensors,
    kFirstWritten = kGradInput,
    kGate = kGradSummed,
    kGradGate = kGradAddend,
    kCos = kGradSummed,
    kSin = kGradAddend
  };

  NormTensor tensors[kTensors];
  void *grad_weight, *grad_bias;  // [sets, width] or null
  // If `kept.slots` is set, the pass works from the norm's output, which `kInput` then holds. In
  // that case `kGradInput` may be float32 although `kInput` has 16 bits.
  KeptColumns kept;
  // The gradient of `addend_gate` needs the addend of the forward pass. That has the dtype of
  // `kGradAddend`, adjacent columns, and `addend_pitch` elements from one row to the next.
  void* grad_addend_gate;  // [sets, width] or null
  const void* addend;
  int64_t addend_pitch;

  bool is_from_output() const { return kept.slots; }
  bool is_fused() const { return NormProblem::is_fused() || is_from_output(); }
  TORCH_OPS_HOST_DEVICE bool wants_parameter_grads() const {
    return grad_weight || grad_bias || grad_addend_gate;
  }

  // Returns how many kinds of parameters the pass keeps sums for.
  int parameter_kinds() const { return addend_gate ? kParameterKinds + 1 : kParameterKinds; }

  ParameterGradient gradient(int kind) const {
    if (kind == kAddendGate) return {grad_addend_gate, addend_gate.dtype, addend_gate.is_shared};
    return {kind == kWeight ? grad_weight : grad_bias, parameter, addend_gate.affine_is_shared};
  }
};

// The strides of `Args::tensors`. An element's offset is the sum of its row's offset and its
// column's offset. Absent tensors have strides of zero.
template <class Args>
struct NormLayout {
  static constexpr int kMaxDims = 25;  // as in torch's own CUDA kernels
  // `collapse` in layout.h may reorder the rows, so `rows` has one more entry, at this index. It
  // gives a row's offset in `mean` and `variance`.
  static constexpr int kMoments = Args::kTensors;

  Layout<Args::kTensors + 1, kMaxDims> rows;
  Layout<Args::kTensors, kMaxDims> columns;
};

// Returns whether there are kernels for this pair of dtypes. The other pairs are rare, and Python
// casts the tensors for them.
constexpr bool has_norm_kernel(DType input, DType output) {
  return input == output || (is_16_bit_float(input) && output == DType::kFloat32) ||
         (input == DType::kFloat32 && is_16_bit_float(output));
}

// Calls `body(T{})`, where T is the C++ type of `dtype`. Only the types that `has_norm_kernel`
// accepts together with an input of type `In` are instantiated, and `dtype` must be one of them.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `body` may be a host lambda
#endif
template <class In, class Body>
TORCH_OPS_HOST_DEVICE auto dispatch_beside(DType dtype, Body&& body) {
  if constexpr (sizeof(In) == 8) {
    return body(double{});
  } else if (dtype == DType::kFloat32) {
    return body(float{});
  } else if constexpr (sizeof(In) == 2) {
    return body(In{});
  } else if (dtype == DType::kFloat16) {
    return body(Half{});
  } else {
    return body(BFloat16{});
  }
}

// Reads one element of a weight or a bias whose dtype is only known at run time.
template <class Real>
TORCH_OPS_HOST_DEVICE Real parameter_at(const void* parameter, DType dtype, int64_t index) {
  return dispatch_beside<Real>(dtype, [&](auto type) -> Real {
    return widen(static_cast<const decltype(type)*>(parameter)[index]);
  });
}

// Calls `body(T{})` with the type of an addend, which is never wider than the input.
template <class In, class Body>
TORCH_OPS_HOST_DEVICE void dispatch_addend(DType dtype, Body&& body) {
  if constexpr (std::is_same_v<In, float>) {
    dispatch_beside<In>(dtype, body);
  } else {
    body(In{});
  }
}

// Calls `write(T{}, tensor)` for each tensor that receives the input's gradient: `kGradInput`, and
// its 16-bit copy `kGradAddend` if there is one. T is that tensor's element type.
template <class In, class Write>
TORCH_OPS_HOST_DEVICE void for_each_input_gradient(const NormBackward& args, Write&& write) {
  if (!args.tensors[NormBackward::kGradInput]) return;
  write(In{}, std::integral_constant<int, NormBackward::kGradInput>{});
  if constexpr (std::is_same_v<In, float>) {
    constexpr std::integral_constant<int, NormBackward::kGradAddend> kCopy;
    const NormTensor& copy = args.tensors[kCopy];
    if (copy) copy.dtype == DType::kFloat16 ? write(Half{}, kCopy) : write(BFloat16{}, kCopy);
  }
}

// Calls `body(In{}, Other{})` with the types of the input and of the tensor `other`.
template <class Args, class Body>
auto dispatch_norm(const Args& args, int other, Body&& body) {
  return dispatch_floating(args.tensors[Args::kInput].dtype, [&](auto in) {
    const auto with_other = [&](auto type) { return body(in, type); };
    return dispatch_beside<decltype(in)>(args.tensors[other].dtype, with_other);
  });
}

// Calls `body(In{}, Other{}, Parameter{})`, where the third type is that of the weight and the
// bias. One call never mixes fp16 with bf16, so those combinations are not instantiated.
template <class Args, class Body>
auto dispatch_norm_with_parameter(const Args& args, int other, Body&& body) {
  return dispatch_norm(args, other, [&](auto in, auto type) {
    using Narrowest = std::conditional_t<sizeof(type) < sizeof(in), decltype(type), decltype(in)>;
    const auto with_parameter = [&](auto parameter) { return body(in, type, parameter); };
    return dispatch_beside<Narrowest>(args.parameter, with_parameter);
  });
}

}  // namespace torch_ops
