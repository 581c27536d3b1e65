// Each cell's lowest and highest value, for an observer.
#include "quant/static/cuda/segmented_reduce.cuh"

namespace torch_ops::cuda {
namespace {

template <class T, bool kAcross>
class Range {
 public:
  using Args = Observation;
  using Real = Compute<T>;
  static constexpr int N = kPackSize<T>, kBatch = 4;
  static constexpr int kBlocks = 4;  // on a multiprocessor
  // The observer's arithmetic would cost every thread registers.
  static constexpr bool kFinishesInPlace = false;
  using Loaded = Pack<T, N>;

  __device__ __forceinline__ Range(const Args& args, const CellWalk& walk)
      : input_(static_cast<const T*>(args.input)), stride_(walk.run_strides[CellLayout::kInput]) {}

  __device__ __forceinline__ Loaded load(const Piece& piece) const {
    return load_part(input_ + piece.offsets[CellLayout::kInput], stride_, piece.extent);
  }

  __device__ __forceinline__ void open(const CellWalk::Slot&) {}

  template <int kCells>
  __device__ __forceinline__ void add(const Piece&, const Loaded& x,
                                      Pair<Real> (&ranges)[kCells]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      ranges[i % kCells] = Args::merge(ranges[i % kCells], Pair<Real>{x[i], x[i]});
    }
  }

 private:
  const T* input_;
  int64_t stride_;
};

}  // namespace

int64_t launch(const Observation& args, const CellLayout& layout, Workspace workspace,
               Queue queue) {
  int64_t needed;
  dispatch_floating(args.dtype, [&](auto element) {
    needed = reduce_cells<Range, decltype(element)>(args, layout, CellLayout::kInput, args.input,
                                                    workspace, queue);
  });
  return needed;
}

}  // namespace torch_ops::cuda
