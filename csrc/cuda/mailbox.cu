#include "cuda/mailbox.h"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {
namespace {

__global__ void norm_clear_mailbox(Mailbox mailbox, int count) {
  await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) mailbox.words[index] = 0;
}

}  // namespace

void Mailbox::clear(Queue queue) const {
  constexpr int kThreads = 256;
  const Device& device = device_facts(queue.device);
  const int count = word_count(device);
  Launch(ceil_div(count, kThreads), kThreads, queue)
      .early(device)
      .run(norm_clear_mailbox, *this, count);
}

}  // namespace torch_ops::cuda
