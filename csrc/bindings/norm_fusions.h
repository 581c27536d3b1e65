// The native ops of the gated RMS norm, the fused add with a gate, the RMS norm with RoPE, and a
// norm whose backward pass works from its output. Their return values mean the same as those of the
// ops in norm.h.
#pragma once

#include "bindings/norm_checks.h"
#include "norm/kept_columns.h"

namespace torch_ops::bindings {

// The gated norm is taken over the last `dims` dimensions.
template <class Backend>
int64_t gated_norm_into(Tensor input_tensor, Tensor gate_tensor, OptionalTensor weight_tensor,
                        int64_t dims, double eps, double weight_offset, int64_t activation,
                        bool gate_first, Tensor output_tensor, OptionalTensor moments_tensor) {
  constexpr const char* kOp = "gated_rms_norm";
  const Operand input(kOp, "input", input_tensor), gate(kOp, "gate", gate_tensor),
      weight(kOp, "weight", weight_tensor);
  Operand output(kOp, "output", output_tensor), moments(kOp, "moments", moments_tensor);
  check_placement({&input, &gate, &weight}, {&output, &moments});

  CheckedNorm<NormForward> norm(input, -std::max<int64_t>(dims, 0), dims, eps, false);
  norm.add_gate(gate, activation, gate_first);
  norm.add_beside(NormForward::kOutput, output);
  norm.allow_sets();
  norm.add_weight(weight, weight_offset);
  norm.add_moments(moments);
  return norm.template run<Backend>(Operand(kOp, "workspace", std::nullopt));
}

template <class Backend>
int64_t gated_norm_backward_into(Tensor grad_tensor, Tensor input_tensor, Tensor gate_tensor,
                                 OptionalTensor weight_tensor, Tensor moments_tensor, int64_t dims,
                                 double eps, double weight_offset, int64_t activation,
                                 bool gate_first, Tensor grad_input_tensor, Tensor grad_gate_tensor,
                                 OptionalTensor grad_weight_tensor,
                                 OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "gated_rms_norm_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor),
      gate(kOp, "gate", gate_tensor), weight(kOp, "weight", weight_tensor),
      moments(kOp, "moments", moments_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_gate(kOp, "grad_gate", grad_gate_tensor),
      grad_weight(kOp, "grad_weight", grad_weight_tensor),
      workspace(kOp, "workspace", workspace_tensor);
  check_placement({&input, &grad, &gate, &weight, &moments},
                  {&grad_input, &grad_gate, &grad_weight, &workspace});

  CheckedNorm<NormBackward> norm(input, -std::max<int64_t>(dims, 0), dims, eps, false);
  norm.add_gate(gate, activation, gate_first);
  norm.add_beside(NormBackward::kGradOutput, grad);
  norm.add_like_input(NormBackward::kGradInput, grad_input);
  norm.add_like_input(NormBackward::kGradGate, grad_gate);
  norm.allow_sets();
  norm.add_weight(weight, weight_offset);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.add_moments(moments);
  if (input.numel == 0) input.reject("is empty, so there is nothing to launch");
  return norm.template run<Backend>(workspace);
}

// Returns whether the sum of a fused add has the input's dtype and not the residual's. The kernels
// take the residual as their input, and the op's input as an addend that is never wider.
inline bool widens_residual(const Operand& input, const Operand& residual) {
  return input.dtype == DType::kFloat32 && is_16_bit_float(residual.dtype);
}

// Normalizes summed = residual + input * gate over the last `dims` dimensions.
template <class Backend>
int64_t gated_add_norm_into(Tensor input_tensor, Tensor gate_tensor, Tensor residual_tensor,
                            OptionalTensor weight_tensor, OptionalTensor bias_tensor, int64_t dims,
                            double eps, double weight_offset, bool centered, Tensor output_tensor,
                            Tensor summed_tensor, OptionalTensor moments_tensor) {
  const char* op = centered ? "add_layer_norm" : "add_rms_norm";
  const Operand input(op, "input", input_tensor), gate(op, "gate", gate_tensor),
      residual(op, "residual", residual_tensor), weight(op, "weight", weight_tensor),
      bias(op, "bias", bias_tensor);
  Operand output(op, "output", output_tensor), summed(op, "summed", summed_tensor),
      moments(op, "moments", moments_tensor);
  check_placement({&input, &gate, &residual, &weight, &bias}, {&output, &summed, &moments});
  if (widens_residual(input, residual)) return kNotFused;

  CheckedNorm<NormForward> norm(residual, -std::max<int64_t>(dims, 0), dims, eps, centered);
  norm.add_narrower(NormForward::kAddend, input);
  norm.add_like_input(NormForward::kSummed, summed);
  norm.add_beside(NormForward::kOutput, output);
  norm.allow_sets();
  norm.add_weight(weight, weight_offset);
  norm.add_bias(bias);
  norm.add_addend_gate(gate, input);
  norm.add_moments(moments);
  return norm.template run<Backend>(Operand(op, "workspace", std::nullopt));
}

template <class Backend>
int64_t gated_add_norm_backward_into(
    Tensor grad_tensor, OptionalTensor grad_summed_tensor, Tensor input_tensor, Tensor gate_tensor,
    Tensor summed_tensor, OptionalTensor weight_tensor, Tensor moments_tensor, int64_t dims,
    double eps, double weight_offset, bool centered, Tensor grad_input_tensor,
    Tensor grad_residual_tensor, OptionalTensor grad_gate_tensor, OptionalTensor grad_weight_tensor,
    OptionalTensor grad_bias_tensor, OptionalTensor workspace_tensor) {
  const char* op = centered ? "add_layer_norm_backward" : "add_rms_norm_backward";
  const Operand grad(op, "grad_output", grad_tensor),
      grad_summed(op, "grad_summed", grad_summed_tensor), input(op, "input", input_tensor),
      gate(op, "gate", gate_tensor), summed(op, "summed", summed_tensor),
      weight(op, "weight", weight_tensor), moments(op, "moments", moments_tensor);
  Operand grad_input(op, "grad_input", grad_input_tensor),
      grad_residual(op, "grad_residual", grad_residual_tensor),
      grad_gate(op, "grad_gate", grad_gate_tensor),
      grad_weight(op, "grad_weight", grad_weight_tensor),
      grad_bias(op, "grad_bias", grad_bias_tensor), workspace(op, "workspace", workspace_tensor);
  check_placement({&input, &grad, &grad_summed, &gate, &summed, &weight, &moments},
                  {&grad_input, &grad_residual, &grad_gate, &grad_weight, &grad_bias, &workspace});
  if (widens_residual(input, grad_residual)) return kNotFused;

  CheckedNorm<NormBackward> norm(summed, -std::max<int64_t>(dims, 0), dims, eps, centered);
  norm.add_narrower(NormBackward::kGradAddend, grad_input.has_dtype(input.dtype));
  norm.add_beside(NormBackward::kGradOutput, grad);
  norm.add_like_input(NormBackward::kGradSummed, grad_summed);
  norm.add_like_input(NormBackward::kGradInput, grad_residual);
  norm.allow_sets();
  norm.add_weight(weight, weight_offset);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.args.grad_bias = norm.add_parameter(grad_bias);
  norm.add_addend_gate(gate, input);
  norm.add_grad_addend_gate(grad_gate, gate, input);
  norm.add_moments(moments);
  if (input.numel == 0) input.reject("is empty, so there is nothing to launch");
  return norm.template run<Backend>(workspace);
}

// Rotates the RMS norm of `input`, which is taken over a head (`dims` is 1) or over all heads (2).
// The moments are numbered as `norm_into` numbers them, whatever the strides are.
template <class Backend>
int64_t rms_norm_rope_into(Tensor input_tensor, Tensor cos_tensor, Tensor sin_tensor,
                           OptionalTensor weight_tensor, int64_t dims, double eps,
                           double weight_offset, bool interleaved, bool per_pair,
                           Tensor output_tensor, OptionalTensor moments_tensor) {
  constexpr const char* kOp = "rms_norm_rope";
  const Operand input(kOp, "input", input_tensor), cos(kOp, "cos", cos_tensor),
      sin(kOp, "sin", sin_tensor), weight(kOp, "weight", weight_tensor);
  Operand output(kOp, "output", output_tensor), moments(kOp, "moments", moments_tensor);
  check_placement({&input, &cos, &sin, &weight}, {&output, &moments});

  CheckedNorm<NormForward> norm(input, -std::max<int64_t>(dims, 0), dims, eps, false);
  norm.add_beside(NormForward::kOutput, output);
  norm.add_weight(weight, weight_offset);
  norm.add_tables(cos, sin, interleaved, per_pair);
  norm.add_moments(moments);
  return norm.template run<Backend>(Operand(kOp, "workspace", std::nullopt));
}

template <class Backend>
int64_t rms_norm_rope_backward_into(Tensor grad_tensor, Tensor input_tensor, Tensor cos_tensor,
                                    Tensor sin_tensor, OptionalTensor weight_tensor,
                                    Tensor moments_tensor, int64_t dims, double eps,
                                    double weight_offset, bool interleaved, bool per_pair,
                                    Tensor grad_input_tensor, OptionalTensor grad_weight_tensor,
                                    OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "rms_norm_rope_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor),
      cos(kOp, "cos", cos_tensor), sin(kOp, "sin", sin_tensor),
      weight(kOp, "weight", weight_tensor), moments(kOp, "moments", moments_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_weight(kOp, "grad_weight", grad_weight_tensor),
      workspace(kOp, "workspace", workspace_tensor);
  check_placement({&input, &grad, &cos, &sin, &weight, &moments},
                  {&grad_input, &grad_weight, &workspace});

  CheckedNorm<NormBackward> norm(input, -std::max<int64_t>(dims, 0), dims, eps, false);
  norm.add_beside(NormBackward::kGradOutput, grad);
  norm.add_like_input(NormBackward::kGradInput, grad_input);
  norm.add_weight(weight, weight_offset);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.add_tables(cos, sin, interleaved, per_pair);
  norm.add_moments(moments);
  if (input.numel == 0) input.reject("is empty, so there is nothing to launch");
  return norm.template run<Backend>(workspace);
}

// Saves the normalized input of the columns in which it cannot be recovered from the output. Call
// it after `norm_into`, whose moments it reads. `kept` has the output's dtype, and only those of
// its slots that are in use are written.
template <class Backend>
int64_t keep_columns_into(Tensor input_tensor, OptionalTensor weight_tensor,
                          OptionalTensor bias_tensor, Tensor moments_tensor, int64_t dim,
                          int64_t dims, double eps, double weight_offset, bool centered,
                          Tensor slots_tensor, Tensor kept_tensor) {
  const char* op = centered ? "layer_norm" : "rms_norm";
  const Operand input(op, "input", input_tensor), weight(op, "weight", weight_tensor),
      bias(op, "bias", bias_tensor), moments(op, "moments", moments_tensor);
  Operand slots(op, "slots", slots_tensor), kept(op, "kept", kept_tensor);
  check_placement({&input, &weight, &bias, &moments}, {&slots, &kept});

  CheckedNorm<KeepColumns> norm(input, dim, dims, eps, centered);
  norm.add_weight(weight, weight_offset);
  norm.add_bias(bias);
  norm.add_moments(moments);
  check_beside(kept, input.dtype);
  norm.add_kept(slots, kept);
  norm.args.output = kept.dtype;
  return norm.template run<Backend>(Operand(op, "workspace", std::nullopt));
}

// `grad_input` must have the output's dtype, or be float32 if the output has 16 bits.
template <class Backend>
int64_t norm_backward_from_output_into(
    Tensor grad_tensor, Tensor output_tensor, OptionalTensor weight_tensor,
    OptionalTensor bias_tensor, Tensor moments_tensor, Tensor slots_tensor, Tensor kept_tensor,
    int64_t dim, int64_t dims, double eps, double weight_offset, bool centered,
    OptionalTensor grad_input_tensor, OptionalTensor grad_weight_tensor,
    OptionalTensor grad_bias_tensor, OptionalTensor workspace_tensor) {
  const char* op = centered ? "layer_norm_backward" : "rms_norm_backward";
  const Operand grad(op, "grad_output", grad_tensor), output(op, "output", output_tensor),
      weight(op, "weight", weight_tensor), bias(op, "bias", bias_tensor),
      moments(op, "moments", moments_tensor), slots(op, "slots", slots_tensor),
      kept(op, "kept", kept_tensor);
  Operand grad_input(op, "grad_input", grad_input_tensor),
      grad_weight(op, "grad_weight", grad_weight_tensor),
      grad_bias(op, "grad_bias", grad_bias_tensor), workspace(op, "workspace", workspace_tensor);
  check_placement({&output, &grad, &weight, &bias, &moments, &slots, &kept},
                  {&grad_input, &grad_weight, &grad_bias, &workspace});

  CheckedNorm<NormBackward> norm(output, dim, dims, eps, centered);
  norm.add_like_input(NormBackward::kGradOutput, grad);
  if (grad_input.dtype != compute_dtype(output.dtype)) grad_input.has_dtype(output.dtype);
  if (grad_input) norm.add_beside(NormBackward::kGradInput, grad_input);
  // A float32 output may have come from a 16-bit input, whose dtype the parameters may then have.
  norm.allow_narrow_parameters({&weight, &bias, &grad_weight, &grad_bias});
  norm.add_weight(weight, weight_offset);
  norm.add_bias(bias);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.args.grad_bias = norm.add_parameter(grad_bias);
  norm.add_moments(moments);
  norm.add_kept(slots, kept.has_dtype(output.dtype));
  if (output.numel == 0) output.reject("is empty, so there is nothing to launch");
  return norm.template run<Backend>(workspace);
}

}  // namespace torch_ops::bindings
