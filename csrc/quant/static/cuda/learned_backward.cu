// The CUDA backward pass that works from the input. It writes the straight-through gradient, and in
// the same pass sums the gradients of learned scales and zero points (LSQ).
#include "quant/static/cuda/qparam_lookup.cuh"
#include "quant/static/cuda/segmented_reduce.cuh"

namespace torch_ops::cuda {
namespace {

// The `Reduction` that segmented_reduce.cuh runs for QuantGradients.
template <class T, bool kAcross>
class GradientSums {
 public:
  using Args = QuantGradients;
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>, kBatch = 2, kQuantizers = kAcross ? N : 1;
  static constexpr int kBlocks = kAcross ? 2 : 3;  // the blocks that should fit on an SM
  static constexpr bool kFinishesInPlace = true;

  struct Loaded {
    Pack<T, N> x, grad;
  };

  TORCH_OPS_DEVICE GradientSums(const Args& args, const SegmentTiling& tiling)
      : args_(args), tiling_(tiling), range_(args.qparams) {}

  TORCH_OPS_DEVICE Loaded load(const Piece& piece) const {
    const auto from = [&](const void* tensor, int role) {
      return load_part(static_cast<const T*>(tensor) + piece.offsets[role],
                       tiling_.run_strides[role], piece.extent);
    };
    return {from(args_.input, SegmentLayout::kInput), from(args_.grad, SegmentLayout::kGrad)};
  }

  TORCH_OPS_DEVICE void open(const SegmentTiling::Slot& slot) {
    const LateSwitch enabled(args_.qparams.enabled);
    look_up(args_.qparams, qparam_offsets(slot.segment(tiling_, 0)),
            qparam_offsets(tiling_.run_strides), slot.width, quantizers_);
    never_clipped_ = enabled.is_on() ? 0 : ~0u;
  }

  TORCH_OPS_DEVICE void add(const Piece& piece, Loaded loaded,
                            Pair<Real> (&sums)[kQuantizers]) const {
    if (!piece.extent.covers(N)) {
      loaded.grad = loaded.grad.within(piece.extent.begin, piece.extent.end);
    }
    const Codes<Real, N> codes(loaded.x, quantizers_, range_);
    if (args_.grad_input) {
      store_part(static_cast<T*>(args_.grad_input) + piece.offsets[SegmentLayout::kWritten],
                 tiling_.run_strides[SegmentLayout::kWritten], piece.extent,
                 keep_elements(loaded.grad, codes.inside_bits() | never_clipped_));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Quantizer<Real>& quantizer = quantizers_[i % kQuantizers];
      const Real steps = codes.clamped[i] - quantizer.zero_point;
      const Real residual = fma(steps, quantizer.scale, -loaded.x[i]) * quantizer.inverse_scale;
      // d(output)/d(scale) is the rounding error in units of the scale for an unclipped element,
      // and the level for a clipped one. A NaN adds to neither sum.
      Pair<Real>& sum = sums[i % kQuantizers];
      if (codes.is_inside(i)) {
        sum.first += loaded.grad[i] * residual;
      } else if (codes.unclamped[i] == codes.unclamped[i]) {
        sum = {sum.first + loaded.grad[i] * steps, sum.second + loaded.grad[i]};
      }
    }
  }

 private:
  const Args& args_;
  const SegmentTiling& tiling_;
  const CodeRange<Real> range_;
  Quantizer<Real> quantizers_[kQuantizers];
  uint32_t never_clipped_;  // all ones while fake quantization is switched off
};

}  // namespace

int64_t launch(const QuantGradients& args, const SegmentLayout& layout, Workspace workspace,
               Stream stream) {
  return dispatch_floating(args.dtype, [&](auto element) {
    return reduce_segments<GradientSums, decltype(element)>(
        args, layout, args.grad_input ? SegmentLayout::kWritten : SegmentLayout::kInput,
        args.grad_input ? args.grad_input : args.input, workspace, stream);
  });
}

}  // namespace torch_ops::cuda
