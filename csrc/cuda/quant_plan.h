// Launch heuristics of the fake-quantization kernels, measured on an H100.
#pragma once

namespace torch_ops::cuda {

// Each thread takes one pack: a full multiprocessor then has enough in flight, and more is slower.
constexpr int kQuantThreads = 256;

}  // namespace torch_ops::cuda
