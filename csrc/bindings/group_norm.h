// The native ops of the group norm, for any back end. Each checks its operands and then launches a
// kernel.
//
// An op returns 0 if it has run. If its workspace is too small, it writes nothing and returns the
// size that it needs.
#pragma once

#include "bindings/norm_checks.h"
#include "group_norm/args.h"

namespace torch_ops::bindings {

// Builds the arguments of a group norm kernel, and checks each operand against those before it.
template <class Args>
class CheckedGroupNorm {
 public:
  Args args{};

  // With `channels_last`, the channels of every tensor must be adjacent in memory. Without it, the
  // pixels must be.
  CheckedGroupNorm(const Operand& input, int64_t groups, double eps, bool silu, bool channels_last)
      : input_(input.floating()) {
    if (input.sizes.size() < 2)
      input.reject("must have at least 2 dimensions, got ", describe(input.sizes));
    args.batch = input.sizes[0];
    args.channels = input.sizes[1];
    args.pixels = 1;
    for (int64_t size : input.sizes.slice(2)) args.pixels *= size;
    if (groups < 1 || args.channels % groups != 0) {
      fail(input.op(), "num_groups must be positive and divide the ", args.channels,
           " channels of input, got ", groups);
    }
    check_eps(input, eps);
    args.groups = groups;
    args.group_channels = Divider(std::max<int64_t>(args.channels / groups, 1));
    args.channels_last = channels_last;
    args.silu = silu;
    args.eps = eps;
    args.parameter = input.dtype;
    args.input = images_of(input);
  }

  // Checks the dtype of the output or of its gradient, and returns `images_of` it.
  Images beside(const Operand& operand) const {
    check_beside(operand, input_.dtype);
    return images_of(operand);
  }

  // Views a tensor of the input's shape as [batch, channels, pixels]. The stride of a dimension of
  // size 1 is arbitrary, so it is replaced with the one that a dense tensor would have.
  Images images_of(const Operand& operand) const {
    if (!operand) return {};
    const Sizes sizes = operand.has_shape(input_.sizes).sizes, strides = operand.strides;
    Layout<1, 1> pixels;
    bool is_regular = true;
    for (size_t dim = sizes.size() - 1; dim >= 2 && operand.numel > 0; --dim) {
      is_regular = is_regular && pixels.add_outer(sizes[dim], {strides[dim]});
    }
    const Images images{{operand.data, operand.dtype},
                        sizes[0] > 1 ? strides[0] : args.channels * args.pixels,
                        sizes[1] > 1         ? strides[1]
                        : args.channels_last ? 1
                                             : args.pixels,
                        args.pixels > 1      ? pixels.strides(0)[0]
                        : args.channels_last ? args.channels
                                             : 1};
    const int64_t step = args.channels_last ? images.channel_stride : images.pixel_stride;
    if (operand.numel > 0 && (!is_regular || step != 1)) {
      operand.reject("must have evenly spaced pixels, and adjacent ",
                     args.channels_last ? "channels" : "pixels", ", got strides ",
                     describe(strides));
    }
    return images;
  }

  // Adds a weight, a bias or the gradient of one, and returns its data. All of them must have the
  // same dtype.
  void* add_parameter(const Operand& parameter) {
    if (!parameter) return nullptr;
    check_parameter_dtype(parameter.has_shape({args.channels}).contiguous(), input_.dtype);
    if (has_parameter_) parameter.has_dtype(args.parameter);
    args.parameter = parameter.dtype;
    has_parameter_ = true;
    return parameter.data;
  }

  template <class Backend>
  int64_t run(const Operand& statistics, const Operand& workspace) {
    const DType real = compute_dtype(input_.dtype);
    args.statistics =
        statistics.has_dtype(real).has_shape({args.batch, args.groups, 3}).contiguous().data;
    workspace.has_dtype(real).contiguous().pack_aligned();
    if (input_.numel == 0) return 0;
    return Backend::run(input_.device_index, args, Workspace{workspace.data, workspace.numel});
  }

 private:
  const Operand& input_;
  bool has_parameter_ = false;
};

template <class Backend>
int64_t group_norm_into(Tensor input_tensor, OptionalTensor weight_tensor,
                        OptionalTensor bias_tensor, int64_t num_groups, double eps, bool silu,
                        bool channels_last, Tensor output_tensor, Tensor statistics_tensor,
                        OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "group_norm";
  const Operand input(kOp, "input", input_tensor), weight(kOp, "weight", weight_tensor),
      bias(kOp, "bias", bias_tensor);
  Operand output(kOp, "output", output_tensor), statistics(kOp, "statistics", statistics_tensor),
      workspace(kOp, "workspace", workspace_tensor);
  check_placement({&input, &weight, &bias}, {&output, &statistics, &workspace});

  CheckedGroupNorm<GroupNormForward> norm(input, num_groups, eps, silu, channels_last);
  norm.args.output = norm.beside(output.without_shared_elements());
  norm.args.weight = norm.add_parameter(weight);
  norm.args.bias = norm.add_parameter(bias);
  return norm.template run<Backend>(statistics, workspace);
}

template <class Backend>
int64_t group_norm_backward_into(Tensor grad_tensor, Tensor input_tensor,
                                 OptionalTensor weight_tensor, OptionalTensor bias_tensor,
                                 Tensor statistics_tensor, int64_t num_groups, double eps,
                                 bool silu, bool channels_last, OptionalTensor grad_input_tensor,
                                 OptionalTensor grad_weight_tensor, OptionalTensor grad_bias_tensor,
                                 OptionalTensor workspace_tensor) {
  constexpr const char* kOp = "group_norm_backward";
  const Operand grad(kOp, "grad_output", grad_tensor), input(kOp, "input", input_tensor),
      weight(kOp, "weight", weight_tensor), bias(kOp, "bias", bias_tensor),
      statistics(kOp, "statistics", statistics_tensor);
  Operand grad_input(kOp, "grad_input", grad_input_tensor),
      grad_weight(kOp, "grad_weight", grad_weight_tensor),
      grad_bias(kOp, "grad_bias", grad_bias_tensor), workspace(kOp, "workspace", workspace_tensor);
  check_placement({&input, &grad, &weight, &bias, &statistics},
                  {&grad_input, &grad_weight, &grad_bias, &workspace});

  CheckedGroupNorm<GroupNormBackward> norm(input, num_groups, eps, silu, channels_last);
  norm.args.grad_output = norm.beside(grad);
  norm.args.grad_input =
      norm.images_of(grad_input.has_dtype(input.dtype).without_shared_elements());
  norm.args.weight = norm.add_parameter(weight);
  norm.args.bias = norm.add_parameter(bias);
  norm.args.grad_weight = norm.add_parameter(grad_weight);
  norm.args.grad_bias = norm.add_parameter(grad_bias);
  if (input.numel == 0) input.reject("is empty, so there is nothing to launch");
  return norm.template run<Backend>(statistics, workspace);
}

}  // namespace torch_ops::bindings
