// The native ops of the gated activation, the rotary position embedding and the gated residual add,
// with their schemas. They accept any strides.
#pragma once

#include "bindings/elementwise_checks.h"
#include "bindings/entries.h"

namespace torch_ops::bindings {

inline GateActivation gate_activation(const char* op, int64_t number) {
  return enumerator(op, "activation", number,
                    {GateActivation::kSilu, GateActivation::kGelu, GateActivation::kGeluTanh});
}

template <class Backend>
void act_and_mul_into(Tensor gate_tensor, Tensor up_tensor, int64_t activation,
                      Tensor output_tensor) {
  constexpr const char* kOp = "act_and_mul";
  const Operand gate(kOp, "gate", gate_tensor), up(kOp, "up", up_tensor);
  Operand output(kOp, "output", output_tensor);
  check_placement({&gate, &up}, {&output});
  up.has_shape(gate.sizes).has_dtype(gate.floating().dtype);
  output.has_dtype(gate.dtype);

  CheckedElementwise<ActAndMul> call(gate, gate, up, output);
  call.args.activation = gate_activation(kOp, activation);
  call.template run<Backend>(output);
}

// The two results may be parts of one tensor, such as the halves of its last dimension.
template <class Backend>
void act_and_mul_backward_into(Tensor grad_tensor, Tensor gate_tensor, Tensor up_tensor,
                               int64_t activation, OptionalTensor grad_gate_tensor,
                               OptionalTensor grad_up_tensor) {
  constexpr const char* kOp = "act_and_mul_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), gate(kOp, "gate", gate_tensor),
      up(kOp, "up", up_tensor);
  Operand grad_gate(kOp, "grad_gate", grad_gate_tensor), grad_up(kOp, "grad_up", grad_up_tensor);
  grad_up.may_replace(grad);
  check_placement({&gate, &up, &grad}, {&grad_gate});
  check_placement({&gate, &up, &grad}, {&grad_up});
  for (const Operand* operand :
       std::initializer_list<const Operand*>{&up, &grad, &grad_gate, &grad_up}) {
    operand->has_shape(gate.sizes).has_dtype(gate.floating().dtype);
  }
  if (!grad_up.interleaves_with(grad_gate)) grad_up.apart_from(grad_gate);

  CheckedElementwise<ActAndMulBackward> call(gate, grad, gate, up, grad_gate, grad_up);
  call.args.activation = gate_activation(kOp, activation);
  if (grad_gate || grad_up) call.template run<Backend>(grad_gate ? grad_gate : grad_up);
}

// With `transposed`, this is the backward pass, and `input` is the incoming gradient.
template <class Backend>
void rope_into(Tensor input_tensor, Tensor cos_tensor, Tensor sin_tensor, bool interleaved,
               bool per_pair, bool transposed, Tensor output_tensor) {
  const char* op = transposed ? "rope_backward" : "rope";
  const Operand input(op, "input", input_tensor), cos(op, "cos", cos_tensor),
      sin(op, "sin", sin_tensor);
  Operand output(op, "output", output_tensor);
  check_placement({&input, &cos, &sin}, {&output});

  CheckedElementwise<Rope> call(input, input, cos, sin, output);
  if (input.dtype == DType::kFloat64) output.has_dtype(input.dtype);
  call.args.rotated = check_tables(input, cos, sin, per_pair);
  call.args.width = input.sizes.back();
  call.args.column_strides = call.strides(call.rank() - 1);
  call.args.interleaved = interleaved;
  call.args.per_pair = per_pair;
  call.args.transposed = transposed;
  call.template run<Backend>(output, 1);
}

// The output has the wider dtype of the input and the residual.
template <class Backend>
void gated_add_into(Tensor input_tensor, Tensor gate_tensor, Tensor residual_tensor,
                    Tensor output_tensor) {
  constexpr const char* kOp = "gated_add";
  const Operand input(kOp, "input", input_tensor), gate(kOp, "gate", gate_tensor),
      residual(kOp, "residual", residual_tensor);
  Operand output(kOp, "output", output_tensor);
  check_placement({&input, &gate, &residual}, {&output});

  CheckedElementwise<GatedAdd> call(input, input, gate, residual, output);
  check_broadcast(gate, input.sizes);
  residual.has_shape(input.sizes);
  if (input.dtype == DType::kFloat64) residual.has_dtype(input.dtype);
  output.has_dtype(residual.element_bytes > input.element_bytes ? residual.dtype : input.dtype);
  call.template run<Backend>(output);
}

// Returns 0 on success. If the workspace is too small, it writes nothing and returns the size that
// it needs. The residual's gradient is `grad_output` itself, so it is not among the results.
template <class Backend>
int64_t gated_add_backward_into(Tensor grad_tensor, Tensor input_tensor, Tensor gate_tensor,
                                OptionalTensor grad_input_tensor, OptionalTensor grad_gate_tensor,
                                OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "gated_add_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor),
      gate(kOp, "gate", gate_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_gate(kOp, "grad_gate", grad_gate_tensor), workspace(kOp, "workspace", workspace_tensor);
  check_placement({&input, &grad, &gate}, {&grad_input, &grad_gate, &workspace});

  CheckedElementwise<GatedAddBackward> call(input, grad, input, gate, grad_input);
  check_broadcast(gate, input.sizes);
  grad.has_shape(input.sizes);
  if (grad.dtype != compute_dtype(input.dtype)) grad.has_dtype(input.dtype);
  grad_input.has_dtype(input.dtype);
  grad_gate.has_shape(gate.sizes).has_dtype(gate.dtype).contiguous();
  workspace.has_dtype(compute_dtype(input.dtype)).contiguous().pack_aligned();
  if (!grad_input.data && !grad_gate.data) return 0;

  GatedAddBackward& args = call.args;
  const auto is_summed = [&](int dim) { return broadcast_size(gate, call.rank(), dim) == 1; };
  args.grad_gate = grad_gate.data;
  args.count = call.lay_out(args.layout, grad_gate ? grad_gate : grad_input,
                            [&](int dim) { return !is_summed(dim); });
  args.terms = call.lay_out(args.summed, grad, is_summed);
  return Backend::run(input.device_index, args, Workspace{workspace.data, workspace.numel});
}

template <class Library>
void define_elementwise_ops(Library& library) {
  library.def("_act_and_mul_into(Tensor gate, Tensor up, int activation, Tensor(a!) output) -> ()");
  library.def(
      "_act_and_mul_backward_into(Tensor grad_output, Tensor gate, Tensor up, int activation, "
      "Tensor(a!)? grad_gate, Tensor(b!)? grad_up) -> ()");
  library.def(
      "_rope_into(Tensor input, Tensor cos, Tensor sin, bool interleaved, bool per_pair, "
      "bool transposed, Tensor(a!) output) -> ()");
  library.def(
      "_gated_add_into(Tensor input, Tensor gate, Tensor residual, Tensor(a!) output) -> ()");
  library.def(
      "_gated_add_backward_into(Tensor grad_output, Tensor input, Tensor gate, "
      "Tensor(a!)? grad_input, Tensor(b!)? grad_gate, Tensor(c!)? workspace) -> int");
}

// Calls `visit(name, entries)` for each of these ops, as `for_each_op` does for all.
template <class Backend, class Visit>
void for_each_elementwise_op(Visit visit) {
  visit("_act_and_mul_into", Entries<&act_and_mul_into<Backend>>{});
  visit("_act_and_mul_backward_into", Entries<&act_and_mul_backward_into<Backend>>{});
  visit("_rope_into", Entries<&rope_into<Backend>>{});
  visit("_gated_add_into", Entries<&gated_add_into<Backend>>{});
  visit("_gated_add_backward_into", Entries<&gated_add_backward_into<Backend>>{});
}

}  // namespace torch_ops::bindings
