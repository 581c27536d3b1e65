// Helpers that launch kernels and check for errors, and the device side of programmatic dependent
// launch (PDL). With PDL, which needs sm_90, a kernel may start before the previous kernel in its
// stream has ended.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>

#include "core/cuda/launch.h"

namespace torch_ops::cuda {

// Throws unless `status` is success.
void check(cudaError_t status);

// The configuration of one launch. Use it as `Launch(grid, block, stream).run(kernel, args...)`.
class Launch {
 public:
  Launch(dim3 grid, dim3 block, Stream stream, size_t shared_bytes = 0)
      : config_{grid,        block, shared_bytes, static_cast<cudaStream_t>(stream.handle),
                attributes_, 0},
        device_(stream.device) {}
  Launch(const Launch&) = delete;

  // Groups the blocks along y into clusters, so that gridDim.y is the cluster size.
  Launch& as_clusters() {
    if (config_.gridDim.y > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {1, config_.gridDim.y, 1};
    }
    return *this;
  }

  // Returns how many clusters can run at once, or 0 if the GPU does not support their size.
  template <class Kernel>
  int max_active_clusters(Kernel kernel) const {
    int clusters;
    return cudaOccupancyMaxActiveClusters(&clusters, kernel, &config_) == cudaSuccess ? clusters
                                                                                      : 0;
  }

  // Launches the kernel, with PDL where the GPU has it. The kernel must therefore call `pdl_wait`
  // before it reads or writes global memory.
  template <class Kernel, class... Args>
  void run(Kernel kernel, const Args&... args) {
    if (device_facts(device_).runs_sm90_code) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    check(cudaLaunchKernelEx(&config_, kernel, args...));
  }

  // Launches the kernel cooperatively, so that all its blocks run at the same time. Returns false,
  // and launches nothing, if they do not all fit. That can happen in a process that has only a
  // share of the GPU.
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

// Allows a kernel more dynamic shared memory than the default 48 KB, and clusters of more than the
// portable 8 blocks.
template <class Kernel>
void lift_limits(Kernel kernel, int shared_bytes, const Device& device) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  if (device.runs_sm90_code) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
}

// Lifts the limits of kKernel once for each device. Later calls do nothing, so every call must pass
// the same `shared_bytes`.
template <auto kKernel>
void lift_limits(int shared_bytes, Stream stream) {
  static std::atomic<bool> done[kMaxDevices];
  if (done[stream.device]) return;
  lift_limits(kKernel, shared_bytes, device_facts(stream.device));
  done[stream.device] = true;
}

// Returns how much dynamic shared memory a kernel can have if its static shared memory holds one
// object of type `Static`.
template <class Static>
int dynamic_shared_limit(const Device& device) {
  return device.shared_bytes - round_up(sizeof(Static), 1024);
}

// Turns a run-time value into a compile-time one. It calls `body` with a std::integral_constant of
// whichever template argument equals `value`, and returns the result.
template <int kFirst, int... kRest, class Body>
auto dispatch_constant(int value, Body body) {
  if constexpr (sizeof...(kRest) > 0) {
    if (value != kFirst) return dispatch_constant<kRest...>(value, body);
  }
  if (value != kFirst) throw std::logic_error("torch_ops: a plan names a kernel that is not built");
  return body(std::integral_constant<int, kFirst>{});
}

// Waits until the previous kernel has ended and its writes are visible. Before this call, a kernel
// may prefetch global memory into the L2 cache, but must not read or write it.
TORCH_OPS_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream start, once every block has called this or has ended.
TORCH_OPS_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace torch_ops::cuda
