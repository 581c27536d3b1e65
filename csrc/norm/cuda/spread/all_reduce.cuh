// One warp of each block runs this all-reduce of the blocks' sums along y, through global memory.
// It waits for the other blocks, so the launch must be cooperative.
#pragma once

#include "core/cuda/team.cuh"
#include "norm/cuda/spread/plan.h"

namespace torch_ops::cuda {

template <class Real>
class AllReduce {
 public:
  using Message = Sums<Real, 2>;

  TORCH_OPS_DEVICE explicit AllReduce(AllReduceBuffer buffer) : buffer_(buffer) {}

  // Overwrites the message of `round - kRounds`, which every block must have received.
  TORCH_OPS_DEVICE void send(unsigned round, Message message) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto parts = bits_as<Parts>(message);
    uint32_t part = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) part = lane == i ? parts.values[i] : part;
    if (lane >= kWords) return;
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(slot(round, blockIdx.y) + lane),
                 "l"(uint64_t{round + 1} << 32 | part));
  }

  // The sum of all blocks' messages, in a fixed order.
  TORCH_OPS_DEVICE Message receive(unsigned round) const {
    Message total{};
#pragma unroll 1
    for (unsigned first = 0; first < gridDim.y; first += kBatch * kWarpSize) {
      uint64_t words[kBatch][kWords] = {};
      // The lanes leave the loop together, because shuffles in a diverged warp take microseconds.
      while (!__all_sync(kAllLanes, poll(round, first + threadIdx.x % kWarpSize, words))) {
      }
#pragma unroll
      for (const auto& message : words) {
        Parts parts;
#pragma unroll
        for (int i = 0; i < kWords; ++i) parts.values[i] = static_cast<uint32_t>(message[i]);
        total = total + bits_as<Message>(parts);
      }
    }
    return sum_lanes<kWarpSize>(total);
  }

 private:
  // Each word of a message has 32 bits of the sums and the round's number. A word arrives whole, so
  // the reader needs no fence.
  static constexpr int kWords = sizeof(Message) / 4;
  static constexpr int kBatch = 5;  // messages that a lane has in flight: all of an H100's
  struct Parts {
    uint32_t values[kWords];
  };

  TORCH_OPS_DEVICE uint64_t* slot(unsigned round, unsigned block) const {
    const unsigned split = round % AllReduceBuffer::kRounds * gridDim.x + blockIdx.x;
    return buffer_.words + (split * gridDim.y + block) * kWords;
  }

  // Reads a batch of messages, and returns whether all have arrived.
  TORCH_OPS_DEVICE bool poll(unsigned round, unsigned first,
                             uint64_t (&words)[kBatch][kWords]) const {
    const uint64_t* messages = slot(round, first);
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (int i = 0; i < kWords; i += 2) {
        if (first + k * kWarpSize >= gridDim.y) continue;
        asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(words[k][i]), "=l"(words[k][i + 1])
                     : "l"(messages + k * kWarpSize * kWords + i));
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

  AllReduceBuffer buffer_;
};

}  // namespace torch_ops::cuda
