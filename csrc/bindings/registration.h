// Binds every native op to a back end. The schemas are in cpu.cpp, whose library always loads.
#pragma once

#include <torch/csrc/stable/library.h>

#include "bindings/norm.h"
#include "bindings/quant.h"

namespace torch_ops::bindings {

// `Backend::run(args, device_index)` launches the kernel that takes `args`.
template <class Backend, class Library>
void register_kernels(Library& library) {
  library.impl("_layer_norm_into", TORCH_BOX(&layer_norm_into<Backend>));
  library.impl("_layer_norm_backward_into", TORCH_BOX(&layer_norm_backward_into<Backend>));
  library.impl("_fake_quantize_into", TORCH_BOX(&fake_quantize_into<Backend>));
  library.impl("_fake_quantize_backward_into", TORCH_BOX(&fake_quantize_backward_into<Backend>));
}

}  // namespace torch_ops::bindings
