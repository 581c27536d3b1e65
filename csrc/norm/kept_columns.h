// What a backward pass that works from the output needs beside it.
//
// It takes the normalized input to be (output - bias) / weight. The output's rounding error grows
// by bias / weight on the way, so columns with a small weight are kept apart.
#pragma once

#include "norm/args.h"

namespace torch_ops {

// It comes after the forward pass, and reads the moments.
struct KeepColumns : NormProblem {
  enum { kInput, kTensors, kFirstWritten = kTensors };

  NormTensor tensors[kTensors];
  KeptColumns kept;
  DType output;

  template <class Real>
  TORCH_OPS_HOST_DEVICE bool keeps(int64_t column) const {
    constexpr Real kMostGrowth = 8;
    const Real tiny = output == DType::kFloat16 ? 0x1p-14 : 0x1p-100;  // less may have underflowed
    const Real gain =
        weight ? parameter_at<Real>(weight, parameter, column) + Real(weight_offset) : 1;
    const Real shift = bias ? parameter_at<Real>(bias, parameter, column) : 0;
    return !(std::fabs(shift) + tiny <= kMostGrowth * std::fabs(gain));
  }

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
