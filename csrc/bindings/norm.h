// The native ops of the layer norm and the RMS norm, for any back end. Each checks its operands and
// then launches a kernel.
//
// An op returns 0 if it has run. If its workspace is too small, it writes nothing and returns the
// size that it needs. If no kernel has the requested fusion for this layout, it returns kNotFused.
#pragma once

#include "bindings/norm_checks.h"

namespace torch_ops::bindings {

// Normalizes `input`, or the sum of `input` and `addend`. If the two differ in dtype, `input` must
// be the one that has the dtype of the sum.
template <class Backend>
int64_t norm_into(Tensor input_tensor, OptionalTensor addend_tensor, OptionalTensor weight_tensor,
                  OptionalTensor bias_tensor, int64_t dim, int64_t dims, double eps,
                  double weight_offset, bool centered, Tensor output_tensor,
                  OptionalTensor summed_tensor, OptionalTensor moments_tensor,
                  OptionalTensor workspace_tensor) {
  const char* op = centered ? "layer_norm" : "rms_norm";
  const Operand input(op, "input", input_tensor), addend(op, "addend", addend_tensor),
      weight(op, "weight", weight_tensor), bias(op, "bias", bias_tensor);
  Operand output(op, "output", output_tensor), summed(op, "summed", summed_tensor),
      moments(op, "moments", moments_tensor), workspace(op, "workspace", workspace_tensor);
  check_placement({&input, &addend, &weight, &bias}, {&output, &summed, &moments, &workspace});

  CheckedNorm<NormForward> norm(input, dim, dims, eps, centered);
  if (bool(addend) != bool(summed)) fail(op, "addend and summed must come together");
  norm.add_narrower(NormForward::kAddend, addend);
  norm.add_like_input(NormForward::kSummed, summed);
  norm.add_beside(NormForward::kOutput, output);
  norm.allow_sets();
  norm.add_weight(weight, weight_offset);
  norm.add_bias(bias);
  norm.add_moments(moments);
  return norm.template run<Backend>(workspace);
}

template <class Backend>
int64_t norm_backward_into(Tensor grad_tensor, OptionalTensor grad_summed_tensor,
                           Tensor input_tensor, OptionalTensor weight_tensor, Tensor moments_tensor,
                           int64_t dim, int64_t dims, double eps, double weight_offset,
                           bool centered, OptionalTensor grad_input_tensor,
                           OptionalTensor grad_addend_tensor, OptionalTensor grad_weight_tensor,
                           OptionalTensor grad_bias_tensor, OptionalTensor workspace_tensor) {
  const char* op = centered ? "layer_norm_backward" : "rms_norm_backward";
  const Operand grad(op, "grad_output", grad_tensor), input(op, "input", input_tensor),
      grad_summed(op, "grad_summed", grad_summed_tensor), weight(op, "weight", weight_tensor),
      moments(op, "moments", moments_tensor);
  Operand grad_input(op, "grad_input", grad_input_tensor),
      grad_addend(op, "grad_addend", grad_addend_tensor),
      grad_weight(op, "grad_weight", grad_weight_tensor),
      grad_bias(op, "grad_bias", grad_bias_tensor), workspace(op, "workspace", workspace_tensor);
  check_placement({&input, &grad, &grad_summed, &weight, &moments},
                  {&grad_input, &grad_addend, &grad_weight, &grad_bias, &workspace});

  CheckedNorm<NormBackward> norm(input, dim, dims, eps, centered);
  if (grad_addend && (!grad_input || grad_addend.dtype == input.dtype)) {
    grad_addend.reject("must be a 16-bit copy of a float32 grad_input");
  }
  norm.add_narrower(NormBackward::kGradAddend, grad_addend);
  norm.add_beside(NormBackward::kGradOutput, grad);
  norm.add_like_input(NormBackward::kGradSummed, grad_summed);
  norm.add_like_input(NormBackward::kGradInput, grad_input);
  // The input may be the float32 sum of a fused add with a 16-bit addend. The parameters may then
  // have the addend's dtype.
  norm.allow_narrow_parameters({&grad, &weight, &grad_weight, &grad_bias});
  norm.allow_sets();
  norm.add_weight(weight, weight_offset);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.args.grad_bias = norm.add_parameter(grad_bias);
  norm.add_moments(moments);
  if (input.numel == 0) input.reject("is empty, so there is nothing to launch");
  return norm.template run<Backend>(workspace);
}

// The ops below serve torch_ops.lowlevel. They normalize over the last dimension, and their result
// may overwrite the input, or in the backward pass the incoming gradient.

template <class Backend, bool kMomentsGiven>
int64_t lowlevel_forward_into(Tensor input_tensor, OptionalTensor weight_tensor,
                              OptionalTensor bias_tensor, double eps, Tensor output_tensor,
                              Tensor mean_tensor, Tensor var_tensor,
                              OptionalTensor workspace_tensor) {
  const char* op = kMomentsGiven ? "layer_norm_inference" : "layer_norm_forward";
  const Operand input(op, "input", input_tensor), weight(op, "weight", weight_tensor),
      bias(op, "bias", bias_tensor);
  Operand output(op, "output", output_tensor), mean(op, "mean", mean_tensor),
      var(op, "var", var_tensor), workspace(op, "workspace", workspace_tensor);
  output.may_replace(input);
  if (kMomentsGiven) {
    check_placement({&input, &weight, &bias, &mean, &var}, {&output, &workspace});
  } else {
    check_placement({&input, &weight, &bias}, {&output, &mean, &var, &workspace});
  }

  CheckedNorm<NormForward> norm(input, -1, 1, eps, true);
  norm.args.moments_given = kMomentsGiven;
  norm.add_beside(NormForward::kOutput, output);
  norm.add_weight(weight, 0);
  norm.add_bias(bias);
  norm.add_moments(mean, var);
  return norm.template run<Backend>(workspace);
}

template <class Backend>
int64_t lowlevel_backward_into(Tensor grad_tensor, Tensor input_tensor,
                               OptionalTensor weight_tensor, Tensor mean_tensor, Tensor var_tensor,
                               double eps, Tensor grad_input_tensor, Tensor grad_weight_tensor,
                               Tensor grad_bias_tensor, OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "layer_norm_backward";
  const Operand grad(kOp, "grad", grad_tensor), input(kOp, "input", input_tensor),
      weight(kOp, "weight", weight_tensor), mean(kOp, "mean", mean_tensor),
      var(kOp, "var", var_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_weight(kOp, "grad_weight", grad_weight_tensor),
      grad_bias(kOp, "grad_bias", grad_bias_tensor), workspace(kOp, "workspace", workspace_tensor);
  grad_input.may_replace(grad);
  check_placement({&input, &grad, &weight, &mean, &var},
                  {&grad_input, &grad_weight, &grad_bias, &workspace});

  CheckedNorm<NormBackward> norm(input, -1, 1, eps, true);
  norm.add_beside(NormBackward::kGradOutput, grad);
  norm.add_like_input(NormBackward::kGradInput, grad_input);
  norm.add_weight(weight, 0);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.args.grad_bias = norm.add_parameter(grad_bias);
  norm.add_moments(mean, var);
  return norm.template run<Backend>(workspace);
}

}  // namespace torch_ops::bindings
