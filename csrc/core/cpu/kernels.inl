// The kernels, written once over the primitives of the including isa_*.cpp file.

#include "core/cpu/vector.inl"
// The kernels build on the vector helpers.
#include "norm/cpu/kernels.inl"
// And these on the plain norms.
#include "group_norm/cpu/kernels.inl"
#include "norm/cpu/fusions.inl"
#include "quant/dynamic/cpu/kernels.inl"
#include "quant/static/cpu/elementwise.inl"
#include "quant/static/cpu/reductions.inl"

const Kernels kKernels = {
    kName,         norm_forward,   norm_backward,   group_norm_forward, group_norm_backward,
    quant_forward, quant_backward, quant_gradients, quant_range,        scheme_pass};
