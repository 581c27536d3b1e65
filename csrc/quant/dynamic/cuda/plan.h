// The launch plans of the dynamic schemes' four CUDA kernels. Their constants were measured on an
// H100. A Vec8 is eight neighbouring elements, and a lane is one thread of a group's team.
#pragma once

#include "quant/dynamic/args.h"
#include "quant/static/cuda/plan.h"

namespace torch_ops::cuda {

constexpr int kMaxResidentLanes = 1024;

// The number of Vec8s of each tensor that a thread of the resident kernel holds, which come to 32
// bytes. With `holds_many`, it holds twice as many.
template <class T>
constexpr int kFewVecs = 4 / sizeof(T);

// A team of `lanes` threads keeps a group in registers, and a block has `threads` threads. A team
// that is wider than a warp has a block to itself.
struct ResidentPlan {
  int lanes, threads;
  bool holds_many;      // whether a thread holds 64 bytes rather than 32
  bool has_empty_vecs;  // whether it holds many, and the last Vec8 is empty in every lane
  bool is_unaligned;    // whether elements move one by one, as the Vec8s are not whole and aligned
  // A block prefetches into the L2 cache the input that lies this many groups ahead. With 0, it
  // prefetches nothing.
  int lookahead;
};

// Returns whether every row of every group consists of whole Vec8s, and starts at an aligned pack
// in each tensor. In a tensor of codes, a row must start at a multiple of 8 codes.
template <class T>
bool has_aligned_rows(const SchemePass& pass, const GroupLayout& layout) {
  const void* tensors[] = {pass.input, pass.grad, pass.written};
  bool is_aligned = layout.members % 8 == 0;
  for (int role = 0; role < 3; ++role) {
    const int unit =
        role == GroupLayout::kWritten && pass.writes_codes ? 8 : kPackBytes / sizeof(T);
    is_aligned &= layout.origin[role] % unit == 0 && layout.starts.has_multiples_of(role, unit) &&
                  (layout.rows == 1 || layout.row_steps[role] % unit == 0) &&
                  is_pack_aligned(tensors[role]);
  }
  return is_aligned;
}

// Returns no plan if a group's members are not adjacent, or do not fit in a block's registers.
template <class T>
std::optional<ResidentPlan> plan_resident(const SchemePass& pass, bool after_float8,
                                          const GroupLayout& layout) {
  for (int role = 0; role < 3; ++role) {
    if (!layout.is_adjacent(role)) return std::nullopt;
  }
  ResidentPlan plan{};
  plan.is_unaligned = !has_aligned_rows<T>(pass, layout);
  // In the unaligned kernel, neighbouring elements go to different threads. A mask, codes and the
  // inner groups of `after_float8` all need them in one thread. In a short group, most of that
  // kernel's work would be padding.
  constexpr int kLeastUnalignedMembers = 16, kLeastUnalignedLanes = 8;
  if (plan.is_unaligned &&
      (pass.mask || pass.writes_codes || after_float8 || layout.members < kLeastUnalignedMembers)) {
    return std::nullopt;
  }
  const int64_t vecs = ceil_div(layout.members, 8);

  // Every thread computes the scale, so more Vec8s for each thread spread that cost. The group must
  // still have enough lanes for each of their accesses to fill a memory sector.
  plan.holds_many = !pass.grad && (vecs >= 16 || plan.is_unaligned);
  int64_t lanes = ceil_div(vecs, kFewVecs<T> << plan.holds_many);
  if (plan.is_unaligned) lanes = std::max<int64_t>(lanes, smaller(vecs, kLeastUnalignedLanes));
  if (after_float8) {
    // An inner group is reduced with shuffles, so its Vec8s must be a power of two that fits a
    // warp.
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
  // A backward pass does not prefetch, because it has enough loads in flight already. Neither does
  // a team of one lane, which has no time to spare for it.
  const bool is_dense =
      layout.starts.has_step(GroupLayout::kInput, layout.members) && is_pack_aligned(pass.input);
  constexpr int kLookaheadBytes = 3 << 20;
  const bool looks_ahead = is_dense && !pass.grad && plan.lanes > 1;
  plan.lookahead = looks_ahead ? kLookaheadBytes / (layout.members * sizeof(T)) : 0;
  return plan;
}

constexpr int kMaxCrosswiseGroupThreads = 512;

// A block takes `columns` groups that are neighbours in memory, and gives them to neighbouring
// threads. Each group has `lanes` threads, and each of those holds `vecs` consecutive Vec8s of it.
struct CrosswiseGroupPlan {
  int columns, lanes, vecs;
};

// Returns a plan only if the groups run across the input's memory, consist of whole Vec8s, and fit
// in a block's registers.
inline std::optional<CrosswiseGroupPlan> plan_crosswise_groups(const SchemePass& pass,
                                                               const GroupLayout& layout) {
  constexpr int kInput = GroupLayout::kInput, kWritten = GroupLayout::kWritten;
  const bool is_across =
      layout.count > 1 && layout.starts.strides(0)[kInput] < layout.steps[kInput];
  if (!is_across || layout.rows > 1 || layout.members % 8 != 0 || pass.mask) return std::nullopt;
  if (pass.writes_codes &&
      (layout.origin[kWritten] % 8 != 0 || !layout.starts.has_multiples_of(kWritten, 8))) {
    return std::nullopt;
  }
  const int vecs = layout.members % 32 == 0 && !pass.grad ? 4 : 2;
  const int64_t lanes = ceil_div(layout.members, 8 * vecs);
  // The kernel computes each address with one instruction, for which the steps in bytes must fit in
  // 32 bits.
  const int64_t longest = std::max({layout.steps[0], layout.steps[1], layout.steps[2]});
  if (lanes > kMaxCrosswiseGroupThreads / kWarpSize || longest > INT32_MAX / 8) return std::nullopt;
  return CrosswiseGroupPlan{lanes == 1 ? 128 : lanes <= 4 ? 64 : kWarpSize, int(lanes), vecs};
}

constexpr int kMaxTileThreads = 512;

// The number of Vec8s of a tile that a thread holds, which come to 128 bytes.
template <class T>
constexpr int kTileVecs = 16 / sizeof(T);

// A block holds one tile, and 2^lane_bits of its threads share each row.
struct TilePlan {
  int lane_bits, threads;
};

template <class T>
std::optional<TilePlan> plan_tiles(const SchemePass& pass, const GroupLayout& layout) {
  const bool has_adjacent_rows =
      layout.steps[GroupLayout::kInput] == 1 && layout.steps[GroupLayout::kWritten] == 1;
  if (layout.rows == 1 || pass.grad || !has_adjacent_rows || !has_aligned_rows<T>(pass, layout)) {
    return std::nullopt;
  }
  const int lanes = power_of_two(layout.members / 8, 2 * kMaxTileThreads);
  const int64_t threads = round_up(lanes * ceil_div(layout.rows, kTileVecs<T>), kWarpSize);
  if (threads > kMaxTileThreads) return std::nullopt;
  return TilePlan{__builtin_ctz(lanes), int(threads)};
}

constexpr int kMaxStreamingThreads = 512;

// A team of `lanes` threads shares a group, and a block has `threads` threads. With `across`, the
// threads of a warp take 32 groups that are neighbours in memory, and a team consists of one thread
// from each warp.
struct StreamingPlan {
  int lanes, threads;
  bool across;
  Divider row_vecs;  // the number of Vec8s in each row of a group
};

inline StreamingPlan plan_streaming(const GroupLayout& layout) {
  constexpr int kRole = GroupLayout::kWritten, kVecsPerThread = 4;
  const bool across = layout.count > 1 && layout.starts.strides(0)[kRole] < layout.steps[kRole];
  const int64_t wanted = ceil_div(layout.members * layout.rows, 8 * kVecsPerThread);
  const int lanes = power_of_two(wanted, kMaxStreamingThreads / (across ? kWarpSize : 1));
  return {lanes,
          across              ? lanes * kWarpSize
          : lanes > kWarpSize ? lanes
                              : kQuantThreads,
          across, Divider(ceil_div(layout.members, 8))};
}

}  // namespace torch_ops::cuda
