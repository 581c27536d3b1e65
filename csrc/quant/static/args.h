// What the fake-quantization kernels of every device are handed.
//
// Elements are numbered in the memory order of the tensor that a kernel writes. Bit `i % 8` of byte
// `i / 8` of the mask says that element `i` was not clipped.
#pragma once

#include "quant/static/qparams.h"
#include "quant/static/segments.h"

namespace torch_ops {

using QuantLayout = Layout<1, kMaxQuantDims>;

// An elementwise pass between two tensors of any layout.
struct QuantPass {
  DType dtype;
  int64_t count;
  const void* source;  // [count] through `source_layout`
  QuantLayout source_layout;
  void* destination;  // [count] through `destination_layout`; with a mask, dense and aligned
  QuantLayout destination_layout;
};

struct QuantForward {
  QuantPass pass;  // input to output
  QParamTable qparams;
  QParamMap map;
  uint8_t* mask;  // [ceil(count / 8)] or null
};

struct QuantBackward {
  QuantPass pass;       // incoming gradient to the input's gradient
  const uint8_t* mask;  // [ceil(count / 8)]
};

// The backward pass that works from the input, and so can give the LSQ gradients too.
struct QuantGradients {
  DType dtype;
  const void* input;  // all tensors through a SegmentLayout
  const void* grad;
  void* grad_input;  // or null
  QParamTable qparams;
  double grad_factor;
  void* grad_scale;       // one a segment in the compute dtype, or null
  void* grad_zero_point;  // likewise

  TORCH_OPS_HOST_DEVICE bool reads_input() const { return true; }
  TORCH_OPS_HOST_DEVICE bool has_results() const { return grad_scale || grad_zero_point; }

  template <class Real>
  TORCH_OPS_HOST_DEVICE static Pair<Real> nothing() {
    return {0, 0};
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE static Pair<Real> merge(Pair<Real> a, Pair<Real> b) {
    return {a.first + b.first, a.second + b.second};
  }

  // From a segment's sums of the gradient times dy/ds, and of the gradient at clipped elements.
  template <class Real>
  TORCH_OPS_HOST_DEVICE void finish(const SegmentLayout::SegmentOffsets& segment,
                                    Pair<Real> sums) const {
    if (!qparams.enabled.is_on()) sums = {0, 0};
    const Real factor = grad_factor;
    const int64_t offset = segment[SegmentLayout::kResult];
    if (grad_scale) static_cast<Real*>(grad_scale)[offset] = sums.first * factor;
    if (grad_zero_point) {
      const Real scale = qparams.scale.at<Real>(segment[SegmentLayout::kScale]);
      static_cast<Real*>(grad_zero_point)[offset] = 0 - sums.second * scale * factor;
    }
  }
};

}  // namespace torch_ops
