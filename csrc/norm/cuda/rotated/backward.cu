// The backward pass of the RMS norm with RoPE: a Pipeline class and a prologue for the resident
// kernel. The prologue rotates the incoming gradient back, and the rest is the plain norm's pass.
//
// As in the direct path, each thread reads only the packs that it copied to shared memory itself.
// The table entries skip shared memory, and are loaded into registers one row ahead.
#include "norm/cuda/resident/backward.cuh"
#include "norm/cuda/rotated/heads.cuh"

namespace torch_ops::cuda {
namespace {

template <class In, class Grad, class Table, int N>
class RotatedPipeline : public BackwardShare<In, Grad, kHeavyWords, In, N> {
 public:
  static constexpr int kPacks = kHeavyWords / N,
                       kMaxThreads = heavy_threads(BackwardKind::kRotated, N);
  static constexpr bool kShifts = false, kMayCenter = false;
  using Map = HeadMap;
  using Stage = BackwardStage<In, Grad, kPacks, N>;

  struct Row {
    bool exists;
    float mean, variance;
    Pack<In, N> x[kPacks];
    float grad[kPacks][N];
  };

  TORCH_OPS_DEVICE RotatedPipeline(const NormBackward& args, const Map& map,
                                   const TileSchedule& schedule)
      : args_(args),
        map_(map),
        schedule_(schedule),
        ring_(shared_memory() + thread() / kWarpSize * schedule.stages * Stage::bytes(args),
              Stage::bytes(args), schedule.stages) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      columns_ |= static_cast<uint64_t>(PackPlace<N>(map, args.width, pack).column) << 16 * pack;
    }
  }

  TORCH_OPS_DEVICE const Map& map() const { return map_; }
  TORCH_OPS_DEVICE unsigned first_row() const { return row_in(schedule_.first_tile()); }
  TORCH_OPS_DEVICE int shift(unsigned) const { return 0; }
  TORCH_OPS_DEVICE int column_in_block(int pack) const { return columns_ >> 16 * pack & 0xffff; }

  template <class T>
  TORCH_OPS_DEVICE Pack<T, N> load_weight(const T* weight, int pack) const {
    return load_cached<N>(weight + (has(pack) ? column_in_block(pack) : 0));
  }

  TORCH_OPS_DEVICE void fetch(int64_t tile) {
    const unsigned row = row_in(tile);
    const bool exists = tile >= 0 && row < static_cast<unsigned>(args_.rows);
    const auto offsets = map_.rows.offsets_at(row);
    ring_.refill([&](uint32_t memory) {
      if (tile < 0) return;
      Stage& stage = in_shared<Stage>(memory);
      const auto copy = [&](auto& packs, auto type, int tensor, uint64_t offset, int64_t gap) {
        using T = decltype(type);
        const T* from = in_registers(args_.tensors[tensor].as<T>() + offset * N);
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          const int64_t column = column_in_block(pack) + PackPlace<N>(map_, 0, pack).head * gap;
          copy_async<Pack<T, N>>(shared_address(&packs[pack][lane()]), from + column,
                                 exists && has(pack) ? sizeof(Pack<T, N>) : 0);
        }
      };
      copy(stage.input, In{}, NormBackward::kInput, offsets[Map::kInput], 0);
      copy(stage.grad, Grad{}, NormBackward::kGradOutput, offsets[Map::kGradOutput], map_.grad_gap);
      copy_async<float>(shared_address(&stage.variance[lane()]),
                        static_cast<const float*>(args_.variance) + offsets[Map::kMoments],
                        exists ? sizeof(float) : 0);
      if (exists && threadIdx.x == 0 && lane() == 0) {
        prefetch_entries<Table>(map_, offsets[Map::kTables], map_.row_table_bytes);
      }
    });
  }

  // Gives a thread access to its share of row `index`, which has arrived in `stage`.
  struct Visit {
    const RotatedPipeline& pipeline;
    const Stage& stage;
    unsigned index;

    TORCH_OPS_DEVICE bool exists() const {
      return index < static_cast<unsigned>(pipeline.args_.rows);
    }

    // Returns the row that this team visits next. After its last row, that may not exist.
    TORCH_OPS_DEVICE unsigned next_row() const {
      return index - pipeline.schedule_.step * blockDim.y;
    }

    TORCH_OPS_DEVICE Row read() const {
      Row row{exists(), 0, stage.variance[lane()]};
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        row.x[pack] = stage.input[pack][lane()];
        const Pack<Grad, N> stored = stage.grad[pack][lane()];
#pragma unroll
        for (int i = 0; i < N; ++i) row.grad[pack][i] = stored[i];
      }
      return row;
    }

    template <class Use>
    TORCH_OPS_DEVICE void read_grad_summed(Use) const {}

    template <class T>
    TORCH_OPS_DEVICE void write(int tensor, const float* values) const {
      T* to = in_registers(pipeline.args_.tensors[tensor].template as<T>() +
                           uint64_t{index} * static_cast<unsigned>(pipeline.args_.width));
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        store<Caching::kPastL1>(to + pipeline.column_in_block(pack),
                                Pack<T, N>::of(values + pack * N), exists() && pipeline.has(pack));
      }
    }

    TORCH_OPS_DEVICE void finish_writing() const {}
  };

  TORCH_OPS_DEVICE Visit visit(int64_t tile) const {
    ring_.await_oldest();
    return {*this, in_shared<Stage>(ring_.oldest()), row_in(tile)};
  }

  TORCH_OPS_DEVICE void release() const {}

 private:
  TORCH_OPS_DEVICE static unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  TORCH_OPS_DEVICE static unsigned lane() { return thread() % kWarpSize; }
  TORCH_OPS_DEVICE static unsigned row_in(unsigned tile) { return tile * blockDim.y + threadIdx.y; }
  TORCH_OPS_DEVICE bool has(int pack) const {
    return column_in_block(pack) < static_cast<int>(args_.width);
  }

  const NormBackward& args_;
  const Map& map_;
  const TileSchedule& schedule_;
  // Each pack's column takes 16 bits. With an array here, the optimizer of nvcc 13.0 never
  // finishes.
  uint64_t columns_ = 0;
  Ring ring_;
};

// The prologue. It turns the gradient of the rotated output into that of the plain norm's output.
template <class Pipeline, class Table>
class FromRotated : public FromUnbiased<Pipeline> {
 public:
  TORCH_OPS_DEVICE FromRotated(const NormBackward& args, const RowConstants<float>& constants,
                               const Pipeline& pipeline)
      : FromUnbiased<Pipeline>(args, constants, pipeline), rotator_(pipeline.map(), args.width) {
    load_entries(pipeline.map(), pipeline.first_row());
  }

  template <class Visit>
  TORCH_OPS_DEVICE void normalize(const NormBackward& args, const Visit& visit,
                                  typename Pipeline::Row& row, float rstd, float* normal) {
    rotator_.template rotate<true>(visit.pipeline.map(), row.grad);
    load_entries(visit.pipeline.map(), visit.next_row());
    FromUnbiased<Pipeline>::normalize(args, visit, row, rstd, normal);
  }

 private:
  TORCH_OPS_DEVICE void load_entries(const HeadMap& map, unsigned row) {
    if (row < map.rows.count()) rotator_.load(map, map.rows.offsets_at(row)[HeadMap::kTables]);
  }

  Rotator<Table, Pipeline::N, Pipeline::kPacks> rotator_;
};

}  // namespace

bool try_rotated(const NormCall<NormBackward>& call) {
  return dispatch_rotated(
      call, NormBackward::kGradOutput,
      [&](auto in, auto grad, auto table, auto size, const HeadMap& map) {
        using In = decltype(in);
        using Grad = decltype(grad);
        BackwardProblem problem =
            backward_problem<In, Grad>(call, BackwardKind::kRotated, {sizeof(In) + sizeof(Grad)});
        problem.pack_size = size.value;
        const auto plan = memoized(problem.width, call.device,
                                   [&] { return plan_backward(problem, call.device); });
        if (!plan) return false;
        using Pipeline = RotatedPipeline<In, Grad, decltype(table), size.value>;
        const int warps = plan->block.threads() / kWarpSize;
        return launch_backward<Pipeline, FromRotated<Pipeline, decltype(table)>>(
            call, *plan, ceil_div(call.args.rows, plan->block.teams), map,
            warps * plan->stages * Pipeline::Stage::bytes(call.args));
      });
}

}  // namespace torch_ops::cuda
