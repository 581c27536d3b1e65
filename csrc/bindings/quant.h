// The native fake-quantization ops, for any back end: check, then launch.
#pragma once

#include "bindings/operand.h"
#include "common/quant.h"

namespace torch_ops::bindings {

// Walks `source` in the memory order of `destination`, which must be dense.
inline QuantPass plan_pass(const Operand& source, const Operand& destination, const Operand& mask) {
  source.floating();
  destination.has_dtype(source.dtype).has_shape(source.sizes).pack_aligned();
  mask.has_dtype(DType::kUInt8).has_shape({ceil_div(source.numel, 8)}).contiguous();

  QuantPass pass{source.dtype, source.numel, source.data, {}, destination.data};
  // In a dense tensor, the next dimension out has the count of the inner ones as its stride.
  for (int64_t covered = 1; covered < source.numel;) {
    size_t dim = 0;
    while (dim < source.sizes.size() &&
           (source.sizes[dim] == 1 || destination.strides[dim] != covered)) {
      ++dim;
    }
    if (dim == source.sizes.size()) destination.reject("must be dense, with no gaps or overlaps");
    pass.source_layout.add_outer(source.sizes[dim], {source.strides[dim]});
    covered *= source.sizes[dim];
  }
  return pass;
}

inline QuantParameter quant_parameter(const Operand& tensor, double number, bool per_channel,
                                      int64_t channels) {
  if (!tensor) return {nullptr, DType::kFloat64, 0, number};
  if (per_channel) {
    tensor.has_shape({channels});
  } else if (tensor.numel != 1) {
    tensor.reject("must have one element, got shape ", describe(tensor.sizes));
  }
  return {tensor.data, tensor.dtype, per_channel ? tensor.strides[0] : 0, 0};
}

// `scale_number` and `zero_point_number` stand in for a tensor that is None.
template <class Backend>
void fake_quantize_into(Tensor input_tensor, OptionalTensor scale_tensor,
                        OptionalTensor zero_point_tensor, double scale_number,
                        double zero_point_number, std::optional<int64_t> axis, int64_t quant_min,
                        int64_t quant_max, Tensor output_tensor, OptionalTensor mask_tensor) {
  constexpr const char* kOp = "fake_quantize";
  const Operand input(kOp, "input", input_tensor), scale(kOp, "scale", scale_tensor),
      zero_point(kOp, "zero_point", zero_point_tensor);
  Operand output(kOp, "output", output_tensor), mask(kOp, "mask", mask_tensor);
  check_placement({&input, &scale, &zero_point}, {&output, &mask});

  const QuantPass pass = plan_pass(input, output, mask);
  const int64_t rank = input.sizes.size();
  if (axis && (*axis < 0 || *axis >= rank)) {
    fail(kOp, "axis must lie in [0, ", rank, "), got ", *axis);
  }
  if (quant_min > quant_max) {
    fail(kOp, "quant_min (", quant_min, ") must not exceed quant_max (", quant_max, ")");
  }
  if (!scale && !(scale_number > 0 && std::isfinite(scale_number))) {
    fail(kOp, "scale must be positive and finite, got ", scale_number);
  }
  const int64_t channels = axis ? input.sizes[*axis] : 1;
  Grids grids;
  grids.scale = quant_parameter(scale.floating(), scale_number, axis.has_value(), channels);
  grids.zero_point = quant_parameter(zero_point, zero_point_number, axis.has_value(), channels);
  if (pass.count == 0) return;

  grids.run = Divider(channels > 1 ? output.strides[*axis] : pass.count);
  grids.channels = Divider(channels);
  grids.quant_min = quant_min;
  grids.quant_max = quant_max;
  grids.fractional_zero_point = axis && is_floating(grids.zero_point.dtype);
  Backend::run(input.device_index, QuantForward{pass, grids, static_cast<uint8_t*>(mask.data)});
}

template <class Backend>
void fake_quantize_backward_into(Tensor grad_tensor, Tensor mask_tensor, Tensor grad_input_tensor) {
  constexpr const char* kOp = "fake_quantize_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), mask(kOp, "mask", mask_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor);
  check_placement({&grad, &mask}, {&grad_input});

  const QuantBackward args{plan_pass(grad, grad_input, mask),
                           static_cast<const uint8_t*>(mask.data)};
  if (grad.numel > 0) Backend::run(grad.device_index, args);
}

}  // namespace torch_ops::bindings
