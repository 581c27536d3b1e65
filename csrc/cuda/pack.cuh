// Neighbouring elements that a thread moves in one memory access.
#pragma once

#include "common/index.h"

namespace torch_ops::cuda {

// The wider type sets the count, so that a warp's accesses to both are free of gaps.
template <class A, class B = A>
constexpr int kPackSize = kPackBytes / (sizeof(A) > sizeof(B) ? sizeof(A) : sizeof(B));

template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

// Held as 32-bit words, so that 16-bit elements take half a register each. Index it only with
// constants: anything else moves it to local memory.
template <class T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  static constexpr int kWords = sizeof(T) * N / 4;
  uint32_t words[kWords];

  __device__ __forceinline__ static Pack of(const Compute<T> (&values)[N]) {
    Pack pack;
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        pack.words[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    } else {
      memcpy(pack.words, values, sizeof(pack));
    }
    return pack;
  }

  __device__ __forceinline__ static Pack filled(Compute<T> value) {
    Compute<T> values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value;
    return of(values);
  }

  __device__ __forceinline__ static Pack of_elements(const T (&elements)[N]) {
    Pack pack;
    memcpy(pack.words, elements, sizeof(pack));
    return pack;
  }

  __device__ __forceinline__ T element(int i) const {
    if constexpr (sizeof(T) == 2) {
      return {static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))};
    } else if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return __hiloint2double(words[2 * i + 1], words[2 * i]);
    }
  }

  __device__ __forceinline__ Compute<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return widen(element(i));
    }
  }

  // Stops the compiler from keeping widened copies of the elements, in twice the registers. With no
  // branch to stop it, ptxas needs a real instruction: it cannot know that no grid has a z extent.
  template <bool kBranchFree>
  __device__ __forceinline__ void forget_widened() {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if constexpr (kBranchFree) {
          asm volatile("add.u32 %0, %0, %1;" : "+r"(words[i]) : "r"(blockIdx.z));
        } else {
          asm volatile("" : "+r"(words[i]));
        }
      }
    }
  }
};

// For data that is read again, such as a norm's parameters.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_cached(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// For data that is read once. It is issued where it is written, ahead of the work that follows.
template <int N, bool kBypassL1 = false, class T>
__device__ __forceinline__ Pack<T, N> load_once(const T* address) {
  Pack<T, N> pack;
  uint32_t* words = pack.words;
  if constexpr (sizeof(pack) == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(address));
  } else if constexpr (kBypassL1) {
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  }
  return pack;
}

// The condition is a predicate: behind a branch, the compiler would also hold back the loads that
// the pack depends on.
template <bool kBypassL1 = false, class T, int N>
__device__ __forceinline__ void store(T* address, const Pack<T, N>& pack, bool condition = true) {
  const uint32_t* words = pack.words;
  if constexpr (sizeof(pack) == 8) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0;"
        "  @wanted st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(address),
        "r"(words[0]), "r"(words[1]), "r"(int{condition}));
  } else if constexpr (kBypassL1) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
        "  @wanted st.global.L1::no_allocate.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int{condition}));
  } else {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
        "  @wanted st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
        "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int{condition}));
  }
}

}  // namespace torch_ops::cuda
