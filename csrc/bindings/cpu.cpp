// The CPU library: the native ops' schemas and their CPU kernels.
#include <torch/csrc/stable/ops.h>

#include "bindings/registration.h"
#include "cpu/launch.h"

namespace torch_ops::bindings {
namespace {

struct CpuBackend {
  static void parallel_for(int64_t count, int64_t grain, const cpu::RangeBody& body) {
    torch::stable::parallel_for(0, count, grain, body);
  }

  template <class Args>
  static void run(const Args& args, int32_t /*device_index*/) {
    cpu::launch(args, {torch::stable::get_num_threads(), parallel_for});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_ops, library) {
  library.def(
      "_layer_norm_into(Tensor input, int dims, Tensor? weight, Tensor? bias, float eps, "
      "Tensor(a!) output, Tensor(b!)? moments) -> ()");
  library.def(
      "_layer_norm_backward_into(Tensor grad_output, Tensor input, int dims, Tensor? weight, "
      "Tensor moments, float eps, Tensor(a!)? grad_input, Tensor(b!)? grad_weight, "
      "Tensor(c!)? grad_bias, Tensor(d!)? workspace) -> ()");
  library.def(
      "_fake_quantize_into(Tensor input, Tensor? scale, Tensor? zero_point, float scale_number, "
      "float zero_point_number, int? axis, int quant_min, int quant_max, Tensor(a!) output, "
      "Tensor(b!)? mask) -> ()");
  library.def(
      "_fake_quantize_backward_into(Tensor grad_output, Tensor mask, Tensor(a!) grad_input) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torch_ops, CPU, library) {
  register_kernels<CpuBackend>(library);
}

}  // namespace torch_ops::bindings

extern "C" __attribute__((visibility("default"))) const char* torch_ops_instruction_set() {
  return torch_ops::cpu::instruction_set();
}
