// The entry points of the CPU norms, which divide the work among threads. A thread normally takes
// whole rows. Rows that are too long for its cache are cut into parts. A first pass then measures
// each part of each row, and a second pass applies the merged results.
#include "core/cpu/launch.h"

#include <cstdlib>
#include <new>
#include <vector>

#include "norm/cpu/tiles.h"

namespace torch_ops::cpu {
namespace {

constexpr NormSteps kMeasure{true, false}, kApply{false, true}, kBothSteps{true, true};

// The ranges of columns into which each row is cut. Most rows have a single part.
class RowParts {
 public:
  explicit RowParts(int64_t width)
      : width_(width), part_width_(width > kLongestWhole ? kPartWidth : width) {}

  int64_t count() const { return ceil_div(width_, part_width_); }
  Range operator[](int64_t part) const {
    return {part * part_width_, std::min((part + 1) * part_width_, width_)};
  }

  // Calls `body(part, rows)` in parallel, on ranges of rows that together cover every part of every
  // row.
  template <class Body>
  void share(int64_t rows, Pool pool, Body body) const {
    pool.parallel_for(count() * rows, kGrainElements / part_width_,
                      [&](int64_t begin, int64_t end) {
                        for (int64_t part = begin / rows; part * rows < end; ++part) {
                          body(part, Range{std::max(begin - part * rows, int64_t{0}),
                                           std::min(end - part * rows, rows)});
                        }
                      });
  }

 private:
  static constexpr int64_t kLongestWhole = 1 << 17, kPartWidth = 1 << 13;

  int64_t width_, part_width_;
};

constexpr unsigned bit(int tensor) {
  return 1u << tensor;
}

// These return the tensors that the given steps read and write, so that only those are buffered.
TensorUse use_of(const NormForward& args, NormSteps steps) {
  using A = NormForward;
  const unsigned output = steps.apply ? bit(A::kOutput) : 0;
  if (steps.measure || args.is_gated())
    return {bit(A::kInput) | bit(A::kAddend), bit(A::kSummed) | output};
  return {bit(args.tensors[A::kAddend] ? A::kSummed : A::kInput), output};
}

TensorUse use_of(const NormBackward& args, NormSteps steps) {
  using A = NormBackward;
  const unsigned read =
      bit(A::kInput) | bit(A::kGradOutput) | (args.is_gated() ? bit(A::kGate) : 0);
  if (!steps.apply) return {read, 0};
  return {read | bit(A::kGradSummed), bit(A::kGradInput) | bit(A::kGradAddend)};
}

template <class Real>
void run_forward(const NormForward& args, const NormLayout<NormForward>& layout, Pool pool) {
  using Tiles = TileIterator<NormForward>;
  const RowParts parts(args.width);
  const bool measures_first = parts.count() > 1 && !args.moments_given;
  // The moments of each part of each row, as [parts, rows]. Merging overwrites those of part 0 with
  // the moments of the whole rows.
  std::vector<Moments<Real>> measured(measures_first ? parts.count() * args.rows : 0);
  if (measures_first) {
    parts.share(args.rows, pool, [&](int64_t part, Range rows) {
      Tiles(args, layout, use_of(args, kMeasure))
          .for_each(rows, parts[part], [&](const auto& tile, int64_t row) {
            kernels().norm_forward(args, tile, kMeasure, &measured[part * args.rows + row]);
          });
    });
    for (int64_t row = 0; row < args.rows; ++row) {
      measured[row] = merge_moments<Real>([&](auto term) {
        double sum = 0;
        for (int64_t part = 0; part < parts.count(); ++part) {
          sum += term(measured[part * args.rows + row]) * parts[part].size();
        }
        return sum / args.width;
      });
    }
  }

  const NormSteps steps = measures_first || args.moments_given ? kApply : kBothSteps;
  parts.share(args.rows, pool, [&](int64_t part, Range rows) {
    Tiles(args, layout, use_of(args, steps))
        .for_each(rows, parts[part], [&](const auto& tile, int64_t first) {
          Moments<Real> own[Tiles::kMaxRows];
          Moments<Real>* moments = measures_first ? &measured[first] : own;
          for (int64_t row = 0; args.moments_given && row < tile.rows; ++row) {
            moments[row] = saved_moments<Real>(args, tile.moments_offset(row));
          }
          kernels().norm_forward(args, tile, steps, moments);
          for (int64_t row = 0; !args.moments_given && part == 0 && row < tile.rows; ++row) {
            save_moments(args, tile.moments_offset(row), moments[row]);
          }
        });
  });
}

// Allocates `count` sums, aligned to a cache line. Returns null if no parameter needs a gradient.
template <class Real>
auto allocate_sums(const NormBackward& args, int64_t count) {
  constexpr int64_t kLine = 64;
  std::unique_ptr<Real, void (*)(void*)> sums(nullptr, std::free);
  if (!args.wants_parameter_grads()) return sums;
  sums.reset(static_cast<Real*>(std::aligned_alloc(kLine, round_up(count * sizeof(Real), kLine))));
  if (!sums) throw std::bad_alloc();
  return sums;
}

// Adds up `count` rows of partial sums, which lie `stride` elements apart, in double. It writes the
// totals of `width` columns to row `row` of `gradient`.
template <class Real>
void add_partials(const Real* partials, int64_t count, int64_t stride, int64_t width,
                  ParameterGradient gradient, int64_t row, Pool pool) {
  pool.parallel_for(width, kGrainElements / count, [&](int64_t begin, int64_t end) {
    constexpr int64_t kColumns = 256;
    for (int64_t first = begin; first < end; first += kColumns) {
      const int64_t columns = std::min(kColumns, end - first);
      double sums[kColumns] = {};
      for (int64_t part = 0; part < count; ++part) {
        for (int64_t i = 0; i < columns; ++i) sums[i] += partials[part * stride + first + i];
      }
      dispatch_beside<Real>(gradient.dtype, [&](auto type) {
        using T = decltype(type);
        T* totals = static_cast<T*>(gradient.data) + row * width + first;
        for (int64_t i = 0; i < columns; ++i) totals[i] = narrow<T>(sums[i]);
      });
    }
  });
}

// Receives the parameter gradients of each set. If all sets share a parameter, their gradients for
// it are held in the compute dtype, until `finish` adds them up.
template <class Real>
class SetTotals {
 public:
  explicit SetTotals(const NormBackward& args) : args_(args) {
    for (int kind = 0; kind < args.parameter_kinds(); ++kind) {
      targets_[kind] = args.gradient(kind);
      if (!targets_[kind].data || !targets_[kind].is_shared) continue;
      held_[kind].resize(args.sets.count.divisor() * args.width);
      targets_[kind] = {held_[kind].data(), compute_dtype(targets_[kind].dtype)};
    }
  }

  // Returns where each set writes its row of one kind of gradient.
  ParameterGradient operator[](int kind) const { return targets_[kind]; }

  void finish(Pool pool) const {
    for (int kind = 0; kind < args_.parameter_kinds(); ++kind) {
      if (held_[kind].empty()) continue;
      add_partials(held_[kind].data(), args_.sets.count.divisor(), args_.width, args_.width,
                   args_.gradient(kind), 0, pool);
    }
  }

 private:
  const NormBackward& args_;
  ParameterGradient targets_[kAddendGate + 1];
  std::vector<Real> held_[kAddendGate + 1];
};

// The partial sums of one set's parameter gradients. The rows are divided into a few groups, and
// each group has its own sums, with one row of `width` columns for each kind of parameter.
template <class Real>
class GroupSums {
 public:
  GroupSums(const NormBackward& args, int64_t groups)
      : width_(args.width),
        kinds_(args.parameter_kinds()),
        groups_(groups),
        sums_(allocate_sums<Real>(args, groups * kinds_ * width_)) {}

  // Zeroes the given columns of a group's sums, and returns a pointer to those sums.
  Real* start(int64_t group, Range columns) const {
    if (!sums_) return nullptr;
    Real* sums = sums_.get() + group * kinds_ * width_;
    for (int kind = 0; kind < kinds_; ++kind) {
      std::fill_n(sums + kind * width_ + columns.begin, columns.size(), Real{0});
    }
    return sums;
  }

  // Adds up the groups' sums, and writes the gradients of the set.
  void write_totals(const SetTotals<Real>& totals, int64_t set, Pool pool) const {
    for (int kind = 0; kind < kinds_; ++kind) {
      if (!totals[kind].data) continue;
      add_partials(sums_.get() + kind * width_, groups_, kinds_ * width_, width_, totals[kind], set,
                   pool);
    }
  }

 private:
  int64_t width_, kinds_, groups_;
  std::unique_ptr<Real, void (*)(void*)> sums_;
};

// Returns the number of groups to divide the rows into. Small groups keep the float32 sums
// accurate, and the same number of groups for each thread balances the load.
int64_t plan_row_groups(int64_t rows, int64_t width, int64_t parts, int64_t threads) {
  constexpr int64_t kRowsPerSum = 64, kMaxSums = 64;
  const int64_t busy_threads = std::min(threads, ceil_div(rows * width, kGrainElements));
  const int64_t wanted = std::min(ceil_div(rows, kRowsPerSum), ceil_div(kMaxSums, parts));
  return std::min(rows, round_up(wanted, ceil_div(busy_threads, parts)));
}

template <class Real>
void run_backward(const NormBackward& args, const NormLayout<NormBackward>& layout, Pool pool) {
  using Tiles = TileIterator<NormBackward>;
  const RowParts parts(args.width);
  const bool measures_first = parts.count() > 1 && args.tensors[NormBackward::kGradInput];
  // The sums of each part of each row, as [parts, rows]. The other parts are then added to part 0.
  std::vector<GradientSums> measured(measures_first ? parts.count() * args.rows : 0);
  if (measures_first) {
    parts.share(args.rows, pool, [&](int64_t part, Range rows) {
      Tiles(args, layout, use_of(args, kMeasure))
          .for_each(rows, parts[part], [&](const auto& tile, int64_t row) {
            kernels().norm_backward(args, tile, kMeasure, &measured[part * args.rows + row], {});
          });
    });
    for (size_t index = args.rows; index < measured.size(); ++index) {
      for (int i = 0; i < 2; ++i) measured[index % args.rows][i] += measured[index][i];
    }
  }

  const NormSteps steps = measures_first ? kApply : kBothSteps;
  const ParameterSets& sets = args.sets;
  const int64_t rows = args.rows / sets.count.divisor(), run = sets.run.divisor();
  const SetTotals<Real> totals(args);
  pool.share_tasks(sets.count.divisor(), rows * args.width, [&](int64_t set, Pool own_pool) {
    const int64_t groups = plan_row_groups(rows, args.width, parts.count(), own_pool.threads);
    const GroupSums<Real> group_sums(args, groups);
    const int64_t tasks = groups * parts.count();
    own_pool.parallel_for(
        tasks, kGrainElements * tasks / (rows * args.width), [&](int64_t begin, int64_t end) {
          Tiles tiles(args, layout, use_of(args, steps));
          const auto recent = allocate_sums<Real>(args, args.parameter_kinds() * parts[0].size());
          for (int64_t task = begin; task < end; ++task) {
            const int64_t group = task % groups, last = rows * (group + 1) / groups;
            const Range columns = parts[task / groups];
            const ParameterSums sums{group_sums.start(group, columns), recent.get()};
            for (int64_t index = rows * group / groups, count; index < last; index += count) {
              const int64_t row = sets.row_at(set, index);
              count = std::min(last - index, run - index % run);
              tiles.for_each({row, row + count}, columns, [&](const auto& tile, int64_t first) {
                GradientSums own[Tiles::kMaxRows];
                kernels().norm_backward(args, tile, steps, measures_first ? &measured[first] : own,
                                        sums);
              });
            }
          }
        });
    group_sums.write_totals(totals, set, own_pool);
  });
  totals.finish(pool);
}

// The rotation needs whole heads, so it cannot work on rows that are cut into parts.
bool rotates_parts(const NormProblem& args) {
  return args.tables && RowParts(args.width).count() > 1;
}

}  // namespace

int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace,
               Pool pool) {
  if (rotates_parts(args)) return kNotFused;
  const bool is_double = args.tensors[NormForward::kInput].dtype == DType::kFloat64;
  (is_double ? run_forward<double> : run_forward<float>)(args, layout, pool);
  return 0;
}

int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout, Workspace,
               Pool pool) {
  // The backward pass finds the rows of a set by their numbers, so it cannot work on a layout that
  // has reordered the rows.
  if (args.sets.are_many() && !layout.rows.has_step(layout.kMoments, 1)) return kNotFused;
  if (rotates_parts(args)) return kNotFused;
  const bool is_double = args.tensors[NormBackward::kInput].dtype == DType::kFloat64;
  (is_double ? run_backward<double> : run_backward<float>)(args, layout, pool);
  return 0;
}

int64_t launch(const KeepColumns& args, const NormLayout<KeepColumns>& layout, Workspace,
               Pool pool) {
  dispatch_floating(args.tensors[KeepColumns::kInput].dtype, [&](auto in) {
    std::vector<int64_t> columns;
    for (int64_t column = 0; column < args.width; ++column) {
      const bool keeps = args.keeps<Compute<decltype(in)>>(column);
      args.kept.slots[column] = keeps ? columns.size() : -1;
      if (keeps) columns.push_back(column);
    }
    if (columns.empty()) return;
    pool.parallel_for(
        args.rows, kGrainElements / 16 / columns.size(), [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            for (int64_t slot = 0; slot < smaller(columns.size(), args.kept.capacity); ++slot) {
              args.keep<decltype(in)>(layout, row, columns[slot], slot);
            }
          }
        });
  });
  return 0;
}

}  // namespace torch_ops::cpu
