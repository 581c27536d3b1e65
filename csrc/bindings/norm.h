// The native layer-norm ops, for any back end: check, then launch.
#pragma once

#include "bindings/operand.h"
#include "common/norm.h"

namespace torch_ops::bindings {

// The input as rows over its last `dims` dimensions, and the operands that go with those rows.
class NormRows {
 public:
  NormRows(const char* op, const Operand& input, int64_t dims, const Operand& output) : op_(op) {
    input.floating().contiguous();
    const int64_t rank = input.sizes.size();
    if (dims < 1 || dims > rank) fail(op, "dims must lie in [1, ", rank, "], got ", dims);
    row_sizes_ = Sizes(input.sizes.data() + rank - dims, dims);
    shape_ = {1, 1, input.dtype, output.dtype, input.dtype};
    for (int64_t dim = 0; dim < rank; ++dim) {
      (dim < rank - dims ? shape_.rows : shape_.width) *= input.sizes[dim];
    }
    output.has_shape(input.sizes).contiguous();
    if (!has_norm_kernel(input.dtype, output.dtype)) {
      output.reject("cannot be ", describe(output.dtype), " beside an input of ",
                    describe(input.dtype));
    }
  }

  const NormShape& shape() const { return shape_; }

  // A weight, a bias or a gradient of one. They share a dtype.
  void add_parameter(const Operand& parameter) {
    if (!parameter) return;
    parameter.has_shape(row_sizes_).contiguous();
    if (parameter.dtype != shape_.input && parameter.dtype != compute_dtype(shape_.input)) {
      parameter.reject("must have the input's dtype, ", describe(shape_.input),
                       is_16_bit_float(shape_.input) ? ", or torch.float32" : "", ", got ",
                       describe(parameter.dtype));
    }
    if (has_parameter_) parameter.has_dtype(shape_.parameter);
    shape_.parameter = parameter.dtype;
    has_parameter_ = true;
  }

  // `moments` holds the means, then the variances. Returns the address of the latter.
  void* variance_in(const Operand& moments) const {
    const DType dtype = compute_dtype(shape_.input);
    moments.has_dtype(dtype).has_shape({2, shape_.rows}).contiguous();
    if (!moments.data) return nullptr;
    return static_cast<char*>(moments.data) + shape_.rows * (dtype == DType::kFloat64 ? 8 : 4);
  }

  double checked_eps(double eps) const {
    if (!(eps >= 0)) fail(op_, "eps must be zero or positive, got ", eps);
    return eps;
  }

 private:
  const char* op_;
  Sizes row_sizes_;
  NormShape shape_;
  bool has_parameter_ = false;
};

template <class Backend>
void layer_norm_into(Tensor input_tensor, int64_t dims, OptionalTensor weight_tensor,
                     OptionalTensor bias_tensor, double eps, Tensor output_tensor,
                     OptionalTensor moments_tensor) {
  constexpr const char* kOp = "layer_norm";
  const Operand input(kOp, "input", input_tensor), weight(kOp, "weight", weight_tensor),
      bias(kOp, "bias", bias_tensor);
  Operand output(kOp, "output", output_tensor), moments(kOp, "moments", moments_tensor);
  check_placement({&input, &weight, &bias}, {&output, &moments});

  NormRows rows(kOp, input, dims, output);
  rows.add_parameter(weight);
  rows.add_parameter(bias);
  const NormForward args{
      rows.shape(),          input.data,  weight.data,  bias.data,
      rows.checked_eps(eps), output.data, moments.data, rows.variance_in(moments)};
  if (input.numel > 0) Backend::run(args, input.device_index);
}

template <class Backend>
void layer_norm_backward_into(Tensor grad_tensor, Tensor input_tensor, int64_t dims,
                              OptionalTensor weight_tensor, Tensor moments_tensor, double eps,
                              OptionalTensor grad_input_tensor, OptionalTensor grad_weight_tensor,
                              OptionalTensor grad_bias_tensor, OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "layer_norm_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor),
      weight(kOp, "weight", weight_tensor), moments(kOp, "moments", moments_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_weight(kOp, "grad_weight", grad_weight_tensor),
      grad_bias(kOp, "grad_bias", grad_bias_tensor), workspace(kOp, "workspace", workspace_tensor);
  check_placement({&input, &grad, &weight, &moments},
                  {&grad_input, &grad_weight, &grad_bias, &workspace});

  NormRows rows(kOp, input, dims, grad);
  rows.add_parameter(weight);
  rows.add_parameter(grad_weight);
  rows.add_parameter(grad_bias);
  grad_input.has_dtype(input.dtype).has_shape(input.sizes).contiguous();
  workspace.has_dtype(compute_dtype(input.dtype)).contiguous().pack_aligned();
  if (input.numel == 0) input.reject("is empty, so there is nothing to launch");

  const NormBackward args{
      rows.shape(),          grad.data,       input.data,
      weight.data,           moments.data,    rows.variance_in(moments),
      rows.checked_eps(eps), grad_input.data, grad_weight.data,
      grad_bias.data,        workspace.data,  workspace.numel / (2 * rows.shape().width)};
  Backend::run(args, input.device_index);
}

}  // namespace torch_ops::bindings
