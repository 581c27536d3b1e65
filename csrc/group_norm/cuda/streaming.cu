// The group norm in two reads, for channels-last and for groups of any size.
//
// One kernel measures each part of each channel, a small one adds the parts up, and a third applies
// the result. The first starts from the end, so that the third finds the start in the L2 cache.
//
// Each of a thread's eight columns keeps its channel from vector to vector. Where pixels are
// adjacent, all eight have the same.
#include "group_norm/cuda/walk.cuh"

namespace torch_ops::cuda {
namespace {

constexpr int kThreads = kGroupStreamingThreads;

// The vectors of each tensor that a thread has in flight.
constexpr int batch_of(int bytes_per_element) {
  return bytes_per_element <= 4 ? 4 : bytes_per_element <= 8 ? 2 : 1;
}

struct StreamingMap {
  Divider tiles, parts;
  int tile_channels, part_pixels;
  bool is_packed;

  StreamingMap(const StreamingGroupPlan& plan, bool is_packed)
      : tiles(plan.tiles),
        parts(plan.parts),
        tile_channels(plan.tile_channels),
        part_pixels(plan.part_pixels),
        is_packed(is_packed) {}
};

// A block's channels and pixels. Blocks follow each other as those do in memory.
class Tile {
 public:
  int64_t part, first_channel;
  int channels;
  Walk walk;

  TORCH_OPS_DEVICE Tile(const GroupNormProblem& args, const StreamingMap& map, unsigned block) {
    const bool across = args.channels_last;
    const auto inner = (across ? map.tiles : map.parts).divide(block);
    const auto outer = (across ? map.parts : map.tiles).divide(inner.quotient);
    part = across ? outer.remainder : inner.remainder;
    first_channel = (across ? inner.remainder : outer.remainder) * map.tile_channels;
    channels = smaller(map.tile_channels, args.channels - first_channel);
    const int64_t first_pixel = part * map.part_pixels;
    const int pixels = smaller(map.part_pixels, args.pixels - first_pixel);

    const int along = threadIdx.x * (map.is_packed ? kVecSize : 1),
              pixel = across ? threadIdx.y : along;
    own_ = across ? along : threadIdx.y;
    walk = {outer.quotient,
            first_channel + own_,
            first_pixel + pixel,
            own_ < channels ? pixels - pixel : 0,
            channels - own_,
            int(across ? blockDim.y : blockDim.x * kVecSize),
            int(map.is_packed ? 1 : blockDim.x),
            across,
            map.is_packed};
  }

  TORCH_OPS_DEVICE static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

  // Gives each column `find(channel)`, which one thread works out for each channel.
  template <class Value, class Find>
  TORCH_OPS_DEVICE void share(Value (&columns)[kVecSize], Find find) const {
    __shared__ Value table[kThreads];
    if (thread() < channels) table[thread()] = find(first_channel + thread());
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) columns[i] = table[min(channel_of(i), channels - 1)];
  }

  // How many of the thread's vectors have the column.
  TORCH_OPS_DEVICE int count(int column) const {
    const int left = walk.pixels_left - (walk.channels_last ? 0 : column * walk.spread);
    return max(left + walk.step - 1, 0) >> (__ffs(walk.step) - 1);
  }

  // Adds `sums_of(column)` over each channel's columns, and calls `write(channel, sums)`.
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
    // Padded, so that the lanes' stores fall into different banks.
    __shared__ Sums<Sum, 2> table[kVecSize][kThreads + 1];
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

  int own_;  // the first column's channel, within the block's
};

template <class In>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : 3)
    group_norm_measure(const __grid_constant__ GroupNormForward args, StreamingMap map,
                       PartialSums<double> partials) {
  using Real = Compute<In>;
  constexpr int kBatch = batch_of(sizeof(In));
  const Tile tile(args, map, gridDim.x - 1 - blockIdx.x);
  const Walk& walk = tile.walk;
  pdl_wait();
  pdl_launch_dependents();
  Vec8<In> x[kBatch] = {};
  walk.load(args.input, 0, x);
  Real group_pivots[kVecSize];
  tile.share(group_pivots, [&](int64_t channel) { return args.pivot_of<In>(walk.image, channel); });

  // A column's own pivot is its first element.
  const Vec8<In> pivots = x[0];
  Sums<Real, 2> sums[kVecSize] = {};
  for (int first = 0; walk.has(first); first += kBatch) {
    if (first > 0) walk.load(args.input, first, x);
#pragma unroll
    for (int v = 0; v < kBatch; ++v) {
      if (walk.has(first + v, kVecSize - 1)) {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) add_offset(sums[i], x[v][i] - pivots[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          if (walk.has(first + v, i)) add_offset(sums[i], x[v][i] - pivots[i]);
        }
      }
    }
  }
  tile.add_up<double>(
      [&](int i) {
        const Sums<double, 2> own{sums[i][0], sums[i][1]};
        return move_pivot(own, double(tile.count(i)), double{pivots[i]} - group_pivots[i]);
      },
      [&](int64_t channel, auto total) {
        partials.of(args, walk.image, channel)[tile.part] = total;
      });
}

template <class In>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : 3)
    group_norm_apply(const __grid_constant__ GroupNormForward args, StreamingMap map) {
  using Real = Compute<In>;
  constexpr int kBatch = batch_of(sizeof(In));
  const Tile tile(args, map, blockIdx.x);
  const Walk& walk = tile.walk;
  pdl_wait();
  pdl_launch_dependents();
  Vec8<In> x[kBatch] = {};
  walk.load(args.input, 0, x);
  ChannelAffine<Real> channels[kVecSize];
  tile.share(channels, [&](int64_t channel) { return args.affine_of<Real>(walk.image, channel); });

  for (int first = 0; walk.has(first); first += kBatch) {
    if (first > 0) walk.load(args.input, first, x);
#pragma unroll
    for (int v = 0; v < kBatch; ++v) {
      if (!walk.has(first + v)) break;
      Wide8<Real> y;
      dispatch_silu(args, [&](auto silu) {
        y = from_lanes([&](int i) { return channel_output<silu.value>(channels[i], x[v][i]); });
      });
      dispatch_beside<In>(args.output.dtype, [&](auto type) {
        walk.store(walk.start<decltype(type)>(args.output, first + v), first + v, y);
      });
    }
  }
}

// Calls `use(vector, x, grad)` for the thread's vectors, after `set_up`, which the first loads
// cover.
template <class In, class Grad, class SetUp, class Use>
TORCH_OPS_DEVICE void for_each_pair(const GroupNormBackward& args, const Walk& walk, SetUp set_up,
                                    Use use) {
  constexpr int kBatch = batch_of(sizeof(In) + sizeof(Grad));
  Vec8<In> x[kBatch] = {};
  Vec8<Grad> grad[kBatch];
  const auto load = [&](int first) {
#pragma unroll
    for (Vec8<Grad>& vector : grad) vector = {};
    walk.load(args.input, first, x);
    walk.load(args.grad_output, first, grad);
  };
  pdl_wait();
  pdl_launch_dependents();
  load(0);
  set_up();
  for (int first = 0; walk.has(first); first += kBatch) {
    if (first > 0) load(first);
#pragma unroll
    for (int v = 0; v < kBatch; ++v) {
      if (walk.has(first + v)) use(first + v, x[v], grad[v]);
    }
  }
}

template <class In, class Grad>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : 2)
    group_norm_measure_backward(const __grid_constant__ GroupNormBackward args, StreamingMap map,
                                PartialSums<Compute<In>> partials) {
  using Real = Compute<In>;
  const Tile tile(args, map, gridDim.x - 1 - blockIdx.x);
  const int64_t image = tile.walk.image;
  ChannelAffine<Real> channels[kVecSize];
  Sums<Real, 2> sums[kVecSize] = {};
  for_each_pair<In, Grad>(
      args, tile.walk,
      [&] { tile.share(channels, [&](int64_t own) { return args.affine_of<Real>(image, own); }); },
      [&](int, const Vec8<In>& x, const Vec8<Grad>& grad) {
        dispatch_silu(args, [&](auto silu) {
#pragma unroll
          for (int i = 0; i < kVecSize; ++i) {
            add_channel_terms<silu.value>(sums[i], channels[i], x[i], grad[i]);
          }
        });
      });
  tile.add_up<Real>([&](int i) { return sums[i]; },
                    [&](int64_t channel, auto total) {
                      const auto group = args.statistics_of<Real>(args.group_of(image, channel));
                      partials.of(args, image, channel)[tile.part] = normalize_terms(total, group);
                    });
}

template <class In, class Grad>
__global__ void __launch_bounds__(kThreads, sizeof(In) == 8 ? 1 : 2)
    group_norm_apply_backward(const __grid_constant__ GroupNormBackward args, StreamingMap map,
                              const GroupPull<Compute<In>>* pulls) {
  using Real = Compute<In>;
  struct Column {
    ChannelAffine<Real> channel;
    GroupPull<Real> pull;
  } columns[kVecSize];
  const Tile tile(args, map, blockIdx.x);
  const Walk& walk = tile.walk;
  const auto column_of = [&](int64_t channel) {
    return Column{args.affine_of<Real>(walk.image, channel),
                  pulls[args.group_of(walk.image, channel)]};
  };
  for_each_pair<In, Grad>(
      args, walk, [&] { tile.share(columns, column_of); },
      [&](int vector, const Vec8<In>& x, const Vec8<Grad>& grad) {
        Wide8<Real> gradient;
        dispatch_silu(args, [&](auto silu) {
          gradient = from_lanes([&](int i) {
            return input_gradient<silu.value>(columns[i].channel, columns[i].pull, x[i], grad[i]);
          });
        });
        walk.store(walk.start<In>(args.grad_input, vector), vector, gradient);
      });
}

template <class Kernel, class Args, class... Rest>
void launch_streaming(Kernel kernel, const StreamingGroupPlan& plan, Stream stream,
                      const Args& args, const Rest&... rest) {
  Launch(args.batch * plan.tiles * plan.parts, dim3(plan.block.lanes, plan.block.teams), stream)
      .run(kernel, args, rest...);
}

}  // namespace

int64_t run_streaming(const GroupNormForward& args, Workspace workspace, Stream stream) {
  const bool is_packed = are_packed(args, {args.input, args.output});
  const auto plan = plan_streaming_group(args.channels, args.pixels, args.channels_last, is_packed);
  const PartialSums<double> partials{static_cast<Sums<double, 2>*>(workspace.data), plan.parts};
  if (const int64_t needed = partials.size(args, plan.parts); workspace.size < needed)
    return needed;
  const StreamingMap map(plan, is_packed);
  dispatch_floating(args.input.dtype, [&](auto in) {
    launch_streaming(group_norm_measure<decltype(in)>, plan, stream, args, map, partials);
    finish_statistics(args, partials, stream);
    launch_streaming(group_norm_apply<decltype(in)>, plan, stream, args, map);
  });
  return 0;
}

int64_t run_streaming(const GroupNormBackward& args, Workspace workspace, Stream stream) {
  const bool is_packed = are_packed(args, {args.input, args.grad_output, args.grad_input});
  const auto plan = plan_streaming_group(args.channels, args.pixels, args.channels_last, is_packed);
  const StreamingMap map(plan, is_packed);
  return dispatch_floating(args.input.dtype, [&](auto in) -> int64_t {
    using In = decltype(in);
    using Real = Compute<In>;
    const PartialSums<Real> partials{static_cast<Sums<Real, 2>*>(workspace.data), plan.parts};
    const int64_t sums = partials.size(args, plan.parts),
                  needed = sums + 2 * args.batch * args.groups;
    if (workspace.size < needed) return needed;
    auto* pulls = reinterpret_cast<GroupPull<Real>*>(static_cast<Real*>(workspace.data) + sums);
    dispatch_beside<In>(args.grad_output.dtype, [&](auto grad) {
      using Grad = decltype(grad);
      launch_streaming(group_norm_measure_backward<In, Grad>, plan, stream, args, map, partials);
      if (!args.grad_input) return;
      finish_pulls(args, partials, pulls, stream);
      launch_streaming(group_norm_apply_backward<In, Grad>, plan, stream, args, map, pulls);
    });
    finish_parameter_grads(args, partials, stream);
    return 0;
  });
}

}  // namespace torch_ops::cuda
