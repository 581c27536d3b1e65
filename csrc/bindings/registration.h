// Lists the native ops, and binds them to a back end (the CPU or CUDA). Their schemas are defined
// in cpu.cpp, because the CPU library is always loaded.
#pragma once

#include <torch/csrc/stable/library.h>

#include "bindings/divergence.h"
#include "bindings/elementwise.h"
#include "bindings/entries.h"
#include "bindings/group_norm.h"
#include "bindings/norm_ops.h"
#include "bindings/quant.h"
#include "bindings/scheme.h"

// Marks a function that Python calls through ctypes.
#define TORCH_OPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace torch_ops::bindings {

// Calls `visit(name, entries)` for each native op. The back end must provide
// `Backend::run(device_index, args...)`, which launches the kernel that takes `args`.
template <class Backend, class Visit>
void for_each_op(Visit visit) {
  for_each_norm_op<Backend>(visit);
  for_each_elementwise_op<Backend>(visit);
  visit("_group_norm_into", Entries<&group_norm_into<Backend>>{});
  visit("_group_norm_backward_into", Entries<&group_norm_backward_into<Backend>>{});
  visit("_fake_quantize_into", Entries<&fake_quantize_into<Backend>>{});
  visit("_fake_quantize_backward_into", Entries<&fake_quantize_backward_into<Backend>>{});
  visit("_fake_quantize_grads_into", Entries<&fake_quantize_grads_into<Backend>>{});
  visit("_observe_into", Entries<&observe_into<Backend>>{});
  visit("_range_into", Entries<&range_into<Backend>>{});
  visit("_amax_into", Entries<&amax_into<Backend>>{});
  visit("_scheme_into", Entries<&SchemeOps<Backend>::forward>{});
  visit("_scheme_backward_into", Entries<&SchemeOps<Backend>::backward>{});
  visit("_codes_into", Entries<&SchemeOps<Backend>::quantize>{});
  visit("_divergence_into", Entries<&divergence_into<Backend>>{});
}

template <class Backend, class Library>
void register_kernels(Library& library) {
  for_each_op<Backend>([&](const char* name, auto entries) {
    library.impl(name, TORCH_BOX(&decltype(entries)::boxed));
  });
}

// Returns the entry point through which the eager layer calls an op, or null for an unknown name.
template <class Backend>
DirectOp find_op(std::string_view wanted) {
  DirectOp found = nullptr;
  for_each_op<Backend>([&](const char* name, auto entries) {
    if (wanted == name) found = entries.direct;
  });
  return found;
}

}  // namespace torch_ops::bindings
