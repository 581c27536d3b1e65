// The arguments of the kernels that compute the KL divergence between two rows of logits.
#pragma once

#include "core/element.h"

namespace torch_ops {

// For each row, the kernels compute KL(p ‖ q), where p is the softmax of `target` and q is that of
// `input`. The gradient of that with respect to `input` is q - p.
struct Divergence {
  DType dtype;
  int64_t rows, width;
  const void *input, *target;  // contiguous [rows, width]
  void* output;                // [rows], in the compute dtype
  void* grad_input;            // like `input`, which it may replace, or null
};

// Three sums over a row. The powers are the exponentials of logits whose row's maximum is zero.
template <class Real>
struct DivergenceSums {
  Real input_powers, target_powers;
  Real gaps;  // of the differences between the logits, each weighted by the target's power

  TORCH_OPS_HOST_DEVICE Real divergence() const {
    return gaps / target_powers + std::log(input_powers / target_powers);
  }
};

}  // namespace torch_ops
