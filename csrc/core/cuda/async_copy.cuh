// Asynchronous copies from global to shared memory (cp.async), which occupy no register while they
// are in flight. Before sm_80 they fall back to ordinary loads and stores.
#pragma once

#include "core/element.h"

namespace torch_ops::cuda {

TORCH_OPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns the address of the block's dynamic shared memory. The kernels address shared memory with
// 32-bit integers, because with a pointer the compiler would recompute the base address at every
// use. The empty asm statement makes it keep the address in a register.
TORCH_OPS_DEVICE uint32_t shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared_memory[];
  uint32_t address = shared_address(dynamic_shared_memory);
  asm("" : "+r"(address));
  return address;
}

// Returns the T at a 32-bit address in shared memory.
template <class T>
TORCH_OPS_DEVICE T& in_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Copies the first `bytes` bytes of a T from global to shared memory, and fills the rest of the T
// with zeros. The copy is synchronous and reads nothing past `bytes`. Both addresses must be
// aligned for a T.
template <class T>
TORCH_OPS_DEVICE void copy_now(uint32_t shared, const void* global, int bytes) {
  if (bytes == sizeof(T) || bytes == 0) {
    in_shared<T>(shared) = bytes ? *static_cast<const T*>(global) : T{};
    return;
  }
  uint16_t halves[sizeof(T) / 2];
#pragma unroll
  for (int i = 0; i < sizeof(T) / 2; ++i) {
    halves[i] = 2 * i < bytes ? static_cast<const uint16_t*>(global)[i] : 0;
  }
#pragma unroll
  for (int i = 0; i < sizeof(T) / 2; ++i) in_shared<uint16_t>(shared + 2 * i) = halves[i];
}

// Starts an asynchronous copy with the same result as `copy_now`. Unless `bytes` is 0, the whole T
// must lie inside the tensor, even if only a part of it is copied.
template <class T>
TORCH_OPS_DEVICE void copy_async(uint32_t shared, const void* global, int bytes = sizeof(T)) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 16) {  // only this size may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global),
                 "n"(sizeof(T)), "r"(bytes)
                 : "memory");
  }
#else
  copy_now<T>(shared, global, bytes);
#endif
}

// Makes the copies that this thread has started since the last commit into one group.
TORCH_OPS_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until all of this thread's copies have arrived, except those in its newest kGroups groups.
template <int kGroups>
TORCH_OPS_DEVICE void await_copies_but() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
#endif
}

// A ring of one or two buffers in shared memory, called stages. With two, the copies into one stage
// are in flight while the kernel works on the other.
class Ring {
 public:
  TORCH_OPS_DEVICE Ring(uint32_t memory, int stage_bytes, int stages)
      : first_(memory), last_(memory + (stages - 1) * stage_bytes), oldest_(memory) {}

  // Calls `start_copies(stage)` on the oldest stage, which becomes the newest.
  template <class StartCopies>
  TORCH_OPS_DEVICE void refill(StartCopies start_copies) {
    start_copies(oldest_);
    oldest_ = oldest_ == first_ ? last_ : first_;
    commit_copies();
  }

  // Waits for this thread's copies into the oldest stage.
  TORCH_OPS_DEVICE void await_oldest() const {
    if (first_ == last_) await_copies_but<0>();
    await_copies_but<1>();
  }

  TORCH_OPS_DEVICE uint32_t oldest() const { return oldest_; }

 private:
  uint32_t first_, last_, oldest_;
};

}  // namespace torch_ops::cuda
