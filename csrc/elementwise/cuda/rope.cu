// The CUDA kernels of the rotary position embedding (RoPE).
//
// In the fast kernel, a thread has the same pack of several heads that share a row of the tables,
// so it reads its entries only once. Each element is rotated as if it were the first member of its
// pair, which gives the second member's result too if that member's sine is negated. A thread thus
// writes exactly the pack that it owns, wherever the pairs begin and end.
#include <optional>

#include "elementwise/cuda/walks.cuh"

namespace torch_ops::cuda {
namespace {

#include "elementwise/rotation.inl"

constexpr int kMostHeads = 4;  // for each thread

struct RopePlan {
  // The layout also gives a thread's pack within the head, and its first head along the dimension
  // in which it has several. Its other heads follow at intervals of `head_step`.
  enum { kPack = Rope::kTensors, kHead, kOffsets };
  using Place = SmallOffsets<kOffsets>;

  ElementwiseTensor tensors[Rope::kTensors];
  PackLayout<kOffsets, 4> layout;  // the tables' offsets count elements, and the others' packs
  uint32_t heads, head_step;
  uint32_t input_step, output_step;  // the packs from one of a thread's heads to the next
  uint32_t cos_stride, sin_stride;   // within a row of a table
  int half;                          // the number of pairs
  int run;                           // see `Pairing`
  bool per_pair, transposed;
  bool has_table_runs;  // the entries of a run are adjacent and aligned
  uint32_t lookahead;   // a thread prefetches for the thread that comes this many later

  TORCH_OPS_DEVICE bool has(const Place& place, int head) const {
    return place[kHead] + head * head_step < heads;
  }

  template <class T, int N>
  TORCH_OPS_DEVICE T* pack(int tensor, const Place& place, int head) const {
    const uint32_t step = tensor == Rope::kInput ? input_step : output_step;
    return tensors[tensor].as<T>() + uint64_t{place[tensor] + head * step} * N;
  }
};

// A *run* is some neighbouring elements of a pack that a thread treats alike: they are all rotated
// or all copied, and one load fetches their table entries. In a rotation by halves, one load also
// fetches their *partners*, the other members of their pairs. A run is the whole pack, unless the
// pairs or the halves end inside a pack.
struct Run {
  bool is_rotated, is_first_half;
  int partner;  // the column of its first partner, in a rotation by halves

  TORCH_OPS_DEVICE Run(const RopePlan& plan, int column)
      : is_rotated(column < 2 * plan.half),
        is_first_half(column < plan.half),
        partner(is_first_half ? column + plan.half : column - plan.half) {}
};

// Loads and widens kCount aligned elements.
template <int kCount, class T>
TORCH_OPS_DEVICE void load_run(const T* address, float* values) {
  if constexpr (kCount == 1) {
    values[0] = widen(*address);
  } else {
    const Pack<T, kCount> pack = load_cached<kCount>(address);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = pack[i];
  }
}

// The cosines and the signed sines of the N elements of a pack.
template <bool kInterleaved, int kRun, int N>
struct Entries {
  float cos[N] = {}, sin[N] = {};

  template <class Table>
  TORCH_OPS_DEVICE void load(const RopePlan& plan, const RopePlan::Place& place, int column) {
    if (plan.has_table_runs) {
      load_in_steps<Table, kRun, kRun>(plan, place, column);
    } else if (kInterleaved && plan.per_pair) {
      load_in_steps<Table, 2, 1>(plan, place, column);
    } else {
      load_in_steps<Table, 1, 1>(plan, place, column);
    }
    // As `Rotation::transposed` shows, the backward pass takes the partner's sine and negates it.
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float a = sin[i], b = sin[i + 1];
      if constexpr (kInterleaved) {
        sin[i] = plan.transposed ? -b : a;
        sin[i + 1] = plan.transposed ? a : -b;
      } else {
        const auto keeps_sign = [&](int own) {
          return Run(plan, column + own / kRun * kRun).is_first_half != plan.transposed;
        };
        sin[i] = keeps_sign(i) ? a : -a;
        sin[i + 1] = keeps_sign(i + 1) ? b : -b;
      }
    }
  }

 private:
  // Loads kCount entries of each table for every kStep elements. A run that is not rotated gets the
  // first entries of the row, which is cheaper than a branch.
  template <class Table, int kStep, int kCount>
  TORCH_OPS_DEVICE void load_in_steps(const RopePlan& plan, const RopePlan::Place& place,
                                      int column) {
#pragma unroll
    for (int i = 0; i < N; i += kStep) {
      const int start = column + i / kRun * kRun;
      const Run run(plan, start);
      const auto load = [&](int table, uint32_t stride, bool of_partner, float* values) {
        uint32_t entry = (column + i) / (kStep / kCount);
        if (!kInterleaved && of_partner) entry = run.partner + i % kRun;
        entry = run.is_rotated ? entry : 0;
        load_run<kCount>(plan.tensors[table].as<Table>() + (place[table] + entry * stride), values);
        if (kCount < kStep) values[1] = values[0];
      };
      // With one entry for each pair, the second half takes the entries of the first.
      const bool shares = plan.per_pair && !run.is_first_half;
      load(Rope::kCos, plan.cos_stride, shares, cos + i);
      load(Rope::kSin, plan.sin_stride, plan.per_pair ? shares : plan.transposed, sin + i);
    }
  }
};

template <bool kInterleaved, int kRun, class In, class Out>
__global__ void __launch_bounds__(kElementwiseThreads, 4)
    rope_packs(Grid grid, const __grid_constant__ RopePlan plan) {
  constexpr int N = kPackSize<In, Out>;
  const uint32_t index = grid.own_index<uint32_t>();
  if (index >= plan.layout.count()) return;
  const RopePlan::Place place = plan.layout.offsets_at(index);
  const int column = place[RopePlan::kPack] * N;
  pdl_wait();
  pdl_launch_dependents();

  Pack<In, N> own[kMostHeads] = {};
#pragma unroll
  for (int head = 0; head < kMostHeads; ++head) {
    if (plan.has(place, head))
      own[head] = load_once<N>(plan.pack<In, N>(Rope::kInput, place, head));
  }
  // A thread has no load in flight while it rotates, so it keeps memory busy with a prefetch.
  const uint32_t later = grid.from_end ? index - plan.lookahead : index + plan.lookahead;
  if (plan.lookahead && later < plan.layout.count()) {
    const RopePlan::Place ahead = plan.layout.offsets_at(later);
#pragma unroll
    for (int head = 0; head < kMostHeads; ++head) {
      if (plan.has(ahead, head)) prefetch_line_to_l2(plan.pack<In, N>(Rope::kInput, ahead, head));
    }
  }
  Entries<kInterleaved, kRun, N> entries;
  if (Run(plan, column).is_rotated) {
    using Narrow = Narrower<In, Out>;
    if (sizeof(Narrow) == 4 || plan.tensors[Rope::kCos].dtype == DType::kFloat32) {
      entries.template load<float>(plan, place, column);
    } else {
      entries.template load<Narrow>(plan, place, column);
    }
  }

#pragma unroll
  for (int head = 0; head < kMostHeads; ++head) {
    if (!plan.has(place, head)) break;
    float partners[N], output[N];
    // A neighbouring thread has loaded the partners, so they come from the L1 cache.
    const In* start = plan.pack<In, N>(Rope::kInput, place, head) - column;
#pragma unroll
    for (int i = 0; !kInterleaved && i < N; i += kRun) {
      const Run run(plan, column + i);
      load_run<kRun>(start + (run.is_rotated ? run.partner : column), partners + i);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Rotation<float> rotation{entries.cos[i], entries.sin[i]};
      const float x = own[head][i], partner = kInterleaved ? own[head][i ^ 1] : partners[i];
      output[i] = Run(plan, column + i / kRun * kRun).is_rotated ? rotation.first(x, partner) : x;
    }
    store(plan.pack<Out, N>(Rope::kOutput, place, head), Pack<Out, N>::of(output));
  }
}

// This kernel serves any layout. A thread has one pair, or two of the elements that are only
// copied.
template <class Real>
__global__ void __launch_bounds__(kElementwiseThreads)
    rope_elements(Grid grid, const __grid_constant__ Rope args, Divider head_threads) {
  const Divider::Result split = head_threads.divide(grid.own_index<int64_t>());
  const int64_t head = split.quotient, pair = split.remainder;
  if (head >= args.count) return;
  const Rope::Strides offsets = args.layout.run_within(head).offsets;
  const bool is_rotated = 2 * pair < args.rotated, are_neighbours = args.interleaved || !is_rotated;
  const int64_t column = are_neighbours ? 2 * pair : pair;
  const int64_t distance = are_neighbours ? 1 : args.rotated / 2;
  const int count = column + distance < args.width ? 2 : 1;
  const auto load = [&](int tensor, int64_t first, int64_t step, int wanted) {
    const int64_t stride = args.column_strides[tensor];
    return AnyElements<Real, 2>(args.tensors[tensor], offsets[tensor] + first * stride,
                                step * stride, wanted);
  };
  const auto load_entries = [&](int table) {
    return load(table, args.per_pair ? pair : column, args.per_pair ? 0 : distance,
                is_rotated ? 2 : 0);
  };
  pdl_wait();
  const auto x = load(Rope::kInput, column, distance, count);
  const auto cos = load_entries(Rope::kCos), sin = load_entries(Rope::kSin);
  Rotation<Real> rotation{cos[0], sin[0], cos[1], sin[1]};
  if (args.transposed) rotation = rotation.transposed();
  const auto store = [&](int64_t at, Real value) {
    const int64_t offset = offsets[Rope::kOutput] + at * args.column_strides[Rope::kOutput];
    store_element(args.tensors[Rope::kOutput], offset, value);
  };
  store(column, is_rotated ? rotation.first(x[0], x[1]) : x[0]);
  if (count == 2) store(column + distance, is_rotated ? rotation.second(x[0], x[1]) : x[1]);
}

// Returns the dimension along which a thread has several heads, or -1 if the tables change along
// every dimension.
int sharing_dim(const Rope::Dims& layout) {
  int best = -1;
  int64_t most = 1;
  for (int dim = 0; dim < layout.rank(); ++dim) {
    const int64_t heads = smaller(layout.size(dim), kMostHeads);
    if (layout.strides(dim)[Rope::kCos] == 0 && layout.strides(dim)[Rope::kSin] == 0 &&
        heads > most) {
      best = dim;
      most = heads;
    }
  }
  return best;
}

// Returns the length of a run, for packs of `n` elements.
int run_length(const Rope& args, int n) {
  const int64_t unit = args.interleaved ? args.rotated : args.rotated / 2;
  if (n == 8 && unit % 8 == 4) return 4;
  return unit % n == 0 ? n : unit % 2 == 0 ? 2 : 1;
}

bool has_table_runs(const Rope& args, int run) {
  bool has_runs = !(args.interleaved && args.per_pair);
  for (int table : {Rope::kCos, Rope::kSin}) {
    has_runs &= args.column_strides[table] == 1 && starts_a_pack(args.tensors[table], run) &&
                args.layout.has_multiples_of(table, run);
  }
  return has_runs;
}

// Returns a plan for the fast kernel, if the input and the output consist of aligned packs.
std::optional<RopePlan> plan_packs(const Rope& args, int pack_size, const Device& device) {
  const int64_t n = pack_size;
  if (args.width % n != 0 || args.width > INT32_MAX / 2) return {};
  for (int tensor : {Rope::kInput, Rope::kOutput}) {
    if (args.column_strides[tensor] != 1 || !starts_a_pack(args.tensors[tensor], n)) return {};
  }
  for (int table : {Rope::kCos, Rope::kSin}) {
    if (args.table_width() * args.column_strides[table] > INT32_MAX) return {};
  }
  using Strides = Offsets<RopePlan::kOffsets>;
  const auto strides_of = [&](int dim, int64_t head_stride) {
    const Rope::Strides& own = args.layout.strides(dim);
    return Strides{own[0], own[1], own[2], own[3], 0, head_stride};
  };
  // Until there are enough threads to fill the GPU, each has one head.
  const bool is_large = args.count * args.width / n > device.sm_count * 1024;
  const int shared = is_large ? sharing_dim(args.layout) : -1;
  const int64_t heads = shared < 0 ? 1 : args.layout.size(shared);
  const int64_t head_step = ceil_div(heads, kMostHeads);
  // Returns the layout in which the shared dimension has `size` indices.
  const auto lay_out = [&](int64_t size) {
    PackLayout<RopePlan::kOffsets, 4> layout({n, 1, 1, n, 1, 1});
    layout.add_outer(args.width / n, {n, 0, 0, n, 1, 0});
    for (int dim = 0; dim < args.layout.rank(); ++dim) {
      layout.add_outer(dim == shared ? size : args.layout.size(dim),
                       strides_of(dim, dim == shared));
    }
    return layout;
  };
  if (!lay_out(heads).fits()) return {};
  const int run = run_length(args, n);
  const auto step_of = [&](int tensor) {
    return uint32_t(shared < 0 ? 0 : head_step * args.layout.strides(shared)[tensor] / n);
  };
  return RopePlan{{args.tensors[0], args.tensors[1], args.tensors[2], args.tensors[3]},
                  lay_out(head_step),
                  uint32_t(heads),
                  uint32_t(head_step),
                  step_of(Rope::kInput),
                  step_of(Rope::kOutput),
                  uint32_t(args.column_strides[Rope::kCos]),
                  uint32_t(args.column_strides[Rope::kSin]),
                  int(args.rotated / 2),
                  run,
                  args.per_pair,
                  args.transposed,
                  has_table_runs(args, run),
                  uint32_t(4 * device.sm_count * kElementwiseThreads / ceil_div(heads, head_step))};
}

}  // namespace

void launch(const Rope& args, Stream stream) {
  const auto try_packs = [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    constexpr int N = kPackSize<In, Out>;
    const std::optional<RopePlan> plan = plan_packs(args, N, device_facts(stream.device));
    if (!plan) return false;
    auto kernel =
        args.interleaved
            ? (plan->run == N ? rope_packs<true, N, In, Out> : rope_packs<true, 2, In, Out>)
        : plan->run == N ? rope_packs<false, N, In, Out>
        : plan->run == 4 ? rope_packs<false, 4, In, Out>
        : plan->run == 2 ? rope_packs<false, 2, In, Out>
                         : rope_packs<false, 1, In, Out>;
    Grid(plan->layout.count(), args.transposed, stream).run(stream, kernel, *plan);
    return true;
  };
  choose_kernel(args, Rope::kInput, Rope::kOutput, try_packs, [&](auto real) {
    const int64_t head_threads = ceil_div(args.width, 2);
    Grid(args.count * head_threads, args.transposed, stream)
        .run(stream, rope_elements<decltype(real)>, args, Divider(head_threads));
  });
}

}  // namespace torch_ops::cuda
