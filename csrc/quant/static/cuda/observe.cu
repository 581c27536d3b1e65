// The observers' reduction, which finds the lowest and the highest element of each segment.
#include "quant/static/cuda/range.cuh"
#include "quant/static/cuda/segmented_reduce.cuh"

namespace torch_ops::cuda {
namespace {

// The `Reduction` that segmented_reduce.cuh runs for an Observation.
template <class T, bool kAcross>
class Range {
 public:
  using Args = Observation;
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>, kBatch = 4;
  static constexpr int kBlocks = 4;  // the blocks that should fit on an SM
  // The second kernel always finishes the segments. Here the observer's arithmetic would take
  // registers from every thread.
  static constexpr bool kFinishesInPlace = false;
  using Loaded = Pack<T, N>;

  TORCH_OPS_DEVICE Range(const Args& args, const SegmentTiling& tiling)
      : input_(static_cast<const T*>(args.input)),
        stride_(tiling.run_strides[SegmentLayout::kInput]) {}

  TORCH_OPS_DEVICE Loaded load(const Piece& piece) const {
    return load_part(input_ + piece.offsets[SegmentLayout::kInput], stride_, piece.extent);
  }

  TORCH_OPS_DEVICE void open(const SegmentTiling::Slot&) {}

  template <int kSegments>
  TORCH_OPS_DEVICE void add(const Piece&, const Loaded& x, Pair<Real> (&ranges)[kSegments]) const {
    if constexpr (kSegments == 1) {
      ranges[0] = merge_ranges(ranges[0], range_of(x));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) ranges[i] = merge_ranges(ranges[i], {x[i], x[i]});
    }
  }

 private:
  const T* input_;
  int64_t stride_;
};

}  // namespace

int64_t launch(const Observation& args, const SegmentLayout& layout, Workspace workspace,
               Stream stream) {
  return dispatch_floating(args.dtype, [&](auto element) {
    return reduce_segments<Range, decltype(element)>(args, layout, SegmentLayout::kInput,
                                                     args.input, workspace, stream);
  });
}

}  // namespace torch_ops::cuda
