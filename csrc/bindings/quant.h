// The native ops of static fake quantization, for any back end. Each checks its operands and then
// launches a kernel.
//
// An op that takes a workspace returns 0 if it has run. Otherwise it returns the size of the
// workspace with which the call must be repeated.
#pragma once

#include "bindings/quant_checks.h"
#include "quant/static/observer.h"

namespace torch_ops::bindings {

using OptionalInt = std::optional<int64_t>;

template <class Backend>
void fake_quantize_into(Tensor input_tensor, OptionalTensor scale_tensor,
                        OptionalTensor zero_point_tensor, double scale_number,
                        double zero_point_number, OptionalInt axis, int64_t quant_min,
                        int64_t quant_max, OptionalInt group_size, int64_t rounding,
                        OptionalTensor enabled_tensor, Tensor output_tensor,
                        OptionalTensor mask_tensor) {
  constexpr const char* kOp = "fake_quantize";
  const Operand input(kOp, "input", input_tensor), scale(kOp, "scale", scale_tensor),
      zero_point(kOp, "zero_point", zero_point_tensor), enabled(kOp, "enabled", enabled_tensor);
  Operand output(kOp, "output", output_tensor), mask(kOp, "mask", mask_tensor);
  output.may_replace(input);
  check_placement({&input, &scale, &zero_point, &enabled}, {&output, &mask});

  CheckedQuant quant(input, axis, group_size);
  quant.add_like_input(SegmentLayout::kWritten, output);
  quant.check_mask(mask);
  const QParamTable qparams = quant.add_qparams(scale, zero_point, scale_number, zero_point_number,
                                                quant_min, quant_max, rounding, enabled);
  if (input.numel == 0) return;

  const QuantShape shape = quant.shape();
  QParamMap map;
  quant.require_room(shape.lay_out(map));
  Backend::run(input.device_index, QuantForward{quant.pass(shape, mask), qparams, map,
                                                static_cast<uint8_t*>(mask.data)});
}

template <class Backend>
void fake_quantize_backward_into(Tensor grad_tensor, Tensor mask_tensor, Tensor grad_input_tensor) {
  constexpr const char* kOp = "fake_quantize_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), mask(kOp, "mask", mask_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor);
  check_placement({&grad, &mask}, {&grad_input});

  CheckedQuant quant(grad);
  quant.add_like_input(SegmentLayout::kWritten, grad_input);
  quant.check_mask(mask);
  if (grad.numel == 0) return;
  Backend::run(grad.device_index, QuantBackward{quant.pass(quant.shape(), mask),
                                                static_cast<const uint8_t*>(mask.data)});
}

// The backward pass that works from the input, and can also give the gradients of the qparams. It
// writes nothing for an empty input.
template <class Backend>
int64_t fake_quantize_grads_into(Tensor grad_tensor, Tensor input_tensor,
                                 OptionalTensor scale_tensor, OptionalTensor zero_point_tensor,
                                 double scale_number, double zero_point_number, OptionalInt axis,
                                 int64_t quant_min, int64_t quant_max, OptionalInt group_size,
                                 int64_t rounding, OptionalTensor enabled_tensor,
                                 double grad_factor, OptionalTensor grad_input_tensor,
                                 OptionalTensor grad_scale_tensor,
                                 OptionalTensor grad_zero_point_tensor,
                                 OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "fake_quantize_backward";
  const Operand grad(kOp, "grad", grad_tensor), input(kOp, "input", input_tensor),
      scale(kOp, "scale", scale_tensor), zero_point(kOp, "zero_point", zero_point_tensor),
      enabled(kOp, "enabled", enabled_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_scale(kOp, "grad_scale", grad_scale_tensor),
      grad_zero_point(kOp, "grad_zero_point", grad_zero_point_tensor),
      workspace(kOp, "workspace", workspace_tensor);
  grad_input.may_replace(grad);
  check_placement({&input, &grad, &scale, &zero_point, &enabled},
                  {&grad_input, &grad_scale, &grad_zero_point, &workspace});
  // These two gradients may need a larger workspace after some groups have already run. The call is
  // then repeated, so its first attempt must not overwrite `grad`.
  if (grad_scale || grad_zero_point) grad.apart_from(grad_input);
  if (!std::isfinite(grad_factor)) fail(kOp, "grad_factor must be finite, got ", grad_factor);

  CheckedQuant quant(input, axis, group_size);
  quant.add_like_input(SegmentLayout::kGrad, grad);
  quant.add_like_input(SegmentLayout::kWritten, grad_input);
  const QParamTable qparams = quant.add_qparams(scale, zero_point, scale_number, zero_point_number,
                                                quant_min, quant_max, rounding, enabled);
  quant.add_result(grad_scale, compute_dtype(input.dtype));
  quant.add_result(grad_zero_point, compute_dtype(input.dtype));
  return quant.run_on_segments<Backend>(
      QuantGradients{input.dtype, input.data, grad.data, grad_input.data, qparams, grad_factor,
                     grad_scale.data, grad_zero_point.data},
      workspace);
}

// Runs one step of an observer, and updates its state in place. An empty input changes nothing.
template <class Backend>
int64_t observe_into(Tensor input_tensor, Tensor observing_tensor, Tensor deriving_tensor,
                     Tensor eps_tensor, Tensor min_tensor, Tensor max_tensor, Tensor scale_tensor,
                     Tensor zero_point_tensor, OptionalInt axis,
                     std::optional<double> averaging_constant, int64_t rule, int64_t quant_min,
                     int64_t quant_max, int64_t symmetric_zero_point,
                     OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "fake_quantize";
  const Operand input(kOp, "input", input_tensor), observing(kOp, "observing", observing_tensor),
      deriving(kOp, "deriving", deriving_tensor), eps(kOp, "eps", eps_tensor);
  Operand min_value(kOp, "min_val", min_tensor), max_value(kOp, "max_val", max_tensor),
      scale(kOp, "scale", scale_tensor), zero_point(kOp, "zero_point", zero_point_tensor),
      workspace(kOp, "workspace", workspace_tensor);
  // If the state is on the wrong device, the error should name the scale, which users know best.
  scale.beside(input);
  check_placement({&input, &observing, &deriving, &eps},
                  {&min_value, &max_value, &scale, &zero_point, &workspace});

  CheckedQuant quant(input, axis);
  const bool has_float_zero_point = zero_point.dtype == DType::kFloat32;
  for (const Operand* state : {&scale, &zero_point, &min_value, &max_value}) {
    if (!axis && state->numel != 1) {
      state->reject("must have one element, got shape ", describe(state->sizes));
    }
    const bool is_integer = state == &zero_point && !has_float_zero_point;
    state->has_dtype(is_integer ? DType::kInt32 : DType::kFloat32).contiguous();
    quant.add_per_segment(SegmentLayout::kResult, *state);
  }
  eps.has_dtype(DType::kFloat32).has_shape({1});
  quant.check_range(quant_min, quant_max);
  if (quant_min < INT32_MIN || quant_max > INT32_MAX) {
    fail(kOp, "an observer's quant_min and quant_max must fit in 32 bits");
  }
  if (symmetric_zero_point < INT32_MIN || symmetric_zero_point > INT32_MAX) {
    fail(kOp, "symmetric_zero_point must fit in 32 bits, got ", symmetric_zero_point);
  }
  using Rule = QParamRule;
  const Rule known = enumerator(kOp, "rule", rule,
                                {Rule::kAffine, Rule::kSymmetric, Rule::kFractional,
                                 Rule::kFusedAffine, Rule::kFusedSymmetric});
  const auto floats = [](const Operand& operand) { return static_cast<float*>(operand.data); };
  return quant.run_on_segments<Backend>(
      Observation{input.dtype, input.data, switch_of(observing), switch_of(deriving),
                  floats(min_value), floats(max_value), floats(scale), zero_point.data,
                  has_float_zero_point, floats(eps), averaging_constant.has_value(),
                  static_cast<float>(averaging_constant.value_or(0)), known, quant_min, quant_max,
                  symmetric_zero_point},
      workspace);
}

}  // namespace torch_ops::bindings
