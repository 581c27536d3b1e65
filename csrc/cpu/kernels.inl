// The kernels, written once over the primitives of the including isa_*.cpp file.

#include "cpu/vector.inl"
// The kernels build on the vector helpers.
#include "cpu/norm.inl"
#include "cpu/quant.inl"
#include "cpu/quant_cells.inl"
#include "cpu/scheme.inl"

const Kernels kKernels = {kName,          norm_forward,    norm_backward, quant_forward,
                          quant_backward, quant_gradients, quant_range,   scheme_pass};
