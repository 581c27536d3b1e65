// Lists the native ops of the layer norm, the RMS norm and their fusions, with their schemas.
#pragma once

#include "bindings/entries.h"
#include "bindings/norm.h"
#include "bindings/norm_fusions.h"

namespace torch_ops::bindings {

template <class Library>
void define_norm_ops(Library& library) {
  library.def(
      "_norm_into(Tensor input, Tensor? addend, Tensor? weight, Tensor? bias, int dim, int dims, "
      "float eps, float weight_offset, bool centered, Tensor(a!) output, Tensor(b!)? summed, "
      "Tensor(c!)? moments, Tensor(d!)? workspace) -> int");
  library.def(
      "_norm_backward_into(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor? weight, "
      "Tensor moments, int dim, int dims, float eps, float weight_offset, bool centered, "
      "Tensor(a!)? grad_input, Tensor(b!)? grad_addend, Tensor(c!)? grad_weight, "
      "Tensor(d!)? grad_bias, Tensor(e!)? workspace) -> int");
  library.def(
      "_gated_norm_into(Tensor input, Tensor gate, Tensor? weight, int dims, float eps, float "
      "weight_offset, int activation, bool gate_first, Tensor(a!) output, Tensor(b!)? moments) -> "
      "int");
  library.def(
      "_gated_norm_backward_into(Tensor grad_output, Tensor input, Tensor gate, Tensor? weight, "
      "Tensor moments, int dims, float eps, float weight_offset, int activation, bool gate_first, "
      "Tensor(a!) grad_input, Tensor(b!) grad_gate, Tensor(c!)? grad_weight, Tensor(d!)? "
      "workspace) -> int");
  library.def(
      "_gated_add_norm_into(Tensor input, Tensor gate, Tensor residual, Tensor? weight, Tensor? "
      "bias, int dims, float eps, float weight_offset, bool centered, Tensor(a!) output, "
      "Tensor(b!) summed, Tensor(c!)? moments) -> int");
  library.def(
      "_gated_add_norm_backward_into(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor "
      "gate, Tensor summed, Tensor? weight, Tensor moments, int dims, float eps, float "
      "weight_offset, bool centered, Tensor(a!) grad_input, Tensor(b!) grad_residual, Tensor(c!)? "
      "grad_gate, Tensor(d!)? grad_weight, Tensor(e!)? grad_bias, Tensor(f!)? workspace) -> int");
  library.def(
      "_rms_norm_rope_into(Tensor input, Tensor cos, Tensor sin, Tensor? weight, int dims, float "
      "eps, float weight_offset, bool interleaved, bool per_pair, Tensor(a!) output, Tensor(b!)? "
      "moments) -> int");
  library.def(
      "_rms_norm_rope_backward_into(Tensor grad_output, Tensor input, Tensor cos, Tensor sin, "
      "Tensor? weight, Tensor moments, int dims, float eps, float weight_offset, bool interleaved, "
      "bool per_pair, Tensor(a!) grad_input, Tensor(b!)? grad_weight, Tensor(c!)? workspace) -> "
      "int");
  library.def(
      "_keep_columns_into(Tensor input, Tensor? weight, Tensor? bias, Tensor moments, int dim, int "
      "dims, float eps, float weight_offset, bool centered, Tensor(a!) slots, Tensor(b!) kept) -> "
      "int");
  library.def(
      "_norm_backward_from_output_into(Tensor grad_output, Tensor output, Tensor? weight, Tensor? "
      "bias, Tensor moments, Tensor slots, Tensor kept, int dim, int dims, float eps, float "
      "weight_offset, bool centered, Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? "
      "grad_bias, Tensor(d!)? workspace) -> int");
  library.def(
      "_layer_norm_forward_into(Tensor input, Tensor? weight, Tensor? bias, float eps, "
      "Tensor(a!) output, Tensor(b!) mean, Tensor(c!) var, Tensor(d!)? workspace) -> int");
  library.def(
      "_layer_norm_inference_into(Tensor input, Tensor? weight, Tensor? bias, float eps, "
      "Tensor(a!) output, Tensor mean, Tensor var, Tensor(b!)? workspace) -> int");
  library.def(
      "_layer_norm_backward_into(Tensor grad, Tensor input, Tensor? weight, Tensor mean, "
      "Tensor var, float eps, Tensor(a!) grad_input, Tensor(b!) grad_weight, "
      "Tensor(c!) grad_bias, Tensor(d!)? workspace) -> int");
}

// Calls `visit(name, entries)` for each of these ops, as `for_each_op` does for all.
template <class Backend, class Visit>
void for_each_norm_op(Visit visit) {
  visit("_norm_into", Entries<&norm_into<Backend>>{});
  visit("_norm_backward_into", Entries<&norm_backward_into<Backend>>{});
  visit("_gated_norm_into", Entries<&gated_norm_into<Backend>>{});
  visit("_gated_norm_backward_into", Entries<&gated_norm_backward_into<Backend>>{});
  visit("_gated_add_norm_into", Entries<&gated_add_norm_into<Backend>>{});
  visit("_gated_add_norm_backward_into", Entries<&gated_add_norm_backward_into<Backend>>{});
  visit("_rms_norm_rope_into", Entries<&rms_norm_rope_into<Backend>>{});
  visit("_rms_norm_rope_backward_into", Entries<&rms_norm_rope_backward_into<Backend>>{});
  visit("_keep_columns_into", Entries<&keep_columns_into<Backend>>{});
  visit("_norm_backward_from_output_into", Entries<&norm_backward_from_output_into<Backend>>{});
  visit("_layer_norm_forward_into", Entries<&lowlevel_forward_into<Backend, false>>{});
  visit("_layer_norm_inference_into", Entries<&lowlevel_forward_into<Backend, true>>{});
  visit("_layer_norm_backward_into", Entries<&lowlevel_backward_into<Backend>>{});
}

}  // namespace torch_ops::bindings
