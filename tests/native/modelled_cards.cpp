// Checks the launch planners against the limits of a modelled GPU, without needing a real one.
// test_plans.py builds this program and runs it for each card in its table.
//
// The five arguments describe the card: its number of SMs, the threads of an SM, the KB of shared
// memory for a block and for an SM, and the number of SMs that a cluster can span. The program
// plans for many widths and element sizes, and prints a line for each limit that a plan breaks. At
// the end it prints how many plans of each kind it has checked.
#include <cstdio>
#include <cstdlib>
#include <map>

#include "group_norm/cuda/plan.h"
#include "norm/cuda/crosswise/plan.h"
#include "norm/cuda/resident/backward_plan.h"
#include "norm/cuda/resident/forward_plan.h"
#include "norm/cuda/rotated/plan.h"
#include "norm/cuda/spread/plan.h"
#include "norm/cuda/streaming/plan.h"
#include "quant/dynamic/cuda/plan.h"

using namespace torch_ops;
using namespace torch_ops::cuda;

namespace {

Device device;
int sm_threads, sm_shared_bytes, most_cluster_blocks;
constexpr int kStaticSharedBytes = 5 << 10;  // an upper bound on any Team::Shared
constexpr int kReservedSharedBytes = 1024;   // the driver reserves this for each block
// The case that is being checked: the width of a row, and the size of an element.
int64_t width;
int bytes;
std::map<std::string, int> seen;

#define REQUIRE(condition) \
  if (!(condition)) std::printf("%s, width %ld, %d bytes: %s\n", kind, width, bytes, #condition)

void check_block(const char* kind, BlockShape block, int cluster_blocks = 1) {
  ++seen[kind];
  REQUIRE(block.threads() > 0 && block.threads() <= 1024 && block.threads() % kWarpSize == 0);
  REQUIRE(block.lanes % kWarpSize == 0 || kWarpSize % block.lanes == 0);
  REQUIRE(cluster_blocks >= 1 && cluster_blocks <= most_cluster_blocks);
}

void check_forward(const char* kind, std::optional<ForwardPlan> plan, int64_t row_packs) {
  if (!plan) return;
  check_block(kind, plan->block, plan->cluster_blocks);
  REQUIRE(plan->block.threads() * plan->cluster_blocks <= kForwardClusterThreads);
  REQUIRE(plan->packs_per_thread * plan->block.lanes >= plan->block_packs);
  REQUIRE(int64_t{plan->block_packs} * plan->cluster_blocks >= row_packs);
  REQUIRE(plan->cluster_blocks == 1 || plan->block_packs * (plan->cluster_blocks - 1) < row_packs);
}

// Checks the group norm's plans, for images that have `width` pixels.
void check_group_norms() {
  for (int64_t channels : {1, 10, 40, 1280}) {
    for (bool is_packed : {false, true}) {
      const char* kind = "resident group";
      const int vectors = resident_vectors(bytes);
      if (const auto plan = plan_resident_group(channels, width, vectors, is_packed, device)) {
        check_block(kind, plan->block, plan->cluster_blocks);
        REQUIRE(plan->block.threads() * plan->cluster_blocks <= kGroupClusterThreads);
        REQUIRE(plan->block.lanes * plan->cluster_blocks >= channels * plan->channel_threads);
        REQUIRE(plan->channel_threads * vectors * kGroupVecSize >= width);
        REQUIRE(plan->block.lanes % plan->sum_lanes == 0);
      }
      kind = "streaming group";
      for (bool channels_last : {false, true}) {
        const auto plan = plan_streaming_group(channels, width, channels_last, is_packed);
        check_block(kind, plan.block);
        REQUIRE(plan.tile_channels <= plan.block.threads() &&
                plan.part_pixels * plan.parts >= width);
      }
      // Only the backward pass reads 8 bytes for each element, and its table of sums is smaller.
      const int stage_bytes = kGroupStreamingThreads * kGroupVecSize * bytes;
      const int ring = plan_streaming_ring(stage_bytes, device);
      REQUIRE((bytes < 8 ? kGroupStreamingStaticBytes : 20 << 10) + ring <= device.shared_bytes);
      // The kernels for cards with 99 KB or more are compiled for a deep ring.
      REQUIRE(ring >= stage_bytes * streaming_stages(stage_bytes, device.shared_bytes >= 99 << 10));
    }
  }
}

void check_forward_plans(int pack_size) {
  const int64_t packs = width / pack_size;
  const int shared_bytes = device.shared_bytes - kStaticSharedBytes;
  if (width % pack_size == 0) {
    const char* kind = "direct forward";
    check_forward("add forward", plan_direct_forward(packs, pack_size, bytes, true, device), packs);
    for (int parameter_bytes : {bytes, 4}) {
      const auto plan = plan_direct_forward(packs, pack_size, parameter_bytes, false, device);
      check_forward(kind, plan, packs);
      REQUIRE(plan || packs > 8192);  // every card can hold a row of 128 KB in registers
      REQUIRE(!plan || plan->block.threads() <= forward_threads(plan->packs_per_thread));
      REQUIRE(!plan || plan->cluster_blocks == 1 || forward_has_clusters(plan->packs_per_thread));
    }
  }
  check_forward("peeled forward", plan_peeled_forward(packs, 2 * pack_size + 2, device), packs);
  for (int column_bytes : {0, bytes}) {
    const char* kind = "staged forward";
    const StagingNeeds needs{bytes, bytes, column_bytes, column_bytes > 0, 49};
    const auto plan = plan_staged_forward(width, pack_size, needs, shared_bytes, device);
    check_forward(kind, plan, packs);
    REQUIRE(!plan || plan->block.teams * plan->block_packs * kPackBytes <= shared_bytes);
  }
}

void check_backward(const char* kind, BackwardKind path, int pack_size, StagingNeeds needs) {
  const int real_bytes = std::max(bytes, 4);
  const BackwardProblem problem{
      path, width, pack_size, bytes, real_bytes, needs, device.shared_bytes - kStaticSharedBytes};
  const auto plan = plan_backward(problem, device);
  if (!plan) return;
  check_block(kind, plan->block, plan->cluster_blocks);
  const int threads = plan->block.threads(), blocks = plan->blocks_per_sm;
  const int columns = plan->words_per_thread * 4 / real_bytes;
  const int shared_bytes = threads * (plan->stages * (columns * needs.read_bytes + 2 * real_bytes) +
                                      columns * needs.written_bytes);
  REQUIRE(shared_bytes + kStaticSharedBytes <= device.shared_bytes);
  REQUIRE(blocks * (shared_bytes + kReservedSharedBytes) <= sm_shared_bytes);
  REQUIRE(blocks * threads <= std::min(sm_threads, backward_threads(plan->words_per_thread)));
  REQUIRE(!problem.is_heavy() || blocks * threads <= heavy_threads(path, pack_size));
  REQUIRE(columns * plan->block.lanes >= plan->block_packs * pack_size);
  REQUIRE(int64_t{plan->block_packs} * pack_size * plan->cluster_blocks >= width);

  const int resident = plan->resident_splits(device), period = problem.period(plan->block.teams);
  const SplitPlan splits = plan_periodic_splits(1 << 20, period, resident, 2 * resident);
  REQUIRE(splits.splits > 0 && splits.splits * plan->cluster_blocks <= blocks * device.sm_count);
  REQUIRE(splits.splits % (splits.launches == 1 ? period : period - 1) == 0);
  // If the recommended workspace were too small for these splits, SMs would stay idle without any
  // error.
  const int kinds = path == BackwardKind::kGatedAdd ? 3 : 2;
  const int64_t sums = kinds * round_up(width, 4) * splits.splits * splits.launches;
  REQUIRE(sums <= plan_partial_sums(width << 20, width, device.sm_count));
  if (!wants_tail(width << 30, width, device.sm_count)) return;
  REQUIRE(period == 1 && 2 * sums <= plan_partial_sums(width << 30, width, device.sm_count));
  for (int64_t tiles : {int64_t{splits.splits}, 100 * splits.splits + width, int64_t{1} << 40}) {
    const int tail = plan_tail(tiles, splits.splits);
    REQUIRE(tail >= 0 && tail < tiles && (tiles - tail) % splits.splits == 0);
  }
}

void check_fusions(int pack_size) {
  if (width % pack_size != 0 || bytes == 8) return;
  check_backward("gated add backward", BackwardKind::kGatedAdd, pack_size, {4 * bytes});
  for (int size : {pack_size, 4}) {
    check_backward("rotated backward", BackwardKind::kRotated, size, {2 * bytes});
  }
  const char* kind = "rotated forward";
  for (int inner_rows : {1, 9, 11, 24}) {
    const auto plan = plan_rotated_forward(width, inner_rows);
    if (!plan) return;
    check_block(kind, plan->block);
    REQUIRE(plan->block.threads() <= kRotatedThreads && inner_rows % plan->rounds == 0);
    REQUIRE(plan->block.lanes * kRotatedColumns >= width);
  }
}

void check_crosswise(int pack_size) {
  const char* kind = "crosswise";
  for (int variant = 0; variant < 4 && width % kCrosswiseColumns == 0 && bytes < 8; ++variant) {
    const bool backward = variant & 1;
    const auto plan =
        plan_crosswise(width, pack_size, bytes, 3 - backward, backward, variant & 2, device);
    if (!plan) continue;
    check_block(kind, {plan->bands, plan->sharer_threads});
    REQUIRE(!backward || plan->bands * plan->sharer_threads <= kCrosswiseBackwardThreads);
    REQUIRE(plan->shared_bytes <= device.shared_bytes);
    REQUIRE(plan->sharer_threads * kCrosswiseColumns >= width);
  }
}

void check_spread(int columns, int stage_bytes) {
  const char* kind = "spread";
  const int shared_bytes = device.shared_bytes - 1024;
  const auto plan = plan_spread(1000, width, columns, stage_bytes, shared_bytes, device);
  if (!plan) return;
  check_block(kind, {plan->workers + kWarpSize, 1});
  REQUIRE(plan->workers <= kSpreadWarps * kWarpSize);
  // The blocks wait for each other, so they would hang unless all can run at once.
  REQUIRE(plan->splits * plan->blocks <= device.sm_count);
  REQUIRE(plan->workers / kWarpSize * plan->stages * plan->stage_bytes <= shared_bytes);
  REQUIRE(plan->stages > plan->ahead && plan->stages - plan->ahead <= kMaxSpreadLag);
  REQUIRE(plan->workers * columns >= plan->block_width);
  REQUIRE(int64_t{plan->block_width} * plan->blocks >= width);
}

void check_quantizers(int pack_size) {
  const char* kind = "segments";
  for (bool across : {false, true}) {
    SegmentLayout layout;
    layout.across = across;
    layout.run = width;
    layout.segment_count = across ? 1 : 7;
    layout.member_count = across ? 5000 : 3;
    const SegmentTiling tiling(layout, pack_size);
    const SegmentPlan plan = plan_segments(tiling, 4, device);
    check_block(kind, {plan.lanes, plan.slots_per_block});
    REQUIRE(plan.slot_blocks * plan.slots_per_block >= tiling.slots);
    REQUIRE(plan.parts * plan.items_per_part >= tiling.items);
  }
  kind = "dynamic";
  GroupLayout groups{100, width, {1, 1, 1}, {}};
  groups.starts.add_outer(groups.count, {width, width, width, 1});
  const StreamingPlan streaming = plan_streaming(groups);
  check_block(kind, {streaming.lanes, streaming.threads / streaming.lanes});
  if (const auto plan = plan_resident<Half>({}, false, groups)) {
    check_block(kind, {plan->lanes, plan->threads / plan->lanes});
    REQUIRE(plan->lanes * (kFewVecs<Half> << plan->holds_many) * 8 >= width);
  }
  groups.rows = 128;
  groups.row_steps = {width, width, width};
  if (const auto plan = plan_tiles<Half>({}, groups)) {
    check_block(kind, {plan->threads, 1});
    REQUIRE(8 << plan->lane_bits >= width);
    REQUIRE(plan->threads * kTileVecs<Half> >= groups.rows << plan->lane_bits);
  }
  GroupLayout columns{100, width, {100, 100, 100}, {}};
  columns.starts.add_outer(columns.count, {1, 1, 1, 1});
  if (const auto plan = plan_crosswise_groups({}, columns)) {
    check_block(kind, {plan->columns, plan->lanes});
    REQUIRE(plan->lanes * plan->vecs * 8 >= width);
  }
}

}  // namespace

int main(int, char** arguments) {
  const int sm_count = std::atoi(arguments[1]), sms_in_group = std::atoi(arguments[5]);
  sm_threads = std::atoi(arguments[2]);
  sm_shared_bytes = std::atoi(arguments[4]) << 10;
  most_cluster_blocks = std::min(sms_in_group, kMaxClusterBlocks);
  device = {sm_count, std::atoi(arguments[3]) << 10, sms_in_group > 1, true, {0, sm_count}};
  for (int blocks = 2; blocks <= most_cluster_blocks; ++blocks) {
    device.resident_clusters[blocks] =
        sm_count / sms_in_group * (sms_in_group / blocks) + sm_count % sms_in_group / blocks;
  }

  for (int64_t step = 1; step < 3 << 20; step += 1 + step / 40) {
    for (int64_t unit : {1, 8, 1024}) {
      for (int element_bytes : {2, 4, 8}) {
        width = round_up(step, unit);
        bytes = element_bytes;
        const int pack_size = kPackBytes / bytes;
        check_forward_plans(pack_size);
        for (int tensors : {2, 3}) {
          const bool is_packed = width % pack_size == 0;
          check_backward(is_packed ? "direct backward" : "peeled backward",
                         is_packed ? BackwardKind::kDirect : BackwardKind::kPeeled, pack_size,
                         {tensors * bytes});
          check_backward("staged backward", BackwardKind::kStaged, pack_size,
                         {tensors * bytes, bytes, bytes, true, 49});
          const int columns = 64 / std::max(bytes, 4);
          if (width > 73728) check_spread(columns, kWarpSize * (tensors * columns * bytes + 16));
        }
        if (width > 131072) check_spread(64 / bytes, kWarpSize * 68);
        check_fusions(pack_size);
        check_crosswise(pack_size);
        check_group_norms();
        check_block("streaming", plan_streaming_block(width));
        check_quantizers(pack_size);
      }
    }
  }
  for (const auto& [kind, count] : seen) std::printf("saw %s: %d\n", kind.c_str(), count);
}
