// The group norm's resident kernels, for tensors whose pixels are adjacent. A team keeps a whole
// group in registers, so the input is read only once.
#include "group_norm/cuda/walk.cuh"
#include "norm/cuda/resident/forward_plan.h"

namespace torch_ops::cuda {
namespace {

using GroupTeam = Team<float, kGroupClusterThreads, true>;

// Tells each thread of a launch its group, its channel and its vectors.
class ResidentMap {
 public:
  ResidentMap(const GroupNormProblem& args, const ResidentGroupPlan& plan, bool is_packed)
      : all_groups_(args.batch * args.groups),
        groups_(args.groups),
        channel_threads_(plan.channel_threads),
        sum_lanes_(plan.sum_lanes),
        is_packed_(is_packed) {}

  TORCH_OPS_DEVICE static int64_t group() { return int64_t{blockIdx.x} * blockDim.y + threadIdx.y; }
  TORCH_OPS_DEVICE bool has_group() const { return group() < all_groups_; }
  TORCH_OPS_DEVICE static unsigned rank() { return blockIdx.y * blockDim.x + threadIdx.x; }
  TORCH_OPS_DEVICE int sum_lanes() const { return sum_lanes_; }
  TORCH_OPS_DEVICE unsigned place_in_channel() const { return rank() % channel_threads_; }

  TORCH_OPS_DEVICE bool has_channel(const GroupNormProblem& args) const {
    return has_group() && rank() / channel_threads_ < args.group_channels.divisor();
  }

  // An idle thread gets channel 0 and no pixels, so that it can load a weight without a check.
  TORCH_OPS_DEVICE Walk walk(const GroupNormProblem& args) const {
    const auto [image, within] = groups_.divide(group());
    const int pixel = place_in_channel() * (is_packed_ ? kVecSize : 1), threads = channel_threads_;
    const bool is_busy = has_channel(args);
    const int64_t channel = within * args.group_channels.divisor() + rank() / channel_threads_;
    return {image,
            is_busy ? channel : 0,
            pixel,
            is_busy ? int(args.pixels) - pixel : 0,
            0,
            threads * kVecSize,
            is_packed_ ? 1 : threads,
            false,
            is_packed_};
  }

 private:
  int64_t all_groups_;
  Divider groups_;
  unsigned channel_threads_;
  int sum_lanes_;
  bool is_packed_;
};

// Lets each block prefetch into the L2 cache the part of a dense tensor that a later block will
// read, as the resident layer norm does. For a tensor that is not dense and aligned, it does
// nothing.
class GroupLookahead {
 public:
  GroupLookahead(const GroupNormProblem& args, const Images& tensor, const ResidentGroupPlan& plan,
                 int tensors_read) {
    const bool is_dense =
        tensor.channel_stride == args.pixels && tensor.image_stride == args.channels * args.pixels;
    if (!is_dense || !is_pack_aligned(tensor.data)) return;
    const int64_t group_bytes = args.group_size() * element_bytes(tensor.dtype);
    const int distance = lookahead_bytes(tensors_read);
    start_ = tensor.as<char>() + distance;
    tile_bytes_ = plan.block.teams * group_bytes;
    share_bytes_ = tile_bytes_ / plan.cluster_blocks & -kPackBytes;
    tiles_ = std::max<int64_t>(args.batch * args.groups * group_bytes - distance, 0) / tile_bytes_;
  }

  TORCH_OPS_DEVICE void prefetch() const {
    if (blockIdx.x >= tiles_ || threadIdx.x != 0 || threadIdx.y != 0 || share_bytes_ == 0) return;
    const int64_t offset = int64_t{blockIdx.x} * tile_bytes_ + blockIdx.y * share_bytes_;
    prefetch_to_l2(start_ + (offset & -kPackBytes), share_bytes_);
  }

 private:
  const char* start_ = nullptr;
  unsigned tiles_ = 0;
  int tile_bytes_ = 0, share_bytes_ = 0;
};

template <class In>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    group_norm_forward_resident(const __grid_constant__ GroupNormForward args,
                                RowConstants<float> constants, ResidentMap map,
                                GroupLookahead lookahead) {
  constexpr int kVectors = resident_vectors(sizeof(In));
  __shared__ GroupTeam::Shared shared;
  GroupTeam team(shared);
  const Walk walk = map.walk(args);
  Vec8<In> x[kVectors] = {};
  pdl_wait();
  walk.load(args.input, x);
  pdl_launch_dependents();
  lookahead.prefetch();
  const float weight = args.weight_of<float>(walk.channel),
              bias = args.bias_of<float>(walk.channel);
  team.assemble();

  const auto elements = [&](auto visit) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (walk.has(v) && walk.has_element(v, kVecSize - 1)) {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) visit(x[v][i], true);
      } else if (walk.has(v)) {
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) visit(x[v][i], walk.has_element(v, i));
      }
      x[v].forget_widened();
    }
  };
  const Normalizer<float> normalize = constants.normalizer(
      row_moments(team, constants, constants.inverse_width, elements, elements));
  const GroupStatistics<float> group{normalize.mean, normalize.rstd, normalize.shift};
  if (map.rank() == 0 && map.has_group()) args.statistics_of<float>(map.group()) = group;

  const ChannelAffine<float> channel = args.affine(group, weight, bias);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (!walk.has(v)) break;
    Wide8<float> y;
    dispatch_silu(args, [&](auto silu) {
      y = from_lanes([&](int i) { return channel_output<silu.value>(channel, x[v][i]); });
    });
    dispatch_beside<In>(args.output.dtype, [&](auto type) {
      walk.store(walk.start<decltype(type)>(args.output, v), v, y);
    });
  }
}

template <class In, class Grad>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    group_norm_backward_resident(const __grid_constant__ GroupNormBackward args, float inverse_size,
                                 ResidentMap map, PartialSums<float> partials,
                                 GroupLookahead of_input, GroupLookahead of_grad) {
  constexpr int kVectors = resident_vectors(sizeof(In) + sizeof(Grad));
  __shared__ GroupTeam::Shared shared;
  GroupTeam team(shared);
  const Walk walk = map.walk(args);
  Vec8<In> x[kVectors] = {};
  Vec8<Grad> grad[kVectors] = {};
  pdl_wait();
  walk.load(args.input, x);
  walk.load(args.grad_output, grad);
  pdl_launch_dependents();
  of_input.prefetch();
  of_grad.prefetch();
  const GroupStatistics<float> group = args.statistics_of<float>(map.has_group() ? map.group() : 0);
  const float weight = args.weight_of<float>(walk.channel);
  const auto channel = args.affine(group, weight, args.bias_of<float>(walk.channel));
  team.assemble();

  Sums<float, 2> sums{};
  dispatch_silu(args, [&](auto silu) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (!walk.has(v)) break;
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        add_channel_terms<silu.value>(sums, channel, x[v][i], grad[v][i]);
      }
      x[v].forget_widened();
      grad[v].forget_widened();
    }
  });
  sums = normalize_terms(sums, group);
  if (partials.sums) {
    const Sums<float, 2> part = sum_lanes<kWarpSize>(sums, map.sum_lanes());
    const unsigned place = map.place_in_channel();
    if (map.has_channel(args) && (place & (map.sum_lanes() - 1)) == 0) {
      partials.of(args, walk.image, walk.channel)[place >> (__ffs(map.sum_lanes()) - 1)] = part;
    }
  }
  if (!args.grad_input) return;

  sums =
      team.sum(walk.has(0) ? Sums<float, 2>{sums[0] * weight, sums[1] * weight} : Sums<float, 2>{});
  const auto pull = GroupPull<float>::of(group, sums[0] * inverse_size, sums[1] * inverse_size);
  In* to = walk.start<In>(args.grad_input, 0);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (!walk.has(v)) break;
    Wide8<float> gradient;
    dispatch_silu(args, [&](auto silu) {
      gradient = from_lanes(
          [&](int i) { return input_gradient<silu.value>(channel, pull, x[v][i], grad[v][i]); });
    });
    walk.store(to + v * walk.step, v, gradient);
  }
}

template <auto kKernel, class... Args>
void launch_resident(const ResidentGroupPlan& plan, Stream stream, const GroupNormProblem& problem,
                     const Args&... args) {
  if (plan.cluster_blocks > kPortableClusterBlocks) lift_limits<kKernel>(0, stream);
  const int64_t tiles = ceil_div(problem.batch * problem.groups, plan.block.teams);
  Launch(dim3(tiles, plan.cluster_blocks), dim3(plan.block.lanes, plan.block.teams), stream)
      .as_clusters()
      .run(kKernel, args...);
}

auto plan_for(const GroupNormProblem& args, int bytes, bool is_packed, Stream stream) {
  return plan_resident_group(args.group_channels.divisor(), args.pixels, resident_vectors(bytes),
                             is_packed, stream_facts(stream));
}

}  // namespace

std::optional<int64_t> try_resident(const GroupNormForward& args, Workspace, Stream stream) {
  const bool is_packed = are_packed(args, {args.input, args.output});
  const auto plan = plan_for(args, element_bytes(args.input.dtype), is_packed, stream);
  if (!plan) return std::nullopt;
  const RowConstants<float> constants({.eps = args.eps, .centered = true}, args.group_size());
  dispatch_beside<float>(args.input.dtype, [&](auto in) {
    launch_resident<group_norm_forward_resident<decltype(in)>>(
        *plan, stream, args, args, constants, ResidentMap(args, *plan, is_packed),
        GroupLookahead(args, args.input, *plan, 1));
  });
  return 0;
}

std::optional<int64_t> try_resident(const GroupNormBackward& args, Workspace workspace,
                                    Stream stream) {
  const bool is_packed = are_packed(args, {args.input, args.grad_output, args.grad_input});
  const int bytes = element_bytes(args.input.dtype) + element_bytes(args.grad_output.dtype);
  const auto plan = plan_for(args, bytes, is_packed, stream);
  if (!plan) return std::nullopt;
  PartialSums<float> partials{nullptr, plan->parts()};
  if (args.grad_weight || args.grad_bias) {
    if (const int64_t needed = partials.size(args, partials.parts); workspace.size < needed) {
      return needed;
    }
    partials.sums = static_cast<Sums<float, 2>*>(workspace.data);
  }
  dispatch_beside<float>(args.input.dtype, [&](auto in) {
    dispatch_beside<decltype(in)>(args.grad_output.dtype, [&](auto grad) {
      launch_resident<group_norm_backward_resident<decltype(in), decltype(grad)>>(
          *plan, stream, args, args, float(1.0 / args.group_size()),
          ResidentMap(args, *plan, is_packed), partials, GroupLookahead(args, args.input, *plan, 2),
          GroupLookahead(args, args.grad_output, *plan, 2));
    });
  });
  finish_parameter_grads(args, partials, false, stream);
  return 0;
}

}  // namespace torch_ops::cuda
