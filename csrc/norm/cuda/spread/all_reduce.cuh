// An all-reduce, through global memory, over the blocks that share a row in the spread kernels.
// Those are the blocks along y. One warp of each block runs it, once for each row, and each such
// exchange is called a round. The warp spins until the other blocks' sums arrive, so the launch
// must be cooperative.
#pragma once

#include "core/cuda/team.cuh"
#include "norm/cuda/spread/plan.h"

namespace torch_ops::cuda {

template <class Real>
class AllReduce {
 public:
  using Message = Sums<Real, 2>;

  TORCH_OPS_DEVICE explicit AllReduce(AllReduceBuffer buffer) : buffer_(buffer) {}

  // Publishes this block's sums for a round. This overwrites its message from kRounds rounds
  // earlier, which every block must have received by now.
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

  // Waits for the messages of all blocks for a round, and returns their sum, added in a fixed
  // order.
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
  // Each 64-bit word of a message holds 32 bits of the sums, and the round's number plus 1. A word
  // is written atomically, so a reader that sees the right number also has the data, without a
  // fence.
  static constexpr int kWords = sizeof(Message) / 4;
  // The messages that a lane reads at once. With five, a warp covers all the SMs of an H100.
  static constexpr int kBatch = 5;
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
