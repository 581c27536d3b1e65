#include "core/cuda/runtime.cuh"
#include "norm/cuda/pdl_prefetch.cuh"
#include "norm/cuda/spread/all_reduce_buffer.h"

namespace torch_ops::cuda {
namespace {

__global__ void norm_clear_all_reduce(AllReduceBuffer buffer, PdlPrefetch pdl_prefetch) {
  pdl_prefetch.prefetch();
  pdl_wait();
  buffer.words[blockIdx.x * blockDim.x + threadIdx.x] = 0;
}

}  // namespace

void AllReduceBuffer::clear(const PdlPrefetch& pdl_prefetch, Stream stream) const {
  const Device& device = device_facts(stream.device);
  Launch(device.sm_count, word_count(device) / device.sm_count, stream)
      .with_pdl(device)
      .run(norm_clear_all_reduce, *this, pdl_prefetch);
}

}  // namespace torch_ops::cuda
