// Copies from global to shared memory that hold no register while in flight.
// Before sm_80 they are ordinary loads and stores.
#pragma once

#include <cstdint>

namespace torch_ops::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Unless `present`, it writes zeros and reads nothing.
template <class T>
__device__ __forceinline__ void copy_async(T* shared, const void* global, bool present) {
#if __CUDA_ARCH__ >= 800
  const uint32_t to = shared_address(shared), bytes = present ? sizeof(T) : 0;
  if constexpr (sizeof(T) == 16) {  // only this size may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(global),
                 "n"(sizeof(T)), "r"(bytes)
                 : "memory");
  }
#else
  *shared = present ? *static_cast<const T*>(global) : T{};
#endif
}

// A warp's ring of one or two buffers in dynamic shared memory. Each thread reads only what
// it copied itself, so the ring needs no barrier.
template <class Stage>
class Ring {
 public:
  __device__ __forceinline__ Ring(void* memory, int warp, int stages)
      : first_(static_cast<Stage*>(memory) + warp * stages), stages_(stages) {}

  // Calls `start_copies(stage)` on the oldest stage, which becomes the newest.
  template <class StartCopies>
  __device__ __forceinline__ void refill(StartCopies start_copies) {
    start_copies(first_[oldest_]);
    oldest_ = oldest_ + 1 == stages_ ? 0 : oldest_ + 1;
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  __device__ __forceinline__ const Stage& await_oldest() const {
#if __CUDA_ARCH__ >= 800
    if (stages_ == 1) asm volatile("cp.async.wait_group 0;" ::: "memory");
    asm volatile("cp.async.wait_group 1;" ::: "memory");
#endif
    return first_[oldest_];
  }

  // After this and a barrier, the ring's memory is free for other use.
  __device__ __forceinline__ void drain() const {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }

 private:
  Stage* first_;
  int stages_, oldest_ = 0;
};

}  // namespace torch_ops::cuda
