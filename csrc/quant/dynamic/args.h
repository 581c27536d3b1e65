// What the dynamic fake-quantization kernels of every device are handed, beside a Scheme.
#pragma once

#include "quant/dynamic/scheme.h"

namespace torch_ops {

// Groups of equally spaced elements, in the memory order of the tensor that a kernel writes.
struct GroupLayout {
  // kNumber is a group's place among the scales.
  enum Role { kInput, kGrad, kWritten, kNumber };
  using Start = Offsets<4>;

  int64_t count, members;
  Start steps;  // from one member to the next
  Start origin;
  Layout<4, kMaxQuantDims> starts;

  TORCH_OPS_HOST_DEVICE Start start_of(int64_t group) const {
    Start start = starts.run_within(group).offsets;
    start.advance(1, origin);
    return start;
  }
};

// A forward pass, or with `grad` a backward pass that works from the input.
struct SchemePass {
  DType dtype;
  const void* input;  // these three through a GroupLayout
  const void* grad;
  void* written;  // the output or the input's gradient; it may be `input`
  // As in quant/static/args.h, or null. Each group's members are then adjacent, and fill whole
  // bytes.
  uint8_t* mask;
  const void* range;  // a Pair in the compute dtype that stands for each group's own, or null
  QParamTensor scale, zero_point;  // [groups], for ScaleRule::kGiven
  // [groups] each, or null. A forward pass stores its scales in the scheme's dtype and its zero
  // points as int32. A backward pass stores the gradients of given ones in the compute dtype.
  void* scale_result;
  void* zero_point_result;
  int64_t inner_members;  // a group's size, where `after_float8` makes the layout one of rows

  // Of the group with this number and range. Given ones need no range.
  template <Origin kOrigin, class T, class Real = Compute<T>>
  TORCH_OPS_HOST_DEVICE GroupQParams<Real> qparams(const SchemeRules<T>& rules, int64_t number,
                                                   Pair<Real> own_range) const {
    if (kOrigin == Origin::kMinimum) return rules.min_max_qparams(own_range);
    if (kOrigin != Origin::kGivenZeroPoint) return rules.qparams(own_range);
    return rules.qparams_of(scale.at<Real>(number), zero_point.at<Real>(number));
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE void store_qparams(int64_t number, GroupQParams<Real> qparams,
                                           DType as) const {
    if (zero_point_result) static_cast<int32_t*>(zero_point_result)[number] = qparams.zero_point;
    if (!scale_result) return;
    if (as == DType::kBFloat16) {
      static_cast<BFloat16*>(scale_result)[number] = narrow<BFloat16>(qparams.scale);
    } else if (as == DType::kFloat16) {
      static_cast<Half*>(scale_result)[number] = narrow<Half>(qparams.scale);
    } else {
      static_cast<Real*>(scale_result)[number] = qparams.scale;
    }
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE void store_grads(int64_t number, Real of_scale, Real of_zero_point) const {
    if (scale_result) static_cast<Real*>(scale_result)[number] = of_scale;
    if (zero_point_result) static_cast<Real*>(zero_point_result)[number] = of_zero_point;
  }
};

}  // namespace torch_ops
