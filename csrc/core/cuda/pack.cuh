// Packs, and the loads and stores that move them. A pack is up to 16 bytes of neighbouring
// elements, which a thread moves with one memory access.
#pragma once

#include "core/index.h"

namespace torch_ops::cuda {

// The number of elements in a pack, for a kernel that moves tensors of types A and B. The wider
// type sets the number, so that a warp's accesses to both tensors have no gaps. A pack of the
// narrower type then has only 8 bytes.
template <class A, class B = A>
constexpr int kPackSize = kPackBytes / (sizeof(A) > sizeof(B) ? sizeof(A) : sizeof(B));

// Rounds two floats to the 16-bit type T, and returns both in one 32-bit word.
template <class T>
TORCH_OPS_DEVICE uint32_t narrow_pair(float low, float high) {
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

// N elements of type T. They are held as 32-bit words, so that two 16-bit elements share a
// register. Index a pack only with compile-time constants, or the compiler moves it to local
// memory. `element(i)` returns the stored type, and `pack[i]` returns the compute type.
template <class T, int N>
struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Pack {
  static constexpr int kWords = sizeof(T) * N / 4;
  uint32_t words[kWords];

  TORCH_OPS_DEVICE static Pack of(const Compute<T>* values) {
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

  TORCH_OPS_DEVICE static Pack filled(Compute<T> value) {
    Compute<T> values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = value;
    return of(values);
  }

  TORCH_OPS_DEVICE static Pack of_elements(const T (&elements)[N]) {
    Pack pack;
    memcpy(pack.words, elements, sizeof(pack));
    return pack;
  }

  TORCH_OPS_DEVICE T element(int i) const {
    if constexpr (sizeof(T) == 2) {
      return {static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))};
    } else if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else {
      return __hiloint2double(words[2 * i + 1], words[2 * i]);
    }
  }

  TORCH_OPS_DEVICE Compute<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return widen(element(i));
    }
  }

  // Adds two packs elementwise, and rounds each sum to T.
  template <class Other>
  TORCH_OPS_DEVICE Pack operator+(const Pack<Other, N>& other) const {
    Compute<T> sums[N];
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = (*this)[i] + other[i];
    return of(sums);
  }

  TORCH_OPS_DEVICE Pack operator|(Pack other) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) other.words[i] |= words[i];
    return other;
  }

  // Returns a copy in which the elements outside [begin, end) are zero.
  TORCH_OPS_DEVICE Pack within(int begin, int end) const {
    const auto keeps = [&](int i) { return i >= begin && i < end; };
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t halves = (keeps(2 * i) ? 0xffff : 0) | (keeps(2 * i + 1) ? 0xffff0000 : 0);
      pack.words[i] = words[i] & (sizeof(T) == 2 ? halves : keeps(i * 4 / sizeof(T)) ? ~0u : 0);
    }
    return pack;
  }

  // Stops the compiler from keeping float32 copies of 16-bit elements for later use, which would
  // take twice the registers. It does so by pretending to change the words. In code without
  // branches an empty asm statement is not enough, so kBranchFree issues a real instruction: it
  // adds blockIdx.z, which is always 0 in those kernels.
  template <bool kBranchFree>
  TORCH_OPS_DEVICE void forget_widened() {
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

// The threads along x take the packs of a row in turn, so that a warp's accesses are contiguous.
// Returns the number of columns from a thread's first pack to the one `packs` places later.
template <int N>
TORCH_OPS_DEVICE int pack_distance(int packs) {
  return packs * (blockDim.x * N);
}

// Returns the column at which this thread's pack number `pack` starts, within the block's columns.
template <int N>
TORCH_OPS_DEVICE int pack_column(int pack) {
  return threadIdx.x * N + pack_distance<N>(pack);
}

// Makes the compiler keep a global address in registers. It would otherwise recompute the address
// for each pack.
template <class T>
TORCH_OPS_DEVICE T* in_registers(T* global) {
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Reads a pack from an address that is not aligned. The window loads the aligned 8-byte pairs of
// words that cover the pack, which is one pair more than the pack has, and then shifts the pack
// out.
template <class T, int N>
struct PackWindow {
  static constexpr int kWords = Pack<T, N>::kWords;
  static constexpr int kSpareBytes = sizeof(uint2);
  uint32_t words[kWords + 2];

  TORCH_OPS_DEVICE static PackWindow at(const uint2* pairs) {
    PackWindow window;
#pragma unroll
    for (int i = 0; i < kWords + 2; i += 2) {
      const uint2 pair = pairs[i / 2];
      window.words[i] = pair.x;
      window.words[i + 1] = pair.y;
    }
    return window;
  }

  TORCH_OPS_DEVICE static PackWindow filled(Compute<T> value) {
    PackWindow window;
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) window.words[i] = Pack<T, N>::filled(value).words[i % 2];
    return window;
  }

  // Returns the pack that starts `skipped` bytes into the window, where skipped < kSpareBytes.
  TORCH_OPS_DEVICE Pack<T, N> pack(unsigned skipped) const {
    const auto word = [&](int i) {
      return sizeof(T) < 8 && skipped >= 4 ? words[i + 1] : words[i];
    };
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      pack.words[i] = sizeof(T) == 2 ? __funnelshift_r(word(i), word(i + 1), skipped * 8) : word(i);
    }
    return pack;
  }
};

// Loads a pack with an ordinary cached load. Use it for data that is read many times, such as a
// norm's weight.
template <int N, class T>
TORCH_OPS_DEVICE Pack<T, N> load_cached(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

// Loads the N elements from `column` on, one at a time, from an array of `width` elements. Columns
// outside the array are clamped to its first or last element.
template <int N, class T>
TORCH_OPS_DEVICE Pack<T, N> load_clamped(const T* array, int column, int width) {
  T elements[N];
#pragma unroll
  for (int i = 0; i < N; ++i) elements[i] = array[min(max(column + i, 0), width - 1)];
  return Pack<T, N>::of_elements(elements);
}

TORCH_OPS_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Prefetches a range into the L2 cache. The address and the size must be multiples of 16 bytes.
// Before sm_90 this does nothing.
TORCH_OPS_DEVICE void prefetch_to_l2(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// The cache policy of a load or a store. With kPastL1, the access bypasses the L1 cache.
enum class Caching {
  kUsual,
  kPastL1,
  kEvictFirst,  // for stores that should not push the data that is read next out of L2
};

// Loads a pack of data that is read only once. The asm statement is volatile, so the compiler does
// not move the load down to its first use. The hint L2::128B makes the L2 cache fetch the whole
// line, since neighbouring threads need the rest of it.
template <int N, Caching kCaching = Caching::kUsual, class T>
TORCH_OPS_DEVICE Pack<T, N> load_once(const T* address) {
  Pack<T, N> pack;
  uint32_t* words = pack.words;
  if constexpr (sizeof(pack) == 8) {
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(address));
  } else if constexpr (kCaching == Caching::kPastL1) {
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  } else {
    asm volatile("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
  }
  return pack;
}

#define TORCH_OPS_STORE_PACK(hint)                                                      \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global" hint \
               ".v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),                      \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int{condition}))

// Stores a pack if `condition` holds. The store is predicated, because with a branch the compiler
// would also delay the loads that the pack depends on.
template <Caching kCaching = Caching::kUsual, class T, int N>
TORCH_OPS_DEVICE void store(T* address, const Pack<T, N>& pack, bool condition = true) {
  const uint32_t* words = pack.words;
  if constexpr (sizeof(pack) == 8) {
    asm volatile(
        "{ .reg .pred wanted; setp.ne.b32 wanted, %3, 0;"
        "  @wanted st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(address),
        "r"(words[0]), "r"(words[1]), "r"(int{condition}));
  } else if constexpr (kCaching == Caching::kPastL1) {
    TORCH_OPS_STORE_PACK(".L1::no_allocate");
  } else if constexpr (kCaching == Caching::kEvictFirst) {
    TORCH_OPS_STORE_PACK(".cs");
  } else {
    TORCH_OPS_STORE_PACK("");
  }
}

#undef TORCH_OPS_STORE_PACK

// Stores only the elements [begin, end) of a pack. Two 16-bit elements that share a word are stored
// together.
template <class T, int N>
TORCH_OPS_DEVICE void store_within(T* address, const Pack<T, N>& pack, int begin, int end) {
  const auto keeps = [&](int i) { return i >= begin && i < end; };
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool paired = sizeof(T) == 2 && keeps(i ^ 1);
    if (keeps(i) && !paired) address[i] = pack.element(i);
    if (keeps(i) && paired && i % 2 == 0)
      *reinterpret_cast<uint32_t*>(address + i) = pack.words[i / 2];
  }
}

}  // namespace torch_ops::cuda
