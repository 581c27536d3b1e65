// What the norm kernels of every device are handed, and the arithmetic on a row's statistics.
#pragma once

#include "common/element.h"

namespace torch_ops {

struct NormShape {
  int64_t rows, width;
  DType input;
  DType output;     // also that of the incoming gradient
  DType parameter;  // the input's dtype or its compute dtype; also that of the parameter gradients
};

struct NormForward {
  NormShape shape;
  const void* input;   // [rows, width]
  const void* weight;  // [width] or null
  const void* bias;    // [width] or null
  double eps;
  void* output;    // [rows, width]
  void* mean;      // [rows] in the compute dtype, or null
  void* variance;  // [rows], biased and without eps; null when `mean` is
};

struct NormBackward {
  NormShape shape;
  const void* grad_output;  // [rows, width]
  const void* input;        // [rows, width]
  const void* weight;       // [width] or null
  const void* mean;         // [rows]
  const void* variance;     // [rows]
  double eps;
  void* grad_input;   // [rows, width] or null
  void* grad_weight;  // [width] or null
  void* grad_bias;    // [width] or null
  // CUDA only: [partial_capacity, 2, width] in the compute dtype. With room for fewer than two
  // partial sums, one team of threads adds up all the rows.
  void* partials;
  int64_t partial_capacity;

  TORCH_OPS_HOST_DEVICE bool wants_parameter_grads() const { return grad_weight || grad_bias; }
};

// Other pairs are rare, and are reached by a cast in Python.
constexpr bool has_norm_kernel(DType input, DType output) {
  return input == output || (is_16_bit_float(input) && output == DType::kFloat32) ||
         (input == DType::kFloat32 && is_16_bit_float(output));
}

// Calls `body(In{}, Out{}, Parameter{})`, for a pair that `has_norm_kernel` accepts.
template <class Body>
void dispatch_norm(const NormShape& shape, Body&& body) {
  dispatch_floating(shape.input, [&](auto in) {
    using In = decltype(in);
    const auto with_output = [&](auto out) {
      shape.parameter == shape.input ? body(in, out, in) : body(in, out, Compute<In>{});
    };
    if (shape.output == shape.input) return with_output(in);
    if constexpr (sizeof(In) == 2) {
      with_output(float{});
    } else if constexpr (std::is_same_v<In, float>) {
      shape.output == DType::kFloat16 ? with_output(Half{}) : with_output(BFloat16{});
    }
  });
}

// A row's statistics. The true mean is `mean + mean_residual`: where it dwarfs the spread, its
// rounding error alone would be the largest error in the output.
template <class Real>
struct Moments {
  Real mean, mean_residual, variance;
};

// From the averages of (x - pivot) and of its square, where `pivot` is a first estimate of the
// mean. The first average is only that estimate's rounding error, so nothing large cancels.
template <class Real, class Sum>
TORCH_OPS_HOST_DEVICE Moments<Real> moments_about(Real pivot, Sum offset, Sum square) {
  const Real mean = pivot + offset;
  const Real variance = square - offset * offset;
  return {mean, static_cast<Real>((pivot - mean) + offset), variance < 0 ? Real{0} : variance};
}

}  // namespace torch_ops
