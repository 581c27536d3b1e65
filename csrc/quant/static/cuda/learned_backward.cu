// The backward pass from the input: the straight-through gradient, and the LSQ sums beside it.
#include "quant/static/cuda/qparam_lookup.cuh"
#include "quant/static/cuda/segmented_reduce.cuh"

namespace torch_ops::cuda {
namespace {

template <class T, bool kAcross>
class GradientSums {
 public:
  using Args = QuantGradients;
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>, kBatch = 2, kGrids = kAcross ? N : 1;
  static constexpr int kBlocks = kAcross ? 2 : 3;  // on a multiprocessor
  static constexpr bool kFinishesInPlace = true;

  struct Loaded {
    Pack<T, N> x, grad;
  };

  __device__ __forceinline__ GradientSums(const Args& args, const CellWalk& walk)
      : args_(args), walk_(walk), range_(args.grids) {}

  __device__ __forceinline__ Loaded load(const Piece& piece) const {
    const auto from = [&](const void* tensor, int role) {
      return load_part(static_cast<const T*>(tensor) + piece.offsets[role], walk_.run_strides[role],
                       piece.extent);
    };
    return {from(args_.input, CellLayout::kInput), from(args_.grad, CellLayout::kGrad)};
  }

  __device__ __forceinline__ void open(const CellWalk::Slot& slot) {
    const LateSwitch enabled(args_.grids.enabled);
    look_up(args_.grids, grid_offsets(slot.cell(walk_, 0)), grid_offsets(walk_.run_strides),
            slot.width, grids_);
    never_clipped_ = enabled.is_on() ? 0 : ~0u;
  }

  __device__ __forceinline__ void add(const Piece& piece, Loaded loaded,
                                      Pair<Real> (&sums)[kGrids]) const {
    if (!piece.extent.covers(N)) {
      loaded.grad = loaded.grad.within(piece.extent.begin, piece.extent.end);
    }
    const Codes<Real, N> codes(loaded.x, grids_, range_);
    if (args_.grad_input) {
      store_part(static_cast<T*>(args_.grad_input) + piece.offsets[CellLayout::kWritten],
                 walk_.run_strides[CellLayout::kWritten], piece.extent,
                 keep_elements(loaded.grad, codes.inside_bits() | never_clipped_));
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Quantizer<Real>& grid = grids_[i % kGrids];
      const Real steps = codes.clamped[i] - grid.zero_point;
      const Real residual = fma(steps, grid.scale, -loaded.x[i]) * grid.inverse_scale;
      Pair<Real>& sum = sums[i % kGrids];
      if (codes.is_inside(i)) {
        sum.first += loaded.grad[i] * residual;
      } else if (codes.free[i] == codes.free[i]) {
        sum = {sum.first + loaded.grad[i] * steps, sum.second + loaded.grad[i]};
      }
    }
  }

 private:
  const Args& args_;
  const CellWalk& walk_;
  const CodeRange<Real> range_;
  Quantizer<Real> grids_[kGrids];
  uint32_t never_clipped_;
};

}  // namespace

int64_t launch(const QuantGradients& args, const CellLayout& layout, Workspace workspace,
               Queue queue) {
  int64_t needed;
  dispatch_floating(args.dtype, [&](auto element) {
    needed = reduce_cells<GradientSums, decltype(element)>(
        args, layout, args.grad_input ? CellLayout::kWritten : CellLayout::kInput,
        args.grad_input ? args.grad_input : args.input, workspace, queue);
  });
  return needed;
}

}  // namespace torch_ops::cuda
