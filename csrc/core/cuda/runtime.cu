// Queries the properties of devices and streams, and turns CUDA errors into exceptions.
#include <dlfcn.h>

#include <mutex>
#include <stdexcept>
#include <string>

#include "core/cuda/runtime.cuh"

namespace torch_ops::cuda {
namespace {

// An empty kernel for queries. Its attributes tell which architecture's code the driver has chosen
// for a device.
__global__ void probe() {}

// Returns advice to append to the message of an error that the user can fix.
const char* remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return ". The kernels were not built for this GPU: reinstall torch_ops with its compute "
             "capability in TORCH_CUDA_ARCH_LIST";
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return ". The toolkit that built the kernels is newer than the driver: update the driver, or "
             "reinstall torch_ops with CUDA_HOME set to a toolkit of torch.version.cuda";
    default:
      return "";
  }
}

// Fills in `resident_clusters`. Each block asks for all the shared memory, so that it fills an SM.
void count_clusters(Device& facts, Stream stream) {
  for (int blocks = 2; blocks <= kMaxClusterBlocks; ++blocks) {
    facts.resident_clusters[blocks] = Launch(dim3(1, blocks), kWarpSize, stream, facts.shared_bytes)
                                          .as_clusters()
                                          .max_active_clusters(probe);
  }
}

// Returns whether the stream belongs to a green context. Only the driver API can tell, and only
// from CUDA 12.4 on, so its function is looked up at run time.
bool is_green(void* stream) {
  static const auto get_context = [] {
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = driver ? dlsym(driver, "cuStreamGetGreenCtx") : nullptr;
    return reinterpret_cast<int (*)(void* stream, void** context)>(symbol);
  }();
  void* context = nullptr;
  return get_context && get_context(stream, &context) == 0 && context;
}

Device query(int device) {
  Device facts{};
  check(cudaDeviceGetAttribute(&facts.sm_count, cudaDevAttrMultiProcessorCount, device));
  check(
      cudaDeviceGetAttribute(&facts.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  int cooperative;
  check(cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device));
  facts.launches_cooperatively = cooperative;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, probe));
  facts.runs_sm90_code = attributes.ptxVersion >= 90;
  facts.resident_clusters[1] = facts.sm_count;
  if (!facts.runs_sm90_code) return facts;

  lift_limits(probe, facts.shared_bytes, facts);
  count_clusters(facts, {device, nullptr});
  return facts;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("torch_ops: CUDA error: ") + cudaGetErrorString(status) +
                           remedy(status));
}

const Device& device_facts(int device) {
  // This uses a mutex, because with some C libraries std::call_once hangs when it is called again
  // after an exception.
  static std::mutex mutex;
  static Device facts[kMaxDevices];
  const std::lock_guard<std::mutex> lock(mutex);
  if (facts[device].sm_count == 0) facts[device] = query(device);
  return facts[device];
}

Device stream_facts(Stream stream) {
  Device facts = device_facts(stream.device);
  if (!is_green(stream.handle)) return facts;
  facts.launches_cooperatively = false;
  if (facts.runs_sm90_code) count_clusters(facts, stream);
  return facts;
}

int toolkit_version() {
  return CUDART_VERSION;
}

}  // namespace torch_ops::cuda
