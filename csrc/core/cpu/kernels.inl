// Collects all CPU kernels into the table `kKernels`. Each isa_*.cpp file includes this file, so
// the kernels are written once and compiled for every instruction set.

#include "core/cpu/vector.inl"
// All kernels use the vector helpers above, so the order of these includes matters.
#include "divergence/cpu/kernels.inl"
#include "elementwise/rotation.inl"
#include "norm/cpu/kernels.inl"
// The group norm and the fusions also use the plain norms' code.
#include "elementwise/cpu/kernels.inl"
#include "group_norm/cpu/kernels.inl"
#include "norm/cpu/fusions.inl"
#include "quant/dynamic/cpu/kernels.inl"
#include "quant/dynamic/cpu/search.inl"
#include "quant/static/cpu/elementwise.inl"
#include "quant/static/cpu/reductions.inl"

const Kernels kKernels = {kName,
                          norm_forward,
                          norm_backward,
                          group_norm_forward,
                          group_norm_backward,
                          quant_forward,
                          quant_backward,
                          quant_gradients,
                          quant_range,
                          scheme_pass,
                          search_pass,
                          act_and_mul<ActAndMul>,
                          act_and_mul<ActAndMulBackward>,
                          rope,
                          gated_add,
                          gated_add_backward,
                          divergence};
