// The scratch memory through which blocks that share a row, but no cluster, trade their sums.
#pragma once

#include "core/cuda/device.h"
#include "core/cuda/launch.h"

namespace torch_ops::cuda {

class Headstart;

struct Mailbox {
  static constexpr int kLetterWords = 4;  // for two sums in float64
  static constexpr int kRounds = 8;       // that it holds a letter of each block for

  uint64_t* words;

  static int word_count(const Device& device) {
    return kRounds * device.multiprocessors * kLetterWords;
  }

  // Comes before each kernel that uses it, and takes the head start which that one cannot. It has a
  // block for each multiprocessor.
  void clear(const Headstart& headstart, Queue queue) const;
};

}  // namespace torch_ops::cuda
