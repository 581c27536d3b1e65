// Cuts the elementwise ops into tiles, and shares the tiles among the CPU's threads.
#include "core/cpu/launch.h"

#include <memory>

#include "elementwise/cpu/tiles.h"

namespace torch_ops::cpu {
namespace {

constexpr int64_t kTileElements = 8192;

// One dimension of a layout, cut into pieces of `step` indices. A dimension that the layout does
// not have is a single index.
template <class Args>
struct Cut {
  int64_t size = 1, step, pieces = 1;
  typename Args::Strides strides{};

  Cut(const typename Args::Dims& layout, int dim, int64_t most) : step(1) {
    if (dim >= layout.rank()) return;
    size = layout.size(dim);
    step = std::clamp<int64_t>(most, 1, size);
    pieces = ceil_div(size, step);
    strides = layout.strides(dim);
  }

  // Moves `offsets` to the start of a piece, and returns the piece's length.
  int64_t enter(int64_t piece, typename Args::Strides& offsets) const {
    offsets.advance(piece * step, strides);
    return std::min(step, size - piece * step);
  }
};

// Returns the layout of the dimensions other than `first` and `second`.
template <class Dims>
Dims without(const Dims& layout, int first, int second) {
  Dims rest;
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (dim != first && dim != second) rest.add_outer(layout.size(dim), layout.strides(dim));
  }
  return rest;
}

// Returns the dimension, from `first` on, along which some tensor is contiguous although its
// columns are not. Tiles that take their rows from it use each cache line of that tensor in full.
// Returns -1 if there is none.
template <class Args>
int crosswise_dim(const Args& args, const typename Args::Strides& column_strides, int first) {
  for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
    for (int dim = first; column_strides[tensor] > 1 && dim < args.layout.rank(); ++dim) {
      if (args.layout.strides(dim)[tensor] == 1) return dim;
    }
  }
  return -1;
}

// Runs a kernel that treats all elements alike. The layout's innermost dimension gives the columns.
template <class Args, class Kernel>
void run_on_elements(const Args& args, Kernel kernel, Pool pool) {
  const int crosswise = crosswise_dim(args, args.layout.strides(0), 1);
  const int row_dim = std::max(crosswise, 1);
  const Cut<Args> columns(args.layout, 0, crosswise < 0 ? kTileElements : 128);
  const Cut<Args> rows(args.layout, row_dim, kTileElements / columns.step);
  const auto rest = without(args.layout, 0, row_dim);
  const int64_t plane = columns.pieces * rows.pieces;
  const int64_t tiles = args.count / (columns.size * rows.size) * plane;
  const int64_t grain = ceil_div(kGrainElements, args.count / tiles);
  pool.parallel_for(tiles, grain, [&](int64_t begin, int64_t end) {
    ElementwiseTiles<Args> runner(args, rows.strides, columns.strides);
    for (int64_t index = begin; index < end; ++index) {
      auto offsets = rest.offsets_at(index / plane);
      const int64_t height = rows.enter(index % plane / columns.pieces, offsets);
      const int64_t width = columns.enter(index % columns.pieces, offsets);
      runner.run(offsets, height, width, [&](const ElementwiseTile& tile) { kernel(args, tile); });
    }
  });
}

// The terms of a gate's gradient are cut into parts of a fixed size, whose sums are then added in
// order and in double. The result therefore does not depend on the number of threads.
template <class Gate, class Real>
void run_gated_add_backward(const GatedAddBackward& args, Pool pool) {
  using A = GatedAddBackward;
  constexpr int64_t kPartTerms = 64;
  const Cut<A> columns(args.layout, 0, args.layout.strides(0)[A::kGradOutput] > 1 ? 128 : 4096);
  const int64_t parts = ceil_div(args.terms, kPartTerms);
  const int64_t tiles = args.count / columns.size * parts * columns.pieces;
  const std::unique_ptr<Real[]> partials(args.grad_gate ? new Real[parts * args.count] : nullptr);
  const int64_t tile_elements = columns.step * std::clamp<int64_t>(args.terms, 1, kPartTerms);
  pool.parallel_for(
      tiles, ceil_div(kGrainElements, tile_elements), [&](int64_t begin, int64_t end) {
        ElementwiseTiles<A> runner(args, args.summed.strides(0), columns.strides);
        for (int64_t index = begin; index < end; ++index) {
          const int64_t piece = index % columns.pieces, part = index / columns.pieces % parts;
          const int64_t first = index / columns.pieces / parts * columns.size;
          auto offsets = args.layout.offsets_at(first);
          const int64_t width = columns.enter(piece, offsets);
          Real* sums =
              partials ? &partials[part * args.count + first + piece * columns.step] : nullptr;
          if (sums) std::fill_n(sums, width, 0);
          const int64_t last = std::min(args.terms, (part + 1) * kPartTerms);
          for (int64_t term = part * kPartTerms; term < last;) {
            auto run = args.summed.run_at(term);
            run.offsets.advance(1, offsets);
            const int64_t rows = std::min(run.length, last - term);
            runner.run(run.offsets, rows, width, [&](const ElementwiseTile& tile) {
              kernels().gated_add_backward(args, tile, sums);
            });
            term += rows;
          }
        }
      });
  if (!args.grad_gate) return;
  pool.parallel_for(
      args.count, ceil_div(kGrainElements, parts + 1), [&](int64_t begin, int64_t end) {
        std::vector<double> totals(end - begin);
        for (int64_t part = 0; part < parts; ++part) {
          for (int64_t i = begin; i < end; ++i)
            totals[i - begin] += partials[part * args.count + i];
        }
        std::transform(totals.begin(), totals.end(), static_cast<Gate*>(args.grad_gate) + begin,
                       [](double total) { return narrow<Gate>(total); });
      });
}

}  // namespace

void launch(const ActAndMul& args, Pool pool) {
  run_on_elements(args, kernels().act_and_mul, pool);
}

void launch(const ActAndMulBackward& args, Pool pool) {
  run_on_elements(args, kernels().act_and_mul_backward, pool);
}

void launch(const GatedAdd& args, Pool pool) {
  run_on_elements(args, kernels().gated_add, pool);
}

// A row of a tile is a whole head.
void launch(const Rope& args, Pool pool) {
  const int row_dim = std::max(crosswise_dim(args, args.column_strides, 0), 0);
  const Cut<Rope> rows(args.layout, row_dim, kTileElements / args.width);
  const auto rest = without(args.layout, row_dim, row_dim);
  const int64_t tiles = args.count / rows.size * rows.pieces;
  const int64_t grain = ceil_div(kGrainElements, args.count / tiles * args.width);
  const Rope::Strides widths{args.width, args.table_width(), args.table_width(), args.width};
  pool.parallel_for(tiles, grain, [&](int64_t begin, int64_t end) {
    ElementwiseTiles<Rope> runner(args, rows.strides, args.column_strides);
    for (int64_t index = begin; index < end; ++index) {
      auto offsets = rest.offsets_at(index / rows.pieces);
      const int64_t height = rows.enter(index % rows.pieces, offsets);
      runner.run(offsets, height, widths,
                 [&](const ElementwiseTile& tile) { kernels().rope(args, tile); });
    }
  });
}

int64_t launch(const GatedAddBackward& args, Workspace, Pool pool) {
  dispatch_floating(args.tensors[GatedAddBackward::kGate].dtype, [&](auto gate) {
    using Gate = decltype(gate);
    args.dtype == DType::kFloat64 ? run_gated_add_backward<Gate, double>(args, pool)
                                  : run_gated_add_backward<Gate, float>(args, pool);
  });
  return 0;
}

}  // namespace torch_ops::cpu
