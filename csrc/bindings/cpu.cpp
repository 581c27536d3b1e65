// The main file of the CPU library. It defines the schemas of all native ops, and registers their
// CPU kernels.
#include <torch/csrc/stable/ops.h>

#include "bindings/registration.h"
#include "core/cpu/kernels.h"
#include "core/cpu/launch.h"

namespace torch_ops::bindings {
namespace {

struct CpuBackend {
  static void parallel_for(int64_t count, int64_t grain, const cpu::RangeBody& body) {
    torch::stable::parallel_for(0, count, grain, body);
  }

  template <class... Args>
  static auto run(int32_t /*device_index*/, const Args&... args) {
    return cpu::launch(args..., {torch::stable::get_num_threads(), parallel_for});
  }
};

}  // namespace

// These two macros are the arguments that the dynamic schemes' ops have in common.
#define TORCH_OPS_SCHEME                                                                  \
  "int? group_size, int exponent_bits, int mantissa_bits, int quant_min, int quant_max, " \
  "int scale_rule, int scaling, int? scale_dtype, float? min_scale, float min_range, "    \
  "float max_range, bool after_float8, int? tile_rows, bool search"
#define TORCH_OPS_SOURCES "Tensor? range, Tensor? amax, Tensor? scale, Tensor? zero_point, "

STABLE_TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  define_norm_ops(library);
  define_elementwise_ops(library);
  library.def(
      "_group_norm_into(Tensor input, Tensor? weight, Tensor? bias, int num_groups, float eps, "
      "bool silu, bool channels_last, Tensor(a!) output, Tensor(b!) statistics, Tensor(c!)? "
      "workspace) -> int");
  library.def(
      "_group_norm_backward_into(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor statistics, int num_groups, float eps, bool silu, bool channels_last, Tensor(a!)? "
      "grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, Tensor(d!)? workspace) -> int");
  library.def(
      "_fake_quantize_into(Tensor input, Tensor? scale, Tensor? zero_point, float scale_number, "
      "float zero_point_number, int? axis, int quant_min, int quant_max, int? group_size, "
      "int rounding, Tensor? enabled, Tensor(a!) output, Tensor(b!)? mask) -> ()");
  library.def(
      "_fake_quantize_backward_into(Tensor grad_output, Tensor mask, Tensor(a!) grad_input) -> ()");
  library.def(
      "_fake_quantize_grads_into(Tensor grad, Tensor input, Tensor? scale, Tensor? zero_point, "
      "float scale_number, float zero_point_number, int? axis, int quant_min, int quant_max, "
      "int? group_size, int rounding, Tensor? enabled, float grad_factor, Tensor(a!)? grad_input, "
      "Tensor(b!)? grad_scale, Tensor(c!)? grad_zero_point, Tensor(d!)? workspace) -> int");
  library.def(
      "_observe_into(Tensor input, Tensor observing, Tensor deriving, Tensor eps, "
      "Tensor(a!) min_val, Tensor(b!) max_val, Tensor(c!) scale, Tensor(d!) zero_point, int? axis, "
      "float? averaging_constant, int rule, int quant_min, int quant_max, "
      "int symmetric_zero_point, Tensor(e!)? workspace) -> int");
  library.def("_range_into(Tensor input, Tensor(a!) range, Tensor(b!)? workspace) -> int");
  library.def(
      "_amax_into(Tensor input, int headroom, Tensor(a!) amax, Tensor(b!)? running, "
      "Tensor(c!)? outliers, Tensor(d!)? workspace) -> int");
  library.def("_scheme_into(Tensor input, " TORCH_OPS_SOURCES
              "Tensor? importance, " TORCH_OPS_SCHEME
              ", Tensor(a!) output, Tensor(b!)? mask, Tensor(c!)? found_scale, Tensor(d!)? "
              "found_zero_point) -> ()");
  library.def(
      "_scheme_backward_into(Tensor grad, Tensor input, " TORCH_OPS_SOURCES TORCH_OPS_SCHEME
      ", Tensor(a!) grad_input, Tensor(b!)? grad_scale, Tensor(c!)? grad_zero_point) -> ()");
  library.def(
      "_codes_into(Tensor input, Tensor? range, Tensor? amax, Tensor? importance, " TORCH_OPS_SCHEME
      ", Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zero_points, Tensor(d!)? "
      "global_scale) -> ()");
  library.def(
      "_divergence_into(Tensor input, Tensor target, Tensor(a!) output, Tensor(b!)? grad_input) "
      "-> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  register_kernels<CpuBackend>(library);
}

}  // namespace torch_ops::bindings

TORCH_OPS_EXPORT torch_ops::DirectOp torch_ops_find_op(const char* name) {
  return torch_ops::bindings::find_op<torch_ops::bindings::CpuBackend>(name);
}

TORCH_OPS_EXPORT const char* torch_ops_instruction_set() {
  return torch_ops::cpu::kernels().name;
}

TORCH_OPS_EXPORT const char* torch_ops_targets() {
  return torch_ops::cpu::kInstructionSets;
}
