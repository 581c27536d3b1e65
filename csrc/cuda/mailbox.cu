#include "cuda/headstart.cuh"
#include "cuda/mailbox.h"
#include "cuda/runtime.cuh"

namespace torch_ops::cuda {
namespace {

__global__ void norm_clear_mailbox(Mailbox mailbox, Headstart headstart) {
  headstart.prefetch();
  await_previous_kernel();
  mailbox.words[blockIdx.x * blockDim.x + threadIdx.x] = 0;
}

}  // namespace

void Mailbox::clear(const Headstart& headstart, Queue queue) const {
  const Device& device = device_facts(queue.device);
  Launch(device.multiprocessors, word_count(device) / device.multiprocessors, queue)
      .early(device)
      .run(norm_clear_mailbox, *this, headstart);
}

}  // namespace torch_ops::cuda
