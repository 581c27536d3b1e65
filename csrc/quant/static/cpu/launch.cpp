// Shares the work of static fake quantization among the CPU's threads.
#include "core/cpu/launch.h"

#include <vector>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {
namespace {

// Gives each thread a multiple of 512 elements, whose mask fills a cache line. Threads must not
// write to the same byte of the mask, and are slow if they write to the same line.
template <class Args>
void launch_elementwise(const Args& args, Pool pool,
                        void (*kernel)(const Args&, int64_t, int64_t)) {
  constexpr int64_t kUnit = 512;
  const int64_t count = args.pass.count;
  pool.parallel_for(ceil_div(count, kUnit), kGrainElements / kUnit,
                    [&](int64_t begin, int64_t end) {
                      kernel(args, begin * kUnit, std::min(end * kUnit, count));
                    });
}

// A task sums in the compute dtype, so this limit on its size bounds the rounding error. The limit
// does not depend on the number of threads, and so neither do the results.
constexpr int64_t kItemsPerTask = 256;

// Hands a segment's result to `args.finish`, in the compute dtype.
template <class Args>
void finish(const Args& args, const SegmentLayout::SegmentOffsets& segment, Pair<double> result) {
  if (args.dtype == DType::kFloat64) return args.finish(segment, result);
  args.finish(segment, Pair<float>{float(result.first), float(result.second)});
}

// Runs a reduction over segments (segments.h has the terms). Each task reduces one part of a slot's
// items. If a slot has several parts, a second loop merges them in order, in double.
template <class Args>
void launch_on_segments(const Args& args, const SegmentLayout& layout, Pool pool,
                        void (*kernel)(const Args&, const SegmentTiling&, const SegmentTask&)) {
  const SegmentTiling tiling(layout, kSegmentPiece);
  const int64_t parts = args.reads_input() ? ceil_div(tiling.items, kItemsPerTask) : 0;
  const int64_t segments = tiling.all_segments();
  const bool merges = args.has_results() && parts != 1;
  std::vector<Pair<double>> partial(merges ? parts * segments : 0);

  const int64_t task_elements =
      smaller(tiling.run, kSegmentPiece) * smaller(tiling.items, kItemsPerTask);
  const int64_t grain = ceil_div(kGrainElements, task_elements);
  pool.parallel_for(parts * tiling.slots, grain, [&](int64_t begin, int64_t end) {
    Pair<double> results[kSegmentPiece];
    for (int64_t number = begin; number < end; ++number) {
      const int64_t part = number / tiling.slots, slot_number = number % tiling.slots;
      const SegmentTiling::Slot slot =
          tiling.across ? tiling.slot_at<true>(slot_number) : tiling.slot_at<false>(slot_number);
      kernel(args, tiling,
             {slot, part * kItemsPerTask, smaller((part + 1) * kItemsPerTask, tiling.items),
              merges ? &partial[part * segments + slot.first_segment] : results});
      for (int i = 0; args.has_results() && !merges && i < slot.width; ++i) {
        finish(args, slot.segment(tiling, i), results[i]);
      }
    }
  });
  if (!merges) return;
  pool.parallel_for(segments, ceil_div(kGrainElements, parts + 1), [&](int64_t begin, int64_t end) {
    for (int64_t segment = begin; segment < end; ++segment) {
      Pair<double> result = Args::template nothing<double>();
      for (int64_t part = 0; part < parts; ++part) {
        result = Args::merge(result, partial[part * segments + segment]);
      }
      finish(args, tiling.segment_at(segment), result);
    }
  });
}

}  // namespace

void launch(const QuantForward& args, Pool pool) {
  launch_elementwise(args, pool, kernels().quant_forward);
}

void launch(const QuantBackward& args, Pool pool) {
  launch_elementwise(args, pool, kernels().quant_backward);
}

int64_t launch(const QuantGradients& args, const SegmentLayout& layout, Workspace, Pool pool) {
  launch_on_segments(args, layout, pool, kernels().quant_gradients);
  return 0;
}

int64_t launch(const Observation& args, const SegmentLayout& layout, Workspace, Pool pool) {
  launch_on_segments(args, layout, pool, kernels().quant_range);
  return 0;
}

}  // namespace torch_ops::cpu
