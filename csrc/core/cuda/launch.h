// The CUDA kernels' entry points. They trust their arguments, and expect `device` to be current.
#pragma once

#include "core/cuda/device.h"
#include "norm/args.h"
#include "quant/dynamic/args.h"
#include "quant/static/args.h"
#include "quant/static/observer.h"

namespace torch_ops {
struct KeepColumns;
struct GroupNormForward;
struct GroupNormBackward;
}  // namespace torch_ops

namespace torch_ops::cuda {

// These return 0, or launch nothing and return the size of the workspace that they need, or
// kNotFused.
int64_t launch(const NormForward& args, const NormLayout<NormForward>& layout, Workspace workspace,
               Stream stream);
int64_t launch(const NormBackward& args, const NormLayout<NormBackward>& layout,
               Workspace workspace, Stream stream);
int64_t launch(const KeepColumns& args, const NormLayout<KeepColumns>& layout, Workspace workspace,
               Stream stream);
int64_t launch(const GroupNormForward& args, Workspace workspace, Stream stream);
int64_t launch(const GroupNormBackward& args, Workspace workspace, Stream stream);
int64_t launch(const QuantGradients& args, const SegmentLayout& layout, Workspace workspace,
               Stream stream);
int64_t launch(const Observation& args, const SegmentLayout& layout, Workspace workspace,
               Stream stream);

void launch(const QuantForward& args, Stream stream);
void launch(const QuantBackward& args, Stream stream);

// Returns false, having done nothing, if `after_float8` must be done as two launches.
bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout, Stream stream);

// The workspace with which a norm's backward pass is fastest. It runs with less, too.
int64_t norm_backward_workspace(int64_t elements, int64_t width, int sm_count);

// The version of the toolkit that compiled the kernels: 1000 * major + 10 * minor.
int toolkit_version();

}  // namespace torch_ops::cuda
