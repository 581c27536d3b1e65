// The arguments of the static fake-quantization kernels, which the CPU and CUDA share.
//
// Elements are numbered in the memory order of the tensor that a kernel writes. Bit `i % 8` of byte
// `i / 8` of the mask is set if element `i` was not clipped.
#pragma once

#include "quant/static/qparams.h"
#include "quant/static/segments.h"

namespace torch_ops {

using QuantLayout = Layout<1, kMaxQuantDims>;

// The two tensors of an elementwise pass. Each has `count` elements, and its layout maps an
// element's number to its offset.
struct QuantPass {
  DType dtype;
  int64_t count;
  const void* source;
  QuantLayout source_layout;
  // If the pass has a mask, the destination must be dense and aligned to a pack.
  void* destination;
  QuantLayout destination_layout;
};

struct QuantForward {
  QuantPass pass;  // reads the input and writes the output
  QParamTable qparams;
  QParamMap map;
  uint8_t* mask;  // [ceil(count / 8)], or null if no mask is wanted
};

// The backward pass that works from the mask. It zeroes the gradient of each clipped element.
struct QuantBackward {
  QuantPass pass;       // reads the incoming gradient and writes the input's gradient
  const uint8_t* mask;  // [ceil(count / 8)]
};

// The backward pass that works from the input instead of the mask. It can therefore also compute
// the gradients of the scale and the zero point, as in learned step size quantization (LSQ). It is
// a reduction over segments, and has the methods that segments.h lists. A SegmentLayout gives the
// offsets into all of its tensors.
struct QuantGradients {
  DType dtype;
  const void* input;
  const void* grad;
  void* grad_input;  // null if it is not wanted
  QParamTable qparams;
  // The gradients of the scale and the zero point are multiplied by this factor.
  double grad_factor;
  // Each of these two has one number for each segment, in the compute dtype, or is null.
  void* grad_scale;
  void* grad_zero_point;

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

  // Writes the gradients of one segment's qparams. `sums.first` is the sum of the incoming gradient
  // times d(output)/d(scale). `sums.second` is the sum of the incoming gradient over the clipped
  // elements.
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
