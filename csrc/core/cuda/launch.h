// The entry points of the CUDA kernels, which csrc/bindings/ calls. They do not check their
// arguments, and they expect the stream's device to be the current one.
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
struct ActAndMul;
struct ActAndMulBackward;
struct Rope;
struct GatedAdd;
struct GatedAddBackward;
struct Divergence;
}  // namespace torch_ops

namespace torch_ops::cuda {

// These functions return 0 on success. If the workspace is too small, they launch nothing and
// return the size that they need. If no kernel has the requested fusion for this layout, they
// launch nothing and return kNotFused.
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
int64_t launch(const GatedAddBackward& args, Workspace workspace, Stream stream);

void launch(const ActAndMul& args, Stream stream);
void launch(const ActAndMulBackward& args, Stream stream);
void launch(const Rope& args, Stream stream);
void launch(const GatedAdd& args, Stream stream);
void launch(const Divergence& args, Stream stream);
void launch(const QuantForward& args, Stream stream);
void launch(const QuantBackward& args, Stream stream);

// Returns false, and launches nothing, if the scheme has `after_float8` and no kernel can do both
// roundings at once. The caller then launches them separately.
bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout, Stream stream);

// Returns the size of the workspace with which a norm's backward pass is fastest. The pass also
// runs with a smaller one.
int64_t norm_backward_workspace(int64_t elements, int64_t width, int sm_count);

// Returns the version of the CUDA toolkit that compiled the kernels, as 1000 * major + 10 * minor.
int toolkit_version();

}  // namespace torch_ops::cuda
