// Binds every native op to a back end. The schemas are in cpu.cpp, whose library always loads.
#pragma once

#include <torch/csrc/stable/library.h>

#include "bindings/norm.h"
#include "bindings/quant.h"
#include "bindings/scheme.h"

// For the functions that Python calls through ctypes.
#define TORCH_OPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace torch_ops::bindings {

// `Backend::run(device_index, args...)` launches the kernel that takes `args`.
template <class Backend, class Library>
void register_kernels(Library& library) {
  library.impl("_norm_into", TORCH_BOX(&norm_into<Backend>));
  library.impl("_norm_backward_into", TORCH_BOX(&norm_backward_into<Backend>));
  library.impl("_layer_norm_forward_into", TORCH_BOX((&lowlevel_forward_into<Backend, false>)));
  library.impl("_layer_norm_inference_into", TORCH_BOX((&lowlevel_forward_into<Backend, true>)));
  library.impl("_layer_norm_backward_into", TORCH_BOX(&lowlevel_backward_into<Backend>));
  library.impl("_fake_quantize_into", TORCH_BOX(&fake_quantize_into<Backend>));
  library.impl("_fake_quantize_backward_into", TORCH_BOX(&fake_quantize_backward_into<Backend>));
  library.impl("_fake_quantize_grads_into", TORCH_BOX(&fake_quantize_grads_into<Backend>));
  library.impl("_observe_into", TORCH_BOX(&observe_into<Backend>));
  library.impl("_range_into", TORCH_BOX(&range_into<Backend>));
  library.impl("_scheme_into", TORCH_BOX(&SchemeOps<Backend>::forward));
  library.impl("_scheme_backward_into", TORCH_BOX(&SchemeOps<Backend>::backward));
}

}  // namespace torch_ops::bindings
