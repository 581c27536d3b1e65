// A warp that trades its block's sums with those of the other blocks along y, through a mailbox.
// It waits for them, so the launch must be cooperative.
#pragma once

#include "core/cuda/team.cuh"
#include "norm/cuda/spread/all_reduce_buffer.h"

namespace torch_ops::cuda {

template <class Real>
class Courier {
 public:
  using Letter = Sums<Real, 2>;

  __device__ __forceinline__ explicit Courier(Mailbox mailbox) : mailbox_(mailbox) {}

  // It takes the place of the letter of `round - Mailbox::kRounds`, which all must have collected.
  __device__ __forceinline__ void post(unsigned round, Letter letter) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto parts = bits_as<Parts>(letter);
    uint32_t part = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) part = lane == i ? parts.values[i] : part;
    if (lane >= kWords) return;
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(slot(round, blockIdx.y) + lane),
                 "l"(uint64_t{round + 1} << 32 | part));
  }

  // The sum of all blocks' letters, in a fixed order.
  __device__ __forceinline__ Letter collect(unsigned round) const {
    Letter total{};
#pragma unroll 1
    for (unsigned first = 0; first < gridDim.y; first += kBatch * kWarpSize) {
      uint64_t words[kBatch][kWords] = {};
      // All lanes go on together: a warp that has diverged takes microseconds for its shuffles.
      while (!__all_sync(kAllLanes, look(round, first + threadIdx.x % kWarpSize, words))) {
      }
#pragma unroll
      for (const auto& letter : words) {
        Parts parts;
#pragma unroll
        for (int i = 0; i < kWords; ++i) parts.values[i] = static_cast<uint32_t>(letter[i]);
        total = total + bits_as<Letter>(parts);
      }
    }
    return sum_lanes<kWarpSize>(total);
  }

 private:
  // Each word of a letter has 32 bits of the sums and the round's number. A word arrives whole, so
  // the reader needs no fence.
  static constexpr int kWords = sizeof(Letter) / 4;
  static constexpr int kBatch = 5;  // letters that a lane has in flight: all of an H100's
  struct Parts {
    uint32_t values[kWords];
  };

  __device__ __forceinline__ uint64_t* slot(unsigned round, unsigned block) const {
    const unsigned walker = round % Mailbox::kRounds * gridDim.x + blockIdx.x;
    return mailbox_.words + (walker * gridDim.y + block) * kWords;
  }

  // Reads a batch of letters, and returns whether all have arrived.
  __device__ __forceinline__ bool look(unsigned round, unsigned first,
                                       uint64_t (&words)[kBatch][kWords]) const {
    const uint64_t* letters = slot(round, first);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (int i = 0; i < kWords; i += 2) {
        if (first + k * kWarpSize >= gridDim.y) continue;
        asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(words[k][i]), "=l"(words[k][i + 1])
                     : "l"(letters + k * kWarpSize * kWords + i));
      }
    }
    bool has_all = true;
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (uint64_t word : words[k]) {
        has_all &= first + k * kWarpSize >= gridDim.y || word >> 32 == round + 1;
      }
    }
    return has_all;
  }

  Mailbox mailbox_;
};

}  // namespace torch_ops::cuda
