// The native ops of dynamic fake quantization, for any back end. Each checks its operands and then
// launches a kernel.
#pragma once

#include "bindings/quant.h"
#include "bindings/scheme_checks.h"

namespace torch_ops::bindings {

// Writes the input's lowest and highest element to `range`, or nothing if the input is empty.
// Returns 0, or the size of the workspace with which the call must be repeated.
template <class Backend>
int64_t range_into(Tensor input_tensor, Tensor range_tensor, OptionalTensor workspace_tensor) {
  const Operand input(kSchemeOp, "input", input_tensor);
  Operand range(kSchemeOp, "range", range_tensor),
      workspace(kSchemeOp, "workspace", workspace_tensor);
  check_placement({&input}, {&range, &workspace});
  const CheckedQuant quant(input);
  check_range_of(input, range);
  Observation search{input.dtype, input.data};
  search.bare_range = range.data;
  return quant.run_on_segments<Backend>(search, workspace);
}

// Writes NVFP4's `amax`, and updates the running maximum if one is given (see
// quant/static/magnitude.h). It treats an empty input and its workspace as `range_into` does.
template <class Backend>
int64_t amax_into(Tensor input_tensor, int64_t headroom, Tensor amax_tensor,
                  OptionalTensor running_tensor, OptionalTensor outliers_tensor,
                  OptionalTensor workspace_tensor) {
  const Operand input(kSchemeOp, "input", input_tensor);
  Operand amax(kSchemeOp, "amax", amax_tensor), running(kSchemeOp, "running", running_tensor),
      outliers(kSchemeOp, "outliers", outliers_tensor),
      workspace(kSchemeOp, "workspace", workspace_tensor);
  check_placement({&input}, {&amax, &running, &outliers, &workspace});
  const CheckedQuant quant(input);
  if (headroom < 0 || headroom > MagnitudeSearch::kMostHeadroom || (headroom & (headroom - 1))) {
    fail(kSchemeOp, "headroom must be 0 or a power of two up to ", MagnitudeSearch::kMostHeadroom,
         ", got ", headroom);
  }
  if (bool(running) != bool(outliers)) fail(kSchemeOp, "running and outliers go together");
  const DType real = compute_dtype(input.dtype);
  Observation search{input.dtype, input.data};
  search.magnitude = {
      amax.has_dtype(real).has_shape({}).data, running.has_dtype(real).has_shape({}).data,
      static_cast<int32_t*>(outliers.has_dtype(DType::kInt32).has_shape({2}).contiguous().data),
      int(headroom)};
  return quant.run_on_segments<Backend>(search, workspace);
}

// The three ops that take a scheme. `Fields` are the types of the arguments of
// `CheckedScheme::add_scheme`. Without `group_size`, each row is a group. If `range` or `amax` is
// given and the scheme has no global scale, all the elements that share that range share one scale.
template <class Backend, class... Fields>
struct SchemeOpsOf {
  static void forward(Tensor input_tensor, OptionalTensor range_tensor, OptionalTensor amax_tensor,
                      OptionalTensor scale_tensor, OptionalTensor zero_point_tensor,
                      OptionalTensor importance_tensor, OptionalInt group_size, Fields... fields,
                      Tensor output_tensor, OptionalTensor mask_tensor,
                      OptionalTensor found_scale_tensor, OptionalTensor found_zero_point_tensor) {
    const Operand input(kSchemeOp, "input", input_tensor), range(kSchemeOp, "range", range_tensor),
        amax(kSchemeOp, "amax", amax_tensor), scale(kSchemeOp, "scale", scale_tensor),
        zero_point(kSchemeOp, "zero_point", zero_point_tensor),
        importance(kSchemeOp, "importance", importance_tensor);
    Operand output(kSchemeOp, "output", output_tensor), mask(kSchemeOp, "mask", mask_tensor),
        found_scale(kSchemeOp, "found_scale", found_scale_tensor),
        found_zero_point(kSchemeOp, "found_zero_point", found_zero_point_tensor);
    check_placement({&input, &range, &amax, &scale, &zero_point, &importance},
                    {&output, &mask, &found_scale, &found_zero_point});

    CheckedScheme scheme(input, group_size);
    scheme.add_scheme(fields...);
    scheme.add_output(output);
    scheme.add_whole_range(range, amax);
    scheme.add_given(scale, zero_point);
    scheme.add_importance(importance);
    scheme.add_mask(mask);
    scheme.add_found_qparams(found_scale, found_zero_point);
    scheme.run<Backend>();
  }

  // The backward pass that works from the input. It writes nothing for an empty input.
  static void backward(Tensor grad_tensor, Tensor input_tensor, OptionalTensor range_tensor,
                       OptionalTensor amax_tensor, OptionalTensor scale_tensor,
                       OptionalTensor zero_point_tensor, OptionalInt group_size, Fields... fields,
                       Tensor grad_input_tensor, OptionalTensor grad_scale_tensor,
                       OptionalTensor grad_zero_point_tensor) {
    const Operand grad(kSchemeOp, "grad", grad_tensor), input(kSchemeOp, "input", input_tensor),
        range(kSchemeOp, "range", range_tensor), amax(kSchemeOp, "amax", amax_tensor),
        scale(kSchemeOp, "scale", scale_tensor),
        zero_point(kSchemeOp, "zero_point", zero_point_tensor);
    Operand grad_input(kSchemeOp, "grad_input", grad_input_tensor),
        grad_scale(kSchemeOp, "grad_scale", grad_scale_tensor),
        grad_zero_point(kSchemeOp, "grad_zero_point", grad_zero_point_tensor);
    check_placement({&input, &grad, &range, &amax, &scale, &zero_point},
                    {&grad_input, &grad_scale, &grad_zero_point});

    CheckedScheme scheme(input, group_size);
    scheme.add_scheme(fields...);
    scheme.add_output(grad_input);
    scheme.add_whole_range(range, amax);
    scheme.add_given(scale, zero_point);
    scheme.add_grads(grad, grad_scale, grad_zero_point);
    scheme.run<Backend>();
  }

  // Writes the codes and the qparams, rather than the rounded values.
  static void quantize(Tensor input_tensor, OptionalTensor range_tensor, OptionalTensor amax_tensor,
                       OptionalTensor importance_tensor, OptionalInt group_size, Fields... fields,
                       Tensor codes_tensor, Tensor scales_tensor, OptionalTensor zero_points_tensor,
                       OptionalTensor global_scale_tensor) {
    const Operand input(kSchemeOp, "input", input_tensor), range(kSchemeOp, "range", range_tensor),
        amax(kSchemeOp, "amax", amax_tensor),
        importance(kSchemeOp, "importance", importance_tensor),
        absent(kSchemeOp, "scale", std::nullopt);
    Operand codes(kSchemeOp, "codes", codes_tensor), scales(kSchemeOp, "scales", scales_tensor),
        zero_points(kSchemeOp, "zero_points", zero_points_tensor),
        global_scale(kSchemeOp, "global_scale", global_scale_tensor);
    check_placement({&input, &range, &amax, &importance},
                    {&codes, &scales, &zero_points, &global_scale});

    CheckedScheme scheme(input, group_size);
    scheme.add_scheme(fields...);
    scheme.add_codes(codes);
    scheme.add_whole_range(range, amax);
    scheme.add_given(absent, absent);
    scheme.add_importance(importance);
    scheme.add_scales(scales, zero_points, global_scale);
    scheme.run<Backend>();
  }
};

template <class Backend>
using SchemeOps =
    SchemeOpsOf<Backend, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, OptionalInt,
                std::optional<double>, double, double, bool, OptionalInt, bool>;

}  // namespace torch_ops::bindings
