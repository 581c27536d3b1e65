// Saves the columns that a backward pass cannot recover from the norm's output.
//
// With `save_output`, the input is not saved, and the backward pass computes the normalized input
// as (output - bias) / weight. That multiplies the output's rounding error by about bias / weight.
// So for the columns in which the weight is small, the normalized input is stored separately. These
// are the kept columns.
#pragma once

#include "norm/args.h"

namespace torch_ops {

// The arguments of the pass that chooses and stores the kept columns. It runs after the forward
// pass, and reads the moments that the forward pass wrote.
struct KeepColumns : NormProblem {
  enum { kInput, kTensors, kFirstWritten = kTensors };

  NormTensor tensors[kTensors];
  KeptColumns kept;
  DType output;

  // Returns whether a column must be kept. That is so if recovering it would multiply the rounding
  // error by more than kMostGrowth, or if a parameter is NaN.
  template <class Real>
  TORCH_OPS_HOST_DEVICE bool keeps(int64_t column) const {
    constexpr Real kMostGrowth = 8;
    // An output below this may have underflowed, so a tiny weight is kept even without a bias.
    const Real tiny = output == DType::kFloat16 ? 0x1p-14 : 0x1p-100;
    const Real gain =
        weight ? parameter_at<Real>(weight, parameter, column) + Real(weight_offset) : 1;
    const Real shift = bias ? parameter_at<Real>(bias, parameter, column) : 0;
    return !(std::fabs(shift) + tiny <= kMostGrowth * std::fabs(gain));
  }

  // Normalizes one element of the input, and stores it in `kept.values`.
  template <class In>
  TORCH_OPS_HOST_DEVICE void keep(const NormLayout<KeepColumns>& layout, int64_t row,
                                  int64_t column, int64_t slot) const {
    using Real = Compute<In>;
    const auto offsets = layout.rows.offsets_at(row);
    const Moments<Real> moments = saved_moments<Real>(*this, offsets[layout.kMoments]);
    const Real rstd = 1 / std::sqrt(moments.variance + Real(eps));
    const In* input = tensors[kInput].as<In>() + offsets[kInput];
    const Real normal =
        (widen(input[layout.columns.offsets_at(column)[kInput]]) - moments.mean) * rstd;
    dispatch_beside<In>(output, [&](auto type) {
      using Out = decltype(type);
      static_cast<Out*>(kept.values)[offsets[layout.kMoments] * kept.capacity + slot] =
          narrow<Out>(normal);
    });
  }
};

}  // namespace torch_ops
