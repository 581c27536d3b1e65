// The Pipeline class (see resident/backward.cuh) of the direct and the peeled backward paths, in
// which rows move as aligned packs. Each thread reads only the packs that it copied to shared
// memory itself, so no barrier is needed. It writes its results straight from its registers.
//
// With kPeeled, the tensors are contiguous and can have any width, so a row may start and end in
// the middle of a pack. The launch makes sure that all the rows of one team start at the same place
// within a pack, so that each thread keeps its columns.
#pragma once

#include "norm/cuda/resident/backward.cuh"

namespace torch_ops::cuda {

// Unless `AddendType` is void, the pipeline also fetches the addend of a fused add with a gate.
template <class In, class Grad, class Written, int kWords, bool kPeeled, class AddendType = void>
class DirectPipeline : public BackwardShare<In, Grad, kWords, Written> {
  using Share = BackwardShare<In, Grad, kWords, Written>;

 public:
  using Share::kPacks;
  using Share::N;
  using typename Share::Real;
  using typename Share::Row;
  using Map = NormCall<NormBackward>::RowMap;
  using Addend = AddendType;
  using Stage = BackwardStage<In, Grad, kPacks, N, Addend>;
  static constexpr bool kShifts = kPeeled, kHasAddend = !std::is_void_v<Addend>;
  static constexpr int kMaxThreads =
      kHasAddend ? heavy_threads(BackwardKind::kGatedAdd, N) : Share::kMaxThreads;

  TORCH_OPS_DEVICE DirectPipeline(const NormBackward& args, const Map& map,
                                  const TileSchedule& schedule)
      : args_(args),
        map_(map),
        first_tile_(schedule.first_tile()),
        ring_(shared_memory() + thread() / kWarpSize * schedule.stages * Stage::bytes(args),
              Stage::bytes(args), schedule.stages) {
    const int first = blockIdx.y * schedule.block_width - shift(threadIdx.y);
    column_ = first + pack_column<N>(0);
    left_ = min(schedule.block_width, static_cast<int>(args.width) - first) - pack_column<N>(0);
  }

  // Returns how many columns before the start of its rows the first aligned pack of `team` begins.
  TORCH_OPS_DEVICE int shift(unsigned team) const {
    if constexpr (!kPeeled) return 0;
    return (static_cast<unsigned>(first_tile_) * blockDim.y + team) *
           static_cast<unsigned>(args_.width) % N;
  }

  template <class T>
  TORCH_OPS_DEVICE Pack<T, N> load_weight(const T* weight, int pack) const {
    return kPeeled ? load_clamped<N>(weight, column_ + pack_distance<N>(pack), args_.width)
                   : load_cached<N>(weight + weight_column(pack));
  }

  // Returns the column at which one of the thread's packs of the weight starts. A pack past the end
  // of the row is clamped to the last one, so that it is safe to load.
  TORCH_OPS_DEVICE int weight_column(int pack) const {
    return min(column_ + pack_distance<N>(pack), static_cast<int>(args_.width) - N);
  }

  TORCH_OPS_DEVICE void fetch(int64_t tile) {
    ring_.refill([&](uint32_t memory) {
      if (tile >= 0) fetch_row(row_in(tile), in_shared<Stage>(memory));
    });
  }

  TORCH_OPS_DEVICE void fetch_row(int64_t row, Stage& stage) const {
    const int left = exists(row) ? left_ : 0;
    const auto offsets = map_.offsets_at(row);
    // The last pack of a peeled row near the tensor's end may reach past that end. `copy_async`
    // does not allow that, so the partial packs of such a row go through `copy_now`.
    const bool may_pass_end =
        kPeeled && (args_.rows - 1 - row) * static_cast<unsigned>(args_.width) < N;
    const auto copy_row = [&](auto& packs, const auto* start) {
      using T = std::decay_t<decltype(*start)>;
      const T* from = in_registers(start + column_);
      const auto copy_pack = [&](int pack, bool carefully) {
        const int rest = left - pack_distance<N>(pack);
        const int count = kPeeled ? min(max(rest, 0), N) : rest > 0 ? N : 0;
        const uint32_t to = shared_address(&packs[pack][lane()]);
        if (carefully && count % N != 0) {
          copy_now<Pack<T, N>>(to, from + pack_distance<N>(pack), count * sizeof(T));
        } else {
          copy_async<Pack<T, N>>(to, from + pack_distance<N>(pack), count * sizeof(T));
        }
      };
      if (may_pass_end) {
#pragma unroll 1
        for (int pack = 0; pack < kPacks; ++pack) copy_pack(pack, true);
      } else {
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) copy_pack(pack, false);
      }
    };
    const auto copy = [&](auto& packs, auto type, int tensor) {
      copy_row(packs, args_.tensors[tensor].as<decltype(type)>() + offsets[tensor]);
    };
    copy(stage.input, In{}, NormBackward::kInput);
    copy(stage.grad, Grad{}, NormBackward::kGradOutput);
    stage.fetch_moments(args_, row, exists(row), lane());
    if (args_.tensors[NormBackward::kGradSummed]) {
      copy(stage.grad_summed, In{}, NormBackward::kGradSummed);
    }
    if constexpr (kHasAddend) {
      if (!args_.grad_addend_gate) return;
      copy_row(stage.addend, static_cast<const Addend*>(args_.addend) + row * args_.addend_pitch);
    }
  }

  // Gives a thread access to its share of row `index`, which has arrived in `stage`.
  struct Visit {
    const DirectPipeline& pipeline;
    const Stage& stage;
    int64_t index;

    TORCH_OPS_DEVICE Row read() const {
      Row row{pipeline.exists(index), stage.mean[lane()], stage.variance[lane()]};
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        row.x[pack] = stage.input[pack][lane()];
        row.grad[pack] = stage.grad[pack][lane()];
      }
      if constexpr (kPeeled) {
        // The first pack may begin with elements of the previous row, which must read as zeros.
        row.x[0] = row.x[0].within(-pipeline.column_, N);
        row.grad[0] = row.grad[0].within(-pipeline.column_, N);
      }
      return row;
    }

    template <class Use>
    TORCH_OPS_DEVICE void read_grad_summed(Use use) const {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        use(pack, Pack<In, N>(stage.grad_summed[pack][lane()]));
      }
    }

    TORCH_OPS_DEVICE auto addend(int pack) const { return stage.addend[pack][lane()]; }

    template <class T>
    TORCH_OPS_DEVICE void write(int tensor, const Real* values) const {
      const int left = pipeline.exists(index) ? pipeline.left_ : 0;
      T* to = in_registers(pipeline.args_.tensors[tensor].template as<T>() +
                           index * static_cast<unsigned>(pipeline.args_.width) + pipeline.column_);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const auto packed = Pack<T, N>::of(values + pack * N);
        const int begin = kPeeled && pack == 0 ? -pipeline.column_ : 0;
        const int end = left - pack_distance<N>(pack);
        const bool whole = kPeeled ? begin <= 0 && end >= N : end > 0;
        store<Caching::kPastL1>(to + pack_distance<N>(pack), packed, whole);
        if (kPeeled && !whole && end > 0)
          store_within(to + pack_distance<N>(pack), packed, begin, end);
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
  TORCH_OPS_DEVICE int64_t row_in(int64_t tile) const {
    const int64_t index = tile * blockDim.y + threadIdx.y;
    return kPeeled || gridDim.z == 1 ? index : args_.sets.row_at(blockIdx.z, index);
  }
  TORCH_OPS_DEVICE bool exists(int64_t row) const {
    return static_cast<uint64_t>(row) < args_.rows;
  }

  const NormBackward& args_;
  const Map& map_;
  int64_t first_tile_;
  int column_;  // the column at which the thread's first pack starts, which can be negative
  int left_;    // the number of columns from there to the end of the block's columns
  Ring ring_;
};

// Plans and launches the backward kernel with the given prologue and epilogue. Returns false if the
// layout does not suit this path, or if no plan fits.
template <class In, class Grad, class Written, bool kPeeled, template <class> class Prologue,
          template <class> class Epilogue, class Addend = void>
bool try_direct_backward(const NormCall<NormBackward>& call) {
  using Widest = std::conditional_t<(sizeof(Written) > sizeof(Grad)), Written, Grad>;
  const auto rows = call.direct_rows(kPeeled ? 1 : kPackSize<In, Widest>);
  if (!rows || (kPeeled && !call.is_dense())) return false;

  StagingNeeds needs{};
  for (int tensor = 0; tensor < NormBackward::kFirstWritten; ++tensor) {
    const NormTensor& read = call.args.tensors[tensor];
    if (read) needs.read_bytes += element_bytes(read.dtype);
  }
  constexpr BackwardKind kKind = kPeeled                  ? BackwardKind::kPeeled
                                 : std::is_void_v<Addend> ? BackwardKind::kDirect
                                                          : BackwardKind::kGatedAdd;
  if constexpr (kKind == BackwardKind::kGatedAdd) needs.read_bytes += sizeof(Addend);
  const auto problem = backward_problem<In, Widest>(call, kKind, needs);
  const auto plan = memoized(problem.width * 32 + needs.read_bytes, call.device,
                             [&] { return plan_backward(problem, call.device); });
  if (!plan) return false;

  const auto run = [&](auto words) {
    using Pipeline = DirectPipeline<In, Grad, Written, words.value, kPeeled, Addend>;
    const int warps = plan->block.threads() / kWarpSize;
    const int64_t tiles =
        ceil_div(call.args.rows / call.args.sets.count.divisor(), plan->block.teams);
    return launch_backward<Pipeline, Prologue<Pipeline>, Epilogue<Pipeline>>(
        call, *plan, tiles, *rows, warps * plan->stages * Pipeline::Stage::bytes(call.args),
        problem.period(plan->block.teams));
  };
  if constexpr (kKind == BackwardKind::kGatedAdd) {
    return dispatch_constant<kHeavyWords>(plan->words_per_thread, run);
  } else {
    return dispatch_constant<16, 24, 32>(plan->words_per_thread, run);
  }
}

}  // namespace torch_ops::cuda
