// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>

#include "core/cuda/launch.h"

namespace torch_ops::cuda {

// Throws unless `status` is success.
void check(cudaError_t status);

class Launch {
 public:
  // A grid's y extent is the cluster size when `as_clusters` is called.
  Launch(dim3 grid, dim3 block, Stream stream, size_t shared_bytes = 0)
      : config_{grid,        block, shared_bytes, static_cast<cudaStream_t>(stream.handle),
                attributes_, 0},
        device_(stream.device) {}
  Launch(const Launch&) = delete;

  Launch& as_clusters() {
    if (config_.gridDim.y > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {1, config_.gridDim.y, 1};
    }
    return *this;
  }

  // None, for a size that the GPU refuses.
  template <class Kernel>
  int max_active_clusters(Kernel kernel) const {
    int clusters;
    return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config_) == cudaSuccess ? clusters
                                                                                      : 0;
  }

  // From sm_90 on, the kernel may start before the one ahead of it ends. It must call `pdl_wait`.
  template <class Kernel, class... Args>
  void run(Kernel kernel, const Args&... args) {
    if (device_facts(device_).runs_sm90_code) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    check(cudaLaunchKernelEx(&config_, kernel, args...));
  }

  // Starts all the blocks together. Returns false, with nothing launched, if they do not fit, as in
  // a process that has only a share of the GPU.
  template <class Kernel, class... Args>
  bool run_cooperatively(Kernel kernel, const Args&... args) {
    add(cudaLaunchAttributeCooperative).cooperative = 1;
    const cudaError_t status = cudaLaunchKernelEx(&config_, kernel, args...);
    if (status == cudaErrorCooperativeLaunchTooLarge) return false;
    check(status);
    return true;
  }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& attribute = attributes_[config_.numAttrs++];
    attribute.id = id;
    return attribute.val;
  }

  cudaLaunchAttribute attributes_[2];
  cudaLaunchConfig_t config_;
  int device_;
};

// Lets a kernel have more dynamic shared memory than the default 48 KB, and larger clusters than
// are portable.
template <class Kernel>
void lift_limits(Kernel kernel, int shared_bytes, const Device& device) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  if (device.runs_sm90_code) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
}

// Does that once for each device.
template <auto kKernel>
void lift_limits(int shared_bytes, Stream stream) {
  static std::atomic<bool> done[kMaxDevices];
  if (done[stream.device]) return;
  lift_limits(kKernel, shared_bytes, device_facts(stream.device));
  done[stream.device] = true;
}

// The dynamic shared memory that is left for a kernel whose static part is a `Static`.
template <class Static>
int dynamic_shared_limit(const Device& device) {
  return device.shared_bytes - round_up(sizeof(Static), 1024);
}

// Calls `body` with the listed constant that equals `value`, and returns what it returns.
template <int kFirst, int... kRest, class Body>
auto dispatch_constant(int value, Body body) {
  if constexpr (sizeof...(kRest) > 0) {
    if (value != kFirst) return dispatch_constant<kRest...>(value, body);
  }
  if (value != kFirst) throw std::logic_error("torch_ops: a plan names a kernel that is not built");
  return body(std::integral_constant<int, kFirst>{});
}

// Waits for the previous kernel (PDL). Before it, global memory may only be prefetched into L2.
TORCH_OPS_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

TORCH_OPS_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace torch_ops::cuda
