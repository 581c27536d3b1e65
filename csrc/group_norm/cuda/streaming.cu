// The group norm's streaming kernels, which read the input twice. They serve channels-last tensors,
// float64, and groups of any size.
//
// A pass takes three kernels. The first computes sums for each part of each channel, a small one
// from finish.cu adds them up, and the third writes the result. The first starts at the end of the
// tensor, so that the third finds the start in the L2 cache.
//
// The small kernel lets the third start only after the first has ended. By then the inputs are
// complete, so the third may start to read them before its own `pdl_wait`.
//
// A *column* is one of the eight positions in a thread's vectors. A column belongs to the same
// channel in all of those vectors. If pixels are adjacent, all eight columns belong to one channel.
#include "group_norm/cuda/walk.cuh"

namespace torch_ops::cuda {
namespace {

constexpr int kThreads = kGroupStreamingThreads;

// The number of blocks that should fit on an SM, which limits the registers of each thread.
constexpr int kBlocks = 3;

// Before sm_80 a thread waits for each of its copies, so a deep ring would gain nothing. Only
// device code may depend on this constant.
#if __CUDA_ARCH__ >= 800
constexpr bool kCopiesAreAsynchronous = true;
#else
constexpr bool kCopiesAreAsynchronous = false;
#endif

// The parts of a StreamingGroupPlan that the kernels need to find their tiles.
struct StreamingMap {
  Divider tiles, parts;
  int tile_channels, part_pixels;

  explicit StreamingMap(const StreamingGroupPlan& plan)
      : tiles(plan.tiles),
        parts(plan.parts),
        tile_channels(plan.tile_channels),
        part_pixels(plan.part_pixels) {}
};

// The channels and pixels that one block takes. Consecutive blocks take tiles that are consecutive
// in memory.
class Tile {
 public:
  int64_t part, first_channel;
  int channels;
  Walk walk;

  TORCH_OPS_DEVICE Tile(const GroupNormProblem& args, const StreamingMap& map, unsigned block,
                        bool is_packed) {
    const bool across = args.channels_last;
    const auto inner = (across ? map.tiles : map.parts).divide(block);
    const auto outer = (across ? map.parts : map.tiles).divide(inner.quotient);
    part = across ? outer.remainder : inner.remainder;
    first_channel = (across ? inner.remainder : outer.remainder) * map.tile_channels;
    channels = smaller(map.tile_channels, args.channels - first_channel);
    const int64_t first_pixel = part * map.part_pixels;
    const int pixels = smaller(map.part_pixels, args.pixels - first_pixel);

    const int along = threadIdx.x * (is_packed ? kVecSize : 1),
              pixel = across ? threadIdx.y : along;
    own_ = across ? along : threadIdx.y;
    walk = {outer.quotient,
            first_channel + own_,
            first_pixel + pixel,
            own_ < channels ? pixels - pixel : 0,
            channels - own_,
            int(across ? blockDim.y : blockDim.x * kVecSize),
            int(is_packed ? 1 : blockDim.x),
            across,
            is_packed};
  }

  TORCH_OPS_DEVICE static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  // Sets each column's value to `find(channel)` for its channel. One thread computes the value of
  // each channel, and the others read it from shared memory.
  template <class Value, class Find>
  TORCH_OPS_DEVICE void share(Value (&columns)[kVecSize], Find find) const {
    __shared__ Value table[kThreads];
    if (thread() < channels) table[thread()] = find(first_channel + thread());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) columns[i] = table[min(channel_of(i), channels - 1)];
  }

  // Returns the number of this thread's vectors in which the column exists.
  TORCH_OPS_DEVICE int count(int column) const {
    const int left = walk.pixels_left - (walk.channels_last ? 0 : column * walk.spread);
    return max(left + walk.step - 1, 0) >> (__ffs(walk.step) - 1);
  }

  // Adds `sums_of(column)` over all the block's columns that belong to a channel. One thread then
  // calls `write(channel, sums)` for that channel.
  template <class Sum, class SumsOf, class Write>
  TORCH_OPS_DEVICE void add_up(SumsOf sums_of, Write write) const {
    if (!walk.channels_last) {
      __shared__ typename Team<Sum, kThreads>::Shared shared;
      Sums<Sum, 2> sums = sums_of(0);
#pragma unroll
      for (int i = 1; i < kVecSize; ++i) sums = sums + sums_of(i);
      sums = Team<Sum, kThreads>(shared).sum(sums);
      if (threadIdx.x == 0 && own_ < channels) write(walk.channel, sums);
      return;
    }
    // The rows are padded, so that neighbouring lanes access different banks of shared memory.
    __shared__ Sums<Sum, 2> table[kVecSize][kThreads + 1];
    static_assert(sizeof(table) + kThreads * sizeof(float) <= kGroupStreamingStaticBytes);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) table[i][thread()] = sums_of(i);
    __syncthreads();
    const int lanes = blockDim.x, own = thread();
    if (own >= channels) return;
    const int column = walk.is_packed ? own % kVecSize : own >> (__ffs(lanes) - 1);
    Sums<Sum, 2> sums{};
#pragma unroll 4
    for (int at = walk.is_packed ? own / kVecSize : own & (lanes - 1); at < kThreads; at += lanes) {
      sums = sums + table[column][at];
    }
    write(first_channel + own, sums);
  }

 private:
  TORCH_OPS_DEVICE int channel_of(int column) const {
    return own_ + (walk.channels_last ? column * walk.spread : 0);
  }

  int own_;  // the channel of this thread's first column, counted from `first_channel`
};

// Reads a thread's vectors from one or two tensors. Packs are copied asynchronously into a ring of
// stages in shared memory, so that several are in flight without occupying registers. Vectors that
// are not packs are loaded directly.
template <bool kPacked, class... Read>
class Reader {
  static constexpr int kStageBytes = kThreads * (sizeof(Vec8<Read>) + ...);
  static constexpr int kStages = streaming_stages(kStageBytes, kCopiesAreAsynchronous);

 public:
  static int shared_bytes(const Device& device) {
    return kPacked ? plan_streaming_ring(kStageBytes, device) : 0;
  }

  template <class... Tensors>
  TORCH_OPS_DEVICE Reader(const Walk& walk, const Tensors&... tensors)
      : walk_(walk),
        next_{reinterpret_cast<const char*>(walk.start<Read>(tensors, 0))...},
        strides_{walk.step * tensors.pixel_stride * int(sizeof(Read))...} {
#pragma unroll
    for (int stage = 0; kPacked && stage < kStages; ++stage) fetch(stage, stage * kStageBytes);
  }

  // Calls `use(vector, elements...)` for each vector, with one Vec8 for each tensor. Elements that
  // do not exist are zero.
  template <class Use>
  TORCH_OPS_DEVICE void for_each(Use use) {
#pragma unroll 2
    for (int vector = 0, stage = 0; walk_.has(vector); ++vector) {
      await_copies_but<kStages - 1>();
      call(use, vector, stage, std::index_sequence_for<Read...>{});
      fetch(vector + kStages, stage);
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }
  }

  // Returns the first vector of the first tensor. Call it before `for_each`.
  TORCH_OPS_DEVICE auto first_vector() {
    await_copies_but<kStages - 1>();
    return call([](int, auto x) { return x; }, 0, 0, std::index_sequence<0>{});
  }

 private:
  // Returns this thread's address in a stage. The stage has one line for each pack of each tensor's
  // vector, and a line has room for one pack from every thread.
  TORCH_OPS_DEVICE uint32_t address(int stage, int line) const {
    return own_ + stage + line * kThreads * kPackBytes;
  }

  TORCH_OPS_DEVICE void fetch(int vector, int stage) {
    constexpr int kPacks[] = {Vec8<Read>::kPacks...};
#pragma unroll
    for (int tensor = 0, line = 0; tensor < sizeof...(Read); ++tensor) {
#pragma unroll
      for (int pack = 0; kPacked && pack < kPacks[tensor]; ++pack, ++line) {
        copy_async<uint4>(address(stage, line), next_[tensor] + pack * kPackBytes,
                          walk_.has(vector) ? kPackBytes : 0);
      }
      next_[tensor] += strides_[tensor];
    }
    commit_copies();
  }

  template <class T, int kTensor>
  TORCH_OPS_DEVICE Vec8<T> read(int vector, int stage) const {
    constexpr int kPacks[] = {Vec8<Read>::kPacks...};
    Vec8<T> found = {};
    if constexpr (kPacked) {
#pragma unroll
      for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
        found.packs[pack] =
            in_shared<Pack<T, Vec8<T>::N>>(address(stage, kTensor * kPacks[0] + pack));
      }
    } else {
      walk_.load(reinterpret_cast<const T*>(next_[kTensor]), vector, found);
    }
    return found;
  }

  template <class Use, size_t... kTensors>
  TORCH_OPS_DEVICE auto call(Use use, int vector, int stage,
                             std::index_sequence<kTensors...>) const {
    return use(vector, read<Read, kTensors>(vector, stage)...);
  }

  Walk walk_;
  const char* next_[sizeof...(Read)];
  int64_t strides_[sizeof...(Read)];
  uint32_t own_ = shared_memory() + Tile::thread() * kPackBytes;
};

// Stores a thread's vectors, which must be handed to it in order.
template <class T>
class Writer {
 public:
  TORCH_OPS_DEVICE Writer(const Walk& walk, const Images& tensor)
      : next_(walk.start<T>(tensor, 0)), stride_(walk.step * tensor.pixel_stride) {}

  template <class Element>
  TORCH_OPS_DEVICE void write(const Walk& walk, int vector, Element element) {
    walk.store(next_, vector, from_lanes(element));
    next_ += stride_;
  }

 private:
  T* next_;
  int64_t stride_;
};

template <class In, bool kPacked>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : kBlocks)
    group_norm_measure(const __grid_constant__ GroupNormForward args, StreamingMap map,
                       PartialSums<double> partials) {
  using Real = Compute<In>;
  const Tile tile(args, map, gridDim.x - 1 - blockIdx.x, kPacked);
  const Walk& walk = tile.walk;
  pdl_wait();
  pdl_launch_dependents();
  Reader<kPacked, In> reader(walk, args.input);
  Real group_pivots[kVecSize];
  tile.share(group_pivots, [&](int64_t channel) { return args.pivot_of<In>(walk.image, channel); });

  // Each column subtracts its own first element, and its sums are converted to the group's pivot in
  // double afterwards. When float64 is measured again, the group's pivot is the mean and is used as
  // it is.
  const Vec8<In> first = reader.first_vector();
  const Wide8<Real> pivots = from_lanes(
      [&](int i) { return sizeof(In) == 8 && args.has_first_mean ? group_pivots[i] : first[i]; });
  Sums<Real, 2> sums[kVecSize] = {};
  reader.for_each([&](int vector, const Vec8<In>& x) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (walk.has_element(vector, i)) add_offset(sums[i], x[i] - pivots[i]);
    }
  });
  tile.add_up<double>(
      [&](int i) {
        const Sums<double, 2> own{sums[i][0], sums[i][1]};
        return move_pivot(own, double(tile.count(kPacked ? 0 : i)),
                          double{pivots[i]} - group_pivots[i]);
      },
      [&](int64_t channel, auto total) {
        partials.of(args, walk.image, channel)[tile.part] = total;
      });
}

template <class In, class Out, bool kPacked>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : kBlocks)
    group_norm_apply(const __grid_constant__ GroupNormForward args, StreamingMap map) {
  using Real = Compute<In>;
  const Tile tile(args, map, blockIdx.x, kPacked);
  const Walk& walk = tile.walk;
  Reader<kPacked, In> reader(walk, args.input);
  pdl_wait();
  pdl_launch_dependents();
  ChannelAffine<Real> channels[kVecSize];
  tile.share(channels, [&](int64_t channel) { return args.affine_of<Real>(walk.image, channel); });
  dispatch_silu(args, [&](auto silu) {
    Writer<Out> writer(walk, args.output);
    reader.for_each([&](int vector, const Vec8<In>& x) {
      writer.write(walk, vector,
                   [&](int i) { return channel_output<silu.value>(channels[i], x[i]); });
    });
  });
}

template <class In, class Grad, bool kPacked>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : kBlocks)
    group_norm_measure_backward(const __grid_constant__ GroupNormBackward args, StreamingMap map,
                                PartialSums<Compute<In>> partials) {
  using Real = Compute<In>;
  const Tile tile(args, map, gridDim.x - 1 - blockIdx.x, kPacked);
  const Walk& walk = tile.walk;
  pdl_wait();
  pdl_launch_dependents();
  Reader<kPacked, In, Grad> reader(walk, args.input, args.grad_output);
  ChannelAffine<Real> channels[kVecSize];
  tile.share(channels, [&](int64_t channel) { return args.affine_of<Real>(walk.image, channel); });

  Sums<Real, 2> sums[kVecSize] = {};
  dispatch_silu(args, [&](auto silu) {
    reader.for_each([&](int, const Vec8<In>& x, const Vec8<Grad>& grad) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i)
        add_channel_terms<silu.value>(sums[i], channels[i], x[i], grad[i]);
    });
  });
  tile.add_up<Real>(
      [&](int i) { return sums[i]; },
      [&](int64_t channel, auto total) {
        const auto group = args.statistics_of<Real>(args.group_of(walk.image, channel));
        partials.of(args, walk.image, channel)[tile.part] = normalize_terms(total, group);
      });
}

template <class In, class Grad, bool kPacked>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : kBlocks)
    group_norm_apply_backward(const __grid_constant__ GroupNormBackward args, StreamingMap map,
                              const GroupPull<Compute<In>>* pulls) {
  using Real = Compute<In>;
  const Tile tile(args, map, blockIdx.x, kPacked);
  const Walk& walk = tile.walk;
  Reader<kPacked, In, Grad> reader(walk, args.input, args.grad_output);
  pdl_wait();
  pdl_launch_dependents();
  struct Column {
    ChannelAffine<Real> channel;
    GroupPull<Real> pull;
  } columns[kVecSize];
  tile.share(columns, [&](int64_t channel) {
    return Column{args.affine_of<Real>(walk.image, channel),
                  pulls[args.group_of(walk.image, channel)]};
  });
  dispatch_silu(args, [&](auto silu) {
    Writer<In> writer(walk, args.grad_input);
    reader.for_each([&](int vector, const Vec8<In>& x, const Vec8<Grad>& grad) {
      writer.write(walk, vector, [&](int i) {
        return input_gradient<silu.value>(columns[i].channel, columns[i].pull, x[i], grad[i]);
      });
    });
  });
}

class StreamingLaunch {
 public:
  StreamingLaunch(const GroupNormProblem& args, std::initializer_list<Images> tensors,
                  Stream stream)
      : args_(args),
        stream_(stream),
        is_packed_(args.input.dtype != DType::kFloat64 && are_packed(args, tensors)),
        plan_(plan_streaming_group(args.channels, args.pixels, args.channels_last, is_packed_)) {}

  int64_t parts() const { return plan_.parts; }

  // Calls `body(In{}, Other{}, packed)` with the element types of the input and of `other`, and a
  // constant that says whether the tensors move as packs.
  template <class Body>
  auto dispatch(const Images& other, Body body) const {
    return dispatch_floating(args_.input.dtype, [&](auto in) {
      return dispatch_beside<decltype(in)>(other.dtype, [&](auto type) {
        return is_packed_ ? body(in, type, std::bool_constant<sizeof(in) != 8>{})
                          : body(in, type, std::false_type{});
      });
    });
  }

  template <auto kKernel, class KernelReader, class Args, class... Rest>
  void run(const Args& args, const Rest&... rest) const {
    const int shared_bytes = KernelReader::shared_bytes(device_facts(stream_.device));
    lift_limits<kKernel>(shared_bytes, stream_);
    Launch(args.batch * plan_.tiles * plan_.parts, dim3(plan_.block.lanes, plan_.block.teams),
           stream_, shared_bytes)
        .run(kKernel, args, StreamingMap(plan_), rest...);
  }

 private:
  const GroupNormProblem& args_;
  Stream stream_;
  bool is_packed_;
  StreamingGroupPlan plan_;
};

}  // namespace

int64_t run_streaming(const GroupNormForward& args, Workspace workspace, Stream stream) {
  const StreamingLaunch launch(args, {args.input, args.output}, stream);
  const PartialSums<double> partials{static_cast<Sums<double, 2>*>(workspace.data), launch.parts()};
  if (const int64_t needed = partials.size(args, partials.parts); workspace.size < needed)
    return needed;
  launch.dispatch(args.output, [&](auto in, auto out, auto packed) {
    args.for_each_pivot([&](const GroupNormForward& look) {
      launch
          .run<group_norm_measure<decltype(in), packed.value>, Reader<packed.value, decltype(in)>>(
              look, partials);
      finish_statistics(look, partials, stream);
    });
    launch.run<group_norm_apply<decltype(in), decltype(out), packed.value>,
               Reader<packed.value, decltype(in)>>(args);
  });
  return 0;
}

int64_t run_streaming(const GroupNormBackward& args, Workspace workspace, Stream stream) {
  const StreamingLaunch launch(args, {args.input, args.grad_output, args.grad_input}, stream);
  return launch.dispatch(args.grad_output, [&](auto in, auto grad, auto packed) -> int64_t {
    using In = decltype(in);
    using Real = Compute<In>;
    const PartialSums<Real> partials{static_cast<Sums<Real, 2>*>(workspace.data), launch.parts()};
    const int64_t sums = partials.size(args, partials.parts),
                  needed = sums + 2 * args.batch * args.groups;
    if (workspace.size < needed) return needed;
    auto* pulls = reinterpret_cast<GroupPull<Real>*>(static_cast<Real*>(workspace.data) + sums);
    launch.run<group_norm_measure_backward<In, decltype(grad), packed.value>,
               Reader<packed.value, In, decltype(grad)>>(args, partials);
    if (args.grad_input) {
      finish_pulls(args, partials, pulls, stream);
      launch.run<group_norm_apply_backward<In, decltype(grad), packed.value>,
                 Reader<packed.value, In, decltype(grad)>>(args, pulls);
    }
    finish_parameter_grads(args, partials, bool(args.grad_input), stream);
    return 0;
  });
}

}  // namespace torch_ops::cuda
