// Launch heuristics of the dynamic fake-quantization kernels, measured on an H100.
#pragma once

#include "quant/dynamic/args.h"
#include "quant/static/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kMaxResidentLanes = 1024;

// The Vec8s of each tensor that a thread holds: 32 bytes of them, or 64.
template <class T>
constexpr int kFewVecs = 4 / sizeof(T);

// A team of `lanes` threads keeps a group in registers. One that is wider than a warp has a block
// to itself.
struct ResidentPlan {
  int lanes, threads;
  bool holds_many;
  bool has_empty_vecs;  // whether it holds many, and no lane needs them all
  bool is_unaligned;    // whether it moves elements, for want of whole, aligned Vec8s
  // A block asks the L2 cache for the input that lies this many groups ahead, unless that is 0.
  int lookahead;
};

// Empty for groups whose elements are apart, or do not fit.
template <class T>
std::optional<ResidentPlan> plan_resident(const SchemePass& pass, bool after_float8,
                                          const GroupLayout& layout) {
  const void* tensors[] = {pass.input, pass.grad, pass.written};
  ResidentPlan plan{};
  plan.is_unaligned = layout.members % 8 != 0;
  for (int role = 0; role < 3; ++role) {
    constexpr int kPack = kPackBytes / sizeof(T);
    if (layout.steps[role] != 1) return std::nullopt;
    plan.is_unaligned |= layout.origin[role] % kPack != 0 ||
                         !layout.starts.has_multiples_of(role, kPack) ||
                         !is_pack_aligned(tensors[role]);
  }
  // A mask and inner groups need neighbours in one thread, and short groups are mostly padding.
  constexpr int kLeastUnalignedMembers = 16, kLeastUnalignedLanes = 8;
  if (plan.is_unaligned && (pass.mask || after_float8 || layout.members < kLeastUnalignedMembers)) {
    return std::nullopt;
  }
  const int64_t vecs = ceil_div(layout.members, 8);

  // More Vec8s a thread spread the cost of the scale, as long as the lanes still fill sectors.
  plan.holds_many = !pass.grad && (vecs >= 16 || plan.is_unaligned);
  int64_t lanes = ceil_div(vecs, kFewVecs<T> << plan.holds_many);
  if (plan.is_unaligned) lanes = std::max<int64_t>(lanes, smaller(vecs, kLeastUnalignedLanes));
  if (after_float8) {
    const int64_t inner_lanes = pass.inner_members / 8;
    if (inner_lanes * 8 != pass.inner_members ||
        power_of_two(inner_lanes, kWarpSize) != inner_lanes) {
      return std::nullopt;
    }
    lanes = std::max(lanes, inner_lanes);
  }
  if (lanes > kMaxResidentLanes) return std::nullopt;
  plan.lanes = lanes > kWarpSize ? round_up(lanes, kWarpSize) : power_of_two(lanes, kWarpSize);
  plan.has_empty_vecs = plan.holds_many && vecs <= plan.lanes * (2 * kFewVecs<T> - 1);
  plan.threads = plan.lanes > kWarpSize ? plan.lanes : 128;
  // No prefetch in a backward pass, which has enough in flight, or for one lane, which has no time.
  const bool is_dense =
      layout.starts.has_step(GroupLayout::kInput, layout.members) && is_pack_aligned(pass.input);
  constexpr int kLookaheadBytes = 3 << 20;
  const bool looks_ahead = is_dense && !pass.grad && plan.lanes > 1;
  plan.lookahead = looks_ahead ? kLookaheadBytes / (layout.members * sizeof(T)) : 0;
  return plan;
}

constexpr int kMaxStreamingThreads = 512;

// With `across`, a warp's lanes take 32 groups that are neighbours in memory, and a team is one
// lane of each warp.
struct StreamingPlan {
  int lanes, threads;
  bool across;
};

inline StreamingPlan plan_streaming(const GroupLayout& layout) {
  constexpr int kRole = GroupLayout::kWritten, kVecsPerThread = 4;
  const bool across = layout.count > 1 && layout.starts.strides(0)[kRole] < layout.steps[kRole];
  const int64_t wanted = ceil_div(layout.members, 8 * kVecsPerThread);
  const int lanes = power_of_two(wanted, kMaxStreamingThreads / (across ? kWarpSize : 1));
  return {lanes, across ? lanes * kWarpSize : lanes > kWarpSize ? lanes : kQuantThreads, across};
}

}  // namespace torch_ops::cuda
