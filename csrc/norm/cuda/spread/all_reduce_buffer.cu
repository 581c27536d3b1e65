#include "core/cuda/runtime.cuh"
#include "norm/cuda/pdl_prefetch.cuh"
#include "norm/cuda/spread/all_reduce_buffer.h"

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
