// The staged backward path, which runs the resident kernel on tiles that the whole block copies to
// and from shared memory. It handles odd widths, misaligned tensors, and transposed layouts, in
// which the columns are contiguous instead of the rows. tiling.h describes the tiles.
#include "norm/cuda/resident/backward.cuh"
#include "norm/cuda/staged/tensor.cuh"

namespace torch_ops::cuda {
namespace {

// Returns the size of one stage of the ring. A stage holds the tiles that are read, followed by
// each thread's copy of its row's moments. In shared memory, the ring comes after the tiles that
// are written.
template <class Real>
TORCH_OPS_HOST_DEVICE int stage_bytes(const Tiling<NormBackward>& tiling, int threads) {
  return tiling.read_bytes + 2 * sizeof(Real) * threads;
}

// The Pipeline class (see resident/backward.cuh) of the staged path.
template <class In, class Grad, int kWords>
class StagedPipeline : public BackwardShare<In, Grad, kWords> {
  using Share = BackwardShare<In, Grad, kWords>;

 public:
  using Share::kPacks;
  using Share::N;
  using typename Share::Real;
  using typename Share::Row;
  using Map = Tiling<NormBackward>;

  static constexpr bool kShifts = false;

  TORCH_OPS_DEVICE StagedPipeline(const NormBackward& args, const Map& tiling,
                                  const TileSchedule& schedule)
      : args_(args),
        tiling_(tiling),
        columns_(BlockColumns::of<true>(args.width, schedule.block_width)),
        ring_(shared_memory() + tiling.written_bytes,
              stage_bytes<Real>(tiling, blockDim.x * blockDim.y), schedule.stages) {}

  TORCH_OPS_DEVICE int shift(unsigned) const { return 0; }

  template <class T>
  TORCH_OPS_DEVICE Pack<T, N> load_weight(const T* weight, int pack) const {
    return load_clamped<N>(weight, columns_.first + pack_column<N>(pack), args_.width);
  }

  TORCH_OPS_DEVICE void fetch(int64_t index) {
    ring_.refill([&](uint32_t stage) {
      if (index < 0) return;
      const StagedTile<NormBackward, N> tile(tiling_, index, columns_);
      tile.fetch(stage);
      const uint32_t mean = moments_in(stage);
      fetch_moments<Real>(args_, tile.moments_offset(), tile.has_row(), mean, mean + sizeof(Real));
    });
  }

  // Gives a thread access to its share of a tile that has arrived in `stage`.
  struct Visit {
    StagedTile<NormBackward, N> tile;
    uint32_t stage;
    Sums<Real, 2> moments;
    int left;  // the number of columns from this thread's first to the end of the block's columns

    TORCH_OPS_DEVICE Row read() const {
      Row row{tile.has_row(), moments.values[0], moments.values[1]};
      read_whole_packs(NormBackward::kInput, row.x);
      read_whole_packs(NormBackward::kGradOutput, row.grad);
      return row;
    }

    template <class Use>
    TORCH_OPS_DEVICE void read_grad_summed(Use use) const {
      tile.tensor(NormBackward::kGradSummed, stage).template read<In, kPacks>(left, use);
    }

    template <class T>
    TORCH_OPS_DEVICE void write(int tensor, const Real* values) const {
      const auto write = tile.tensor(tensor, shared_memory()).writer();
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const int count = left - pack_distance<N>(pack);
        if (count <= 0) break;
        write(pack, Pack<T, N>::of(values + pack * N), count);
      }
    }

    TORCH_OPS_DEVICE void finish_writing() const { tile.flush(shared_memory()); }

    // Reads the thread's packs of a tensor. If the row ends inside a pack, the rest of it is
    // zeroed.
    template <class T>
    TORCH_OPS_DEVICE void read_whole_packs(int tensor, Pack<T, N> (&packs)[kPacks]) const {
      tile.tensor(tensor, stage).template read<T, kPacks>(left, [&](int pack, Pack<T, N> read) {
        packs[pack] = read;
      });
      if (left % N == 0) return;
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const unsigned count = left - pack_distance<N>(pack);
        if (count < N) packs[pack] = packs[pack].within(0, count);
      }
    }
  };

  // Waits for a tile to arrive. The barrier also makes sure that all threads have flushed the
  // previous tile's results before new ones overwrite them.
  TORCH_OPS_DEVICE Visit visit(int64_t index) const {
    const StagedTile<NormBackward, N> tile(tiling_, index, columns_);
    ring_.await_oldest();
    __syncthreads();
    return {tile, ring_.oldest(), in_shared<Sums<Real, 2>>(moments_in(ring_.oldest())),
            tile.has_row() ? columns_.count - pack_column<N>(0) : 0};
  }

  TORCH_OPS_DEVICE void release() const { __syncthreads(); }

 private:
  TORCH_OPS_DEVICE uint32_t moments_in(uint32_t stage) const {
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    return stage + tiling_.read_bytes + thread * 2 * sizeof(Real);
  }

  const NormBackward& args_;
  const Map& tiling_;
  BlockColumns columns_;
  Ring ring_;
};

template <class In, class Grad>
bool try_staged_as(const NormCall<NormBackward>& call) {
  using Real = Compute<In>;
  constexpr int N = kPackSize<In, Grad>;
  const Tiler<NormBackward> tiler(call, N);
  const auto needs = tiler.needs();
  if (!needs) return false;
  const auto problem = backward_problem<In, Grad>(call, BackwardKind::kStaged, *needs);
  auto plan = plan_backward(problem, call.device);
  if (!plan) return false;

  const int block_width = plan->block_packs * N;
  const auto tiling = tiler.tile(plan->block, block_width, block_width);
  const auto pipeline_bytes = [&] {
    return tiling.written_bytes + plan->stages * stage_bytes<Real>(tiling, plan->block.threads());
  };
  // The planner does not know the exact padding between lines, so check that the tiles really fit.
  if (pipeline_bytes() * plan->blocks_per_sm > problem.shared_bytes) plan->stages = 1;
  if (pipeline_bytes() > problem.shared_bytes) return false;

  return dispatch_constant<16, 24, 32>(plan->words_per_thread, [&](auto words) {
    return launch_backward<StagedPipeline<In, Grad, words.value>>(call, *plan, tiling.count, tiling,
                                                                  pipeline_bytes());
  });
}

}  // namespace

bool try_staged(const NormCall<NormBackward>& call) {
  return dispatch_norm(call.args, NormBackward::kGradOutput, [&](auto in, auto grad) {
    return try_staged_as<decltype(in), decltype(grad)>(call);
  });
}

}  // namespace torch_ops::cuda
