// The CPU kernels' entry points. They trust their arguments.
#pragma once

#include <functional>

#include "norm/args.h"
#include "quant/dynamic/args.h"
#include "quant/static/args.h"
#include "quant/static/observer.h"

namespace torch_ops::cpu {

using RangeBody = std::function<void(int64_t begin, int64_t end)>;

// Less work than this does not pay for waking a thread.
constexpr int64_t kGrainElements = 32768;

// The caller's thread pool.
struct Pool {
  int64_t threads;
  // Covers [0, count) with ranges of about `grain` items or more.
  void (*parallel_for)(int64_t count, int64_t grain, const RangeBody& body);
};

// These need no workspace, and so return 0 (see core/cuda/launch.h).
int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace,
               Pool pool);
int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout, Workspace,
               Pool pool);
int64_t launch(const QuantGradients& args, const SegmentLayout& layout, Workspace, Pool pool);
int64_t launch(const Observation& args, const SegmentLayout& layout, Workspace, Pool pool);

void launch(const QuantForward& args, Pool pool);
void launch(const QuantBackward& args, Pool pool);

// Returns false, having done nothing, if `after_float8` must be done as two launches.
bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout, Pool pool);

#ifdef __x86_64__
constexpr char kInstructionSets[] = "portable avx2 avx512";
#else
constexpr char kInstructionSets[] = "portable";
#endif

}  // namespace torch_ops::cpu
