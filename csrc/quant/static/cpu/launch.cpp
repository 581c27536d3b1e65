// Shares fake quantization's work out among threads.
#include "core/cpu/launch.h"

#include <vector>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {
namespace {

// Threads must not share a mask byte, and should not share a cache line of them.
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

// A task's sums are in the compute dtype, so this bounds their error. It does not depend on the
// thread count, and so the results do not either.
constexpr int64_t kItemsPerTask = 256;

template <class Args>
void finish(const Args& args, const CellLayout::CellOffsets& cell, Pair<double> result) {
  if (args.dtype == DType::kFloat64) return args.finish(cell, result);
  args.finish(cell, Pair<float>{float(result.first), float(result.second)});
}

template <class Args>
void launch_on_cells(const Args& args, const CellLayout& layout, Pool pool,
                     void (*kernel)(const Args&, const CellWalk&, const CellTask&)) {
  const CellWalk walk(layout, kCellPiece);
  const int64_t parts = args.reads_input() ? ceil_div(walk.items, kItemsPerTask) : 0;
  const int64_t cells = walk.all_cells();
  const bool merges = args.has_results() && parts != 1;
  std::vector<Pair<double>> partial(merges ? parts * cells : 0);

  const int64_t task_elements = smaller(walk.run, kCellPiece) * smaller(walk.items, kItemsPerTask);
  const int64_t grain = ceil_div(kGrainElements, task_elements);
  pool.parallel_for(parts * walk.slots, grain, [&](int64_t begin, int64_t end) {
    Pair<double> results[kCellPiece];
    for (int64_t number = begin; number < end; ++number) {
      const int64_t part = number / walk.slots, slot_number = number % walk.slots;
      const CellWalk::Slot slot =
          walk.across ? walk.slot_at<true>(slot_number) : walk.slot_at<false>(slot_number);
      kernel(args, walk,
             {slot, part * kItemsPerTask, smaller((part + 1) * kItemsPerTask, walk.items),
              merges ? &partial[part * cells + slot.first_cell] : results});
      for (int i = 0; args.has_results() && !merges && i < slot.width; ++i) {
        finish(args, slot.cell(walk, i), results[i]);
      }
    }
  });
  if (!merges) return;
  pool.parallel_for(cells, ceil_div(kGrainElements, parts + 1), [&](int64_t begin, int64_t end) {
    for (int64_t cell = begin; cell < end; ++cell) {
      Pair<double> result = Args::template nothing<double>();
      for (int64_t part = 0; part < parts; ++part) {
        result = Args::merge(result, partial[part * cells + cell]);
      }
      finish(args, walk.cell_at(cell), result);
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

int64_t launch(const QuantGradients& args, const CellLayout& layout, Workspace, Pool pool) {
  launch_on_cells(args, layout, pool, kernels().quant_gradients);
  return 0;
}

int64_t launch(const Observation& args, const CellLayout& layout, Workspace, Pool pool) {
  launch_on_cells(args, layout, pool, kernels().quant_range);
  return 0;
}

}  // namespace torch_ops::cpu
