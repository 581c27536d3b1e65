// Sums over a team: the threads that work together on one row or one group. A team can be a part of
// a warp, several warps, or threads in all the blocks of a cluster.
//
// The launch must have this shape:
//   blockDim.x   A team's threads in one block: a power of two up to 32, or a multiple of 32.
//   blockDim.y   The teams in a block. The block must consist of whole warps.
//   gridDim.y    The blocks that a team spans. If there are several, they must form one cluster.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "core/cuda/device.h"

namespace torch_ops::cuda {

// N running sums that are reduced together.
template <class Real, int N>
struct alignas(sizeof(Real) * N) Sums {
  Real values[N];

  TORCH_OPS_DEVICE Real& operator[](int i) { return values[i]; }

  TORCH_OPS_DEVICE Sums operator+(Sums other) const {
#pragma unroll
    for (int i = 0; i < N; ++i) other[i] += values[i];
    return other;
  }
};

// Sums over each aligned group of `lanes` lanes of a warp, with a butterfly of shuffles. Every lane
// of a group gets exactly the same result.
template <int kMaxLanes, class Real, int N>
TORCH_OPS_DEVICE Sums<Real, N> sum_lanes(Sums<Real, N> sums, int lanes = kMaxLanes) {
#pragma unroll
  for (int distance = 1; distance < kMaxLanes; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // A needless shuffle is cheaper than a branch around it.
      const Real other = __shfl_xor_sync(kAllLanes, sums[i], distance);
      sums[i] += distance < lanes ? other : 0;
    }
  }
  return sums;
}

// All threads of the block, or of the cluster, must make the same calls on their Team, because
// those contain barriers. kMaxThreads is an upper bound on the number of these threads.
template <class Real, int kMaxThreads, bool kClustered = false>
class Team {
 public:
  // Each warp writes its partial sums to a slot. Consecutive sums alternate between two sets of
  // slots, so that a fast warp cannot overwrite what a slow one has yet to read.
  struct Shared {
    Sums<Real, 2> slots[2][kMaxThreads / kWarpSize];
    // In a cluster, an mbarrier for each set of slots counts the bytes that have arrived.
    uint64_t arrivals[2];
  };

  TORCH_OPS_DEVICE explicit Team(Shared& shared) : shared_(shared) {
    if (blocks() > 1) open_cluster();
  }

  // Waits until every block of the cluster has set up its mbarriers. Call this once before the
  // first `sum`, and as late as possible, so that other work hides the wait.
  TORCH_OPS_DEVICE void assemble() {
#if __CUDA_ARCH__ >= 900
    if (blocks() > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Returns the team's totals to each of its threads. N is 1 or 2. The order of the additions is
  // fixed, so results repeat bit for bit.
  template <int N>
  TORCH_OPS_DEVICE Sums<Real, N> sum(Sums<Real, N> sums) {
    if (blockDim.x < kWarpSize) return sum_lanes<kWarpSize / 2>(sums, blockDim.x);
    sums = sum_lanes<kWarpSize>(sums);
    if (size() == kWarpSize) return sums;

    const int lane = threadIdx.x % kWarpSize;
    const int warps = static_cast<unsigned>(size()) / kWarpSize;
    Sums<Real, 2>* slots = shared_.slots[round_ % 2] + threadIdx.y * warps;
    Sums<Real, 2>* own_slot = slots + static_cast<unsigned>(rank()) / kWarpSize;
    const Sums<Real, 2> own{sums[0], sums[N - 1]};
    if (blocks() > 1) {
      exchange_in_cluster(own_slot, own);
    } else {
      if (lane == 0) *own_slot = own;
      __syncthreads();
    }
    ++round_;

    // Each group of eight lanes adds up the slots of all the team's warps.
    constexpr int kReaders = 8;
    sums = {};
#pragma unroll 1
    for (int warp = lane % kReaders; warp < warps; warp += kReaders) {
      Sums<Real, 2> slot = slots[warp];
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += slot[i];
    }
    return sum_lanes<kReaders>(sums);
  }

 private:
  TORCH_OPS_DEVICE static int blocks() { return kClustered ? gridDim.y : 1; }
  TORCH_OPS_DEVICE static int size() { return blockDim.x * blocks(); }
  TORCH_OPS_DEVICE static int rank() {
    return (kClustered ? blockIdx.y * blockDim.x : 0) + threadIdx.x;
  }

  TORCH_OPS_DEVICE static bool leads_block() { return threadIdx.x == 0 && threadIdx.y == 0; }

  // Sets up this block's mbarriers, and arrives at the cluster barrier that `assemble` waits on.
  TORCH_OPS_DEVICE void open_cluster() {
#if __CUDA_ARCH__ >= 900
    if (leads_block()) {
      for (uint64_t& arrivals : shared_.arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(&arrivals))
                     : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // Writes a warp's sums to its slot in every block of the cluster, and waits until all the slots
  // of this block are filled. This uses an mbarrier, because a cluster barrier would also wait for
  // the thread's earlier stores to reach global memory.
  TORCH_OPS_DEVICE void exchange_in_cluster(Sums<Real, 2>* slot, Sums<Real, 2> sums) {
#if __CUDA_ARCH__ >= 900
    const uint32_t arrivals = shared_address(&shared_.arrivals[round_ % 2]);
    if (leads_block()) {
      const uint32_t bytes = size() / kWarpSize * blockDim.y * sizeof(sums);
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(arrivals),
                   "r"(bytes)
                   : "memory");
    }
    const int peer = threadIdx.x % kWarpSize;
    if (peer < blocks()) send(in_block(shared_address(slot), peer), sums, in_block(arrivals, peer));
    uint32_t complete;
    do {
      asm volatile(
          "{ .reg .pred done;"
          "  mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], %2;"
          "  selp.u32 %0, 1, 0, done; }"
          : "=r"(complete)
          : "r"(arrivals), "r"(round_ / 2 % 2)
          : "memory");
    } while (!complete);
#endif
  }

#if __CUDA_ARCH__ >= 900
  // Maps an address in this block's shared memory to the same place in another block's.
  TORCH_OPS_DEVICE static uint32_t in_block(uint32_t address, int block) {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(block));
    return mapped;
  }

  TORCH_OPS_DEVICE static void send(uint32_t to, Sums<Real, 2> sums, uint32_t arrivals) {
    if constexpr (sizeof(Real) == 4) {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
              "r"(to),
          "f"(sums[0]), "f"(sums[1]), "r"(arrivals)
          : "memory");
    } else {
      asm volatile(
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [%0], {%1, %2}, [%3];" ::
              "r"(to),
          "d"(sums[0]), "d"(sums[1]), "r"(arrivals)
          : "memory");
    }
  }
#endif

  Shared& shared_;
  uint32_t round_ = 0;
};

}  // namespace torch_ops::cuda
