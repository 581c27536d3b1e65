// What the norm kernels of every device are handed.
#pragma once

#include "core/layout.h"
#include "norm/moments.h"

namespace torch_ops {

// A tensor of the input's shape. An absent one has no data.
struct NormTensor {
  void* data;
  DType dtype;

  TORCH_OPS_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  template <class T>
  TORCH_OPS_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }
};

// What a launch returns for a fusion that no kernel has for this layout. Python then composes it.
constexpr int64_t kNotFused = -1;

// torch_ops/_ops/norm/options.py has the same numbers.
enum class Activation { kNone, kSilu, kSigmoid };

// Parameters that broadcast: rows take `count` sets of them in turn, `run` rows at a time.
struct ParameterSets {
  Divider run{1}, count{1};
  int64_t weight_pitch = 0, bias_pitch = 0;  // between sets; their gradients have no gaps

  TORCH_OPS_HOST_DEVICE bool are_many() const { return count.divisor() > 1; }

  TORCH_OPS_HOST_DEVICE int64_t of_row(int64_t row) const {
    return are_many() ? count.divide(run.divide(row).quotient).remainder : 0;
  }

  // The row that is the set's `index`th. Past its last, that lies past all rows.
  TORCH_OPS_HOST_DEVICE int64_t row_at(int64_t set, int64_t index) const {
    const auto [turn, within] = run.divide(index);
    return (turn * count.divisor() + set) * run.divisor() + within;
  }
};

// A row is the elements that are normalized together.
struct NormProblem {
  int64_t rows, width;
  double eps;
  double weight_offset;       // added to the weight; zero without one
  bool centered;              // false for an RMS norm
  DType parameter;            // of the weight, the bias and their gradients
  const void *weight, *bias;  // [sets, width] or null
  void* mean;                 // [rows] in the compute dtype; null unless centered
  void* variance;             // [rows], biased and without eps
  ParameterSets sets;
  // Of a gate, which multiplies an RMS norm's output or, if it comes first, its input.
  Activation activation;
  bool gate_first;

  TORCH_OPS_HOST_DEVICE bool is_gated() const { return activation != Activation::kNone; }
};

// The normalized input, in the columns where the output does not tell it. See kept_columns.h.
struct KeptColumns {
  int32_t* slots;  // [width]: each column's place in `values`, or -1
  void* values;    // [rows, capacity], in the output's dtype
  int64_t capacity;

  // A column that found no room has no value.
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

// With an addend, it normalizes summed = input + addend, rounded to the input's dtype. The addend
// has that dtype too, or 16 bits beside float32. A gate, in the input's dtype, takes its place.
struct NormForward : NormProblem {
  enum { kInput, kAddend, kOutput, kSummed, kTensors, kFirstWritten = kOutput, kGate = kAddend };

  // Whether `mean` and `variance` are read. Otherwise they are written, unless null.
  bool moments_given;
  NormTensor tensors[kTensors];

  bool is_fused() const { return is_gated() || sets.are_many(); }
};

// The input is what was normalized. The gradient that reaches it directly, `kGradSummed`, is added
// to `kGradInput`; `kGradAddend` is a 16-bit copy of a float32 `kGradInput`. A gate and its
// gradient take the places of those two.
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
    kGradGate = kGradAddend
  };

  NormTensor tensors[kTensors];
  void *grad_weight, *grad_bias;  // [sets, width] or null
  // With its slots, `kInput` is the norm's output, and `kGradInput` may be float32 beside 16 bits.
  KeptColumns kept;

  bool is_from_output() const { return kept.slots; }
  bool is_fused() const { return is_gated() || sets.are_many() || is_from_output(); }
  TORCH_OPS_HOST_DEVICE bool wants_parameter_grads() const { return grad_weight || grad_bias; }
};

// Where the elements of `Args::tensors` lie. Absent tensors have strides of zero.
template <class Args>
struct NormLayout {
  static constexpr int kMaxDims = 25;  // as in torch's own CUDA kernels
  // Rows may be visited in any order, so `mean` and `variance` have offsets too.
  static constexpr int kMoments = Args::kTensors;

  Layout<Args::kTensors + 1, kMaxDims> rows;
  Layout<Args::kTensors, kMaxDims> columns;
};

// The dtype pairs that have kernels. Python casts for the others, which are rare.
constexpr bool has_norm_kernel(DType input, DType output) {
  return input == output || (is_16_bit_float(input) && output == DType::kFloat32) ||
         (input == DType::kFloat32 && is_16_bit_float(output));
}

// Calls `body(T{})` with the type of a tensor that `has_norm_kernel` accepts beside an input `In`.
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

// Calls `write(T{}, tensor)` for each tensor that takes the input's gradient.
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

// Calls `body(In{}, Other{}, Parameter{})`. A problem never mixes the two 16-bit types.
template <class Args, class Body>
auto dispatch_norm_with_parameter(const Args& args, int other, Body&& body) {
  return dispatch_norm(args, other, [&](auto in, auto type) {
    using Narrowest = std::conditional_t<sizeof(type) < sizeof(in), decltype(type), decltype(in)>;
    const auto with_parameter = [&](auto parameter) { return body(in, type, parameter); };
    return dispatch_beside<Narrowest>(args.parameter, with_parameter);
  });
}

}  // namespace torch_ops
