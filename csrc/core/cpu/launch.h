// The entry points of the CPU kernels, which csrc/bindings/ calls. They do not check their
// arguments.
#pragma once

#include <functional>

#include "divergence/args.h"
#include "elementwise/args.h"
#include "group_norm/args.h"
#include "norm/kept_columns.h"
#include "quant/dynamic/args.h"
#include "quant/static/args.h"
#include "quant/static/observer.h"

namespace torch_ops::cpu {

using RangeBody = std::function<void(int64_t begin, int64_t end)>;

// Waking another thread does not pay for fewer elements than this.
constexpr int64_t kGrainElements = 32768;

// The caller's thread pool.
struct Pool {
  int64_t threads;
  // Calls `body` in parallel on ranges that cover [0, count), each of about `grain` items or more.
  void (*parallel_for)(int64_t count, int64_t grain, const RangeBody& body);

  // Calls `body(task, pool)` for each of `count` tasks. If there are enough tasks to keep the
  // threads busy, each task runs on one thread and gets a serial pool. If there are only a few
  // large ones, they run one after another, and each gets the whole pool.
  template <class Body>
  void share_tasks(int64_t count, int64_t task_elements, Body body) const {
    if (count == 1 || (count < 4 * threads && task_elements > threads * kGrainElements)) {
      for (int64_t task = 0; task < count; ++task) body(task, *this);
      return;
    }
    const Pool alone{1, [](int64_t items, int64_t, const RangeBody& all) { all(0, items); }};
    parallel_for(count, kGrainElements / task_elements, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) body(task, alone);
    });
  }
};

// The CPU kernels need no workspace, so these functions return 0 or kNotFused. core/cuda/launch.h
// explains the return values.
int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace,
               Pool pool);
int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout, Workspace,
               Pool pool);
int64_t launch(const KeepColumns& args, const NormLayout<KeepColumns>& layout, Workspace,
               Pool pool);
int64_t launch(const GroupNormForward& args, Workspace, Pool pool);
int64_t launch(const GroupNormBackward& args, Workspace, Pool pool);
int64_t launch(const QuantGradients& args, const SegmentLayout& layout, Workspace, Pool pool);
int64_t launch(const Observation& args, const SegmentLayout& layout, Workspace, Pool pool);
int64_t launch(const GatedAddBackward& args, Workspace, Pool pool);

void launch(const ActAndMul& args, Pool pool);
void launch(const ActAndMulBackward& args, Pool pool);
void launch(const Rope& args, Pool pool);
void launch(const GatedAdd& args, Pool pool);
void launch(const Divergence& args, Pool pool);
void launch(const QuantForward& args, Pool pool);
void launch(const QuantBackward& args, Pool pool);

// Returns false, and does nothing, if the scheme has `after_float8` and the kernel cannot do both
// roundings at once. The caller then runs them separately.
bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout, Pool pool);

#ifdef __x86_64__
constexpr char kInstructionSets[] = "portable avx2 avx512";
#else
constexpr char kInstructionSets[] = "portable";
#endif

}  // namespace torch_ops::cpu
