// The CUDA kernels of the rotary position embedding (RoPE).
//
// In the fast kernel, a thread has one pack of a head. Each element is rotated as if it were the
// first member of its pair, which gives the second member's result too if that member's sine is
// negated. A thread thus writes exactly the pack that it owns, wherever the pairs begin and end.
#include <numeric>
#include <optional>

#include "elementwise/cuda/walks.cuh"

namespace torch_ops::cuda {
namespace {

#include "elementwise/rotation.inl"

// A thread has only one pack in flight, which is too little to keep memory busy. A block therefore
// prefetches the input of the block that starts this many blocks per SM later.
constexpr int kLookaheadBlocks = 4;
// One prefetch serves this many packs, so only a block's first warps pay for finding addresses.
constexpr int kPrefetchPacks = 2;

struct RopePlan {
  // A pack of a head. The tables' offsets count elements, and the others' count packs.
  struct Place {
    SmallOffsets<Rope::kTensors> head;
    uint32_t pack;
  };

  ElementwiseTensor tensors[Rope::kTensors];
  PackLayout<Rope::kTensors, 3> heads;
  SmallDivider head_packs;
  uint32_t places;
  uint32_t cos_stride, sin_stride;  // within a row of a table
  int half;                         // the number of pairs
  int run;                          // the length of a `Run`
  bool per_pair, transposed;
  bool has_table_runs;  // the entries of a run are adjacent and aligned
  uint32_t lookahead;   // in threads

  TORCH_OPS_DEVICE Place place(uint32_t index) const {
    const uint32_t head = head_packs.quotient(index);
    return {heads.offsets_at(head), index - head * head_packs.divisor()};
  }

  template <class T, int N>
  TORCH_OPS_DEVICE T* pack(int tensor, const Place& place) const {
    return tensors[tensor].as<T>() + uint64_t{place.head[tensor] + place.pack} * N;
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

// Loads the partners of the pack that starts at `own`, in a rotation by halves. A neighbouring
// thread loads them as its own pack, so this causes no traffic beyond the L1 cache.
template <int kRun, int N, class In>
TORCH_OPS_DEVICE Pack<In, N> load_partners(const RopePlan& plan, const In* own, int column) {
  In partners[N];
#pragma unroll
  for (int i = 0; i < N; i += kRun) {
    const Run run(plan, column + i);
    const In* address = own + (run.is_rotated ? run.partner - column : 0);
    if constexpr (kRun == 1) {
      partners[i] = *address;
    } else {
      memcpy(partners + i, load_cached<kRun>(address).words, kRun * sizeof(In));
    }
  }
  return Pack<In, N>::of_elements(partners);
}

// The cosines and the signed sines of the N elements of a pack.
template <bool kInterleaved, int kRun, int N>
struct Entries {
  float cos[N], sin[N];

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
      const Run run(plan, column + i / kRun * kRun);
      const auto load = [&](int table, uint32_t stride, bool of_partner, float* values) {
        uint32_t index = uint32_t(column + i) / (kStep / kCount);
        if (!kInterleaved && of_partner) index = run.partner + i % kRun;
        const uint32_t offset = place.head[table] + (run.is_rotated ? index : 0) * stride;
        const Table* address = plan.tensors[table].as<Table>() + offset;
        if constexpr (kCount == 1) {
          values[0] = values[kStep - 1] = widen(*address);
        } else {
          const Pack<Table, kCount> pack = load_cached<kCount>(address);
#pragma unroll
          for (int k = 0; k < kCount; ++k) values[k] = pack[k];
        }
      };
      // With one entry for each pair, the second half takes the entries of the first.
      const bool shares = plan.per_pair && !run.is_first_half;
      load(Rope::kCos, plan.cos_stride, shares, cos + i);
      load(Rope::kSin, plan.sin_stride, plan.per_pair ? shares : plan.transposed, sin + i);
    }
  }
};

template <bool kInterleaved, int kRun, class In, class Out>
__global__ void __launch_bounds__(kElementwiseThreads, resident_blocks(kRun < 4 ? 5 : 6))
    rope_packs(Grid grid, const __grid_constant__ RopePlan plan) {
  constexpr int N = kPackSize<In, Out>;
  const uint32_t index = grid.own_index<uint32_t>();
  if (index >= plan.places) return;
  const RopePlan::Place place = plan.place(index);
  const int column = place.pack * N;
  const In* input = plan.pack<In, N>(Rope::kInput, place);
  if (grid.starts_early()) prefetch_line_to_l2(input);
  pdl_wait();
  pdl_launch_dependents();

  const Pack<In, N> own = load_once<N>(input);
  const Pack<In, N> partners = kInterleaved ? own : load_partners<kRun, N>(plan, input, column);
  // An index before the first place wraps around, and is then too large.
  const uint32_t later = index + threadIdx.x * (kPrefetchPacks - 1) +
                         (grid.from_end ? -plan.lookahead : plan.lookahead);
  if (threadIdx.x * kPrefetchPacks < kElementwiseThreads && later < plan.places) {
    prefetch_line_to_l2(plan.pack<In, N>(Rope::kInput, plan.place(later)));
  }
  Entries<kInterleaved, kRun, N> entries;
  using Narrow = Narrower<In, Out>;
  if (sizeof(Narrow) == 4 || plan.tensors[Rope::kCos].dtype == DType::kFloat32) {
    entries.template load<float>(plan, place, column);
  } else {
    entries.template load<Narrow>(plan, place, column);
  }

  float output[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Rotation<float> rotation{entries.cos[i], entries.sin[i]};
    const float rotated = rotation.first(own[i], partners[kInterleaved ? i ^ 1 : i]);
    output[i] = Run(plan, column + i / kRun * kRun).is_rotated ? rotated : own[i];
  }
  store(plan.pack<Out, N>(Rope::kOutput, place), Pack<Out, N>::of(output));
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

// Returns the length of a run, for packs of `n` elements. Interleaved pairs have kernels only for
// whole packs and for single pairs.
int run_length(const Rope& args, int n) {
  if (args.interleaved) return args.rotated % n == 0 ? n : 2;
  return std::gcd(args.rotated / 2, n);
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
std::optional<RopePlan> plan_packs(const Rope& args, int n, const Device& device) {
  const int64_t places = args.count * args.width / n;
  if (args.rotated == 0 || args.width % n != 0) return {};
  if (args.width > INT32_MAX / 2 || places > INT32_MAX) return {};
  for (int tensor : {Rope::kInput, Rope::kOutput}) {
    if (args.column_strides[tensor] != 1 || !starts_a_pack(args.tensors[tensor], n)) return {};
  }
  for (int table : {Rope::kCos, Rope::kSin}) {
    if (args.table_width() * args.column_strides[table] > INT32_MAX) return {};
  }
  PackLayout<Rope::kTensors, 3> heads({n, 1, 1, n});
  for (int dim = 0; dim < args.layout.rank(); ++dim) {
    heads.add_outer(args.layout.size(dim), args.layout.strides(dim));
  }
  if (!heads.fits()) return {};
  const int run = run_length(args, n);
  return RopePlan{{args.tensors[0], args.tensors[1], args.tensors[2], args.tensors[3]},
                  heads,
                  SmallDivider(args.width / n),
                  uint32_t(places),
                  uint32_t(args.column_strides[Rope::kCos]),
                  uint32_t(args.column_strides[Rope::kSin]),
                  int(args.rotated / 2),
                  run,
                  args.per_pair,
                  args.transposed,
                  has_table_runs(args, run),
                  uint32_t(kLookaheadBlocks * device.sm_count * kElementwiseThreads)};
}

template <bool kInterleaved, class In, class Out, int... kRuns>
void launch_packs(const RopePlan& plan, Stream stream) {
  dispatch_constant<kRuns...>(plan.run, [&](auto run) {
    Grid(plan.places, plan.transposed, stream)
        .run(stream, rope_packs<kInterleaved, decltype(run)::value, In, Out>, plan);
  });
}

}  // namespace

void launch(const Rope& args, Stream stream) {
  const auto try_packs = [&](auto in, auto out) {
    using In = decltype(in);
    using Out = decltype(out);
    constexpr int N = kPackSize<In, Out>;
    const std::optional<RopePlan> plan = plan_packs(args, N, device_facts(stream.device));
    if (!plan) return false;
    args.interleaved ? launch_packs<true, In, Out, N, 2>(*plan, stream)
                     : launch_packs<false, In, Out, N, 4, 2, 1>(*plan, stream);
    return true;
  };
  choose_kernel(args, Rope::kInput, Rope::kOutput, try_packs, [&](auto real) {
    const int64_t head_threads = ceil_div(args.width, 2);
    Grid(args.count * head_threads, args.transposed, stream)
        .run(stream, rope_elements<decltype(real)>, args, Divider(head_threads));
  });
}

}  // namespace torch_ops::cuda
