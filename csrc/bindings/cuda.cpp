// The main file of the CUDA library. It registers the native ops' CUDA kernels, which run on
// torch's current stream.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "bindings/registration.h"
#include "core/cuda/launch.h"
#include "core/cuda/plan_choice.h"

namespace torch_ops::bindings {
namespace {

// Returns torch's current stream on a device. Torch's function for that is looked up at run time
// rather than linked, so that this library can be built against a CPU-only torch too.
void* current_stream(int32_t device_index) {
  static const auto get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("torch_ops: this torch is not a build for NVIDIA CUDA");
    return reinterpret_cast<decltype(&aoti_torch_get_current_cuda_stream)>(symbol);
  }();
  void* stream;
  TORCH_ERROR_CODE_CHECK(get_stream(device_index, &stream));
  return stream;
}

struct CudaBackend {
  template <class... Args>
  static auto run(int32_t device_index, const Args&... args) {
    const torch::stable::accelerator::DeviceGuard guard(device_index);
    return cuda::launch(args..., {device_index, current_stream(device_index)});
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_ops, CUDA, library) {
  register_kernels<CudaBackend>(library);
}

}  // namespace torch_ops::bindings

TORCH_OPS_EXPORT torch_ops::DirectOp torch_ops_find_op(const char* name) {
  return torch_ops::bindings::find_op<torch_ops::bindings::CudaBackend>(name);
}

TORCH_OPS_EXPORT int torch_ops_toolkit_version() {
  return torch_ops::cuda::toolkit_version();
}

TORCH_OPS_EXPORT int64_t torch_ops_norm_backward_workspace(int64_t elements, int64_t width,
                                                           int sm_count) {
  return torch_ops::cuda::norm_backward_workspace(elements, width, sm_count);
}

TORCH_OPS_EXPORT void torch_ops_set_plan_filter(torch_ops::cuda::PlanFilter filter) {
  torch_ops::cuda::plan_filter = filter;
}

#define TORCH_OPS_QUOTE(words) #words
#define TORCH_OPS_TEXT_OF(macro) TORCH_OPS_QUOTE(macro)

// Returns the architectures that the kernels were compiled for, such as "sm_80:sm_90:compute_90".
// setup.py defines the macro.
TORCH_OPS_EXPORT const char* torch_ops_targets() {
  return TORCH_OPS_TEXT_OF(TORCH_OPS_CUDA_TARGETS);
}
