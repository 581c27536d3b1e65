// Builds a norm kernel's arguments from operands, checking each against those before it.
#pragma once

#include <cfloat>

#include "bindings/operand.h"
#include "norm/layout.h"

namespace torch_ops::bindings {

template <class Args>
class CheckedNorm {
 public:
  Args args{};

  // Over `dims` dimensions of `input` from `dim` on, which counts from the end if negative.
  CheckedNorm(const Operand& input, int64_t dim, int64_t dims, double eps, bool centered)
      : input_(input), narrowest_(input.floating().dtype) {
    const int64_t rank = input.sizes.size(), first = dim < 0 ? dim + rank : dim;
    if (dims < 1 || dims > rank || first < 0 || first > rank - dims) {
      input.reject("of shape ", describe(input.sizes), " has no ", dims, " dims from dim ", dim);
    }
    if (!(eps >= 0)) fail(input.op(), "eps must be zero or positive, got ", eps);
    // The CUDA kernels take an infinite sum with the variance for an overflow, and give NaN.
    if (eps > (input.dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX)) {
      fail(input.op(), "eps must be finite in ", describe(compute_dtype(input.dtype)), ", got ",
           eps);
    }
    shape_ = {input.sizes.data(), static_cast<int>(rank), static_cast<int>(first),
              static_cast<int>(dims)};
    args.rows = args.width = 1;
    for (int i = 0; i < rank; ++i)
      (shape_.is_normalized(i) ? args.width : args.rows) *= input.sizes[i];
    args.eps = eps;
    args.centered = centered;
    args.parameter = input.dtype;
    add_tensor(Args::kInput, input);
  }

  // These three take a tensor of the input's shape.
  void add_like_input(int tensor, const Operand& operand) {
    add_tensor(tensor, operand.has_dtype(input_.dtype));
  }

  // Of the input's dtype, or of 16 bits beside float32. What is added later goes with its dtype.
  void add_narrower(int tensor, const Operand& operand) {
    if (!operand) return;
    if (!is_16_bit_float(operand.dtype) || input_.dtype != DType::kFloat32)
      operand.has_dtype(input_.dtype);
    narrowest_ = operand.dtype;
    add_tensor(tensor, operand);
  }

  // The output, or its gradient.
  void add_beside(int tensor, const Operand& operand) {
    if (!has_norm_kernel(narrowest_, operand.dtype)) {
      operand.reject("cannot be ", describe(operand.dtype), " beside an input of ",
                     describe(narrowest_));
    }
    add_tensor(tensor, operand);
  }

  // Beside a float32 input, lets the parameters have the first 16-bit dtype among `operands`.
  void allow_narrow_parameters(std::initializer_list<const Operand*> operands) {
    for (const Operand* operand : operands) {
      if (narrowest_ == DType::kFloat32 && is_16_bit_float(operand->dtype))
        narrowest_ = operand->dtype;
    }
  }

  // A weight, a bias or a gradient of one. They share a dtype.
  void* add_parameter(const Operand& parameter) {
    if (!parameter) return nullptr;
    parameter.has_shape(Sizes(shape_.sizes + shape_.first, shape_.count)).contiguous();
    if (parameter.dtype != narrowest_ && parameter.dtype != compute_dtype(narrowest_)) {
      parameter.reject("must have the input's dtype, ", describe(narrowest_),
                       is_16_bit_float(narrowest_) ? ", or torch.float32" : "", ", got ",
                       describe(parameter.dtype));
    }
    if (has_parameter_) parameter.has_dtype(args.parameter);
    args.parameter = parameter.dtype;
    has_parameter_ = true;
    return parameter.data;
  }

  void add_weight(const Operand& weight, double offset) {
    if (!std::isfinite(offset)) fail(input_.op(), "weight_offset must be finite, got ", offset);
    args.weight = add_parameter(weight);
    args.weight_offset = weight ? offset : 0;
  }

  // The means, if the norm is centered, then the variances.
  void add_moments(const Operand& moments) {
    const DType dtype = compute_dtype(input_.dtype);
    moments.has_dtype(dtype).has_shape({args.centered ? 2 : 1, args.rows}).contiguous();
    args.variance = moments.data;
    if (!args.centered || !moments.data) return;
    args.mean = moments.data;
    args.variance = static_cast<char*>(moments.data) + args.rows * element_bytes(dtype);
  }

  // Each of the input's shape, with a last dimension of 1.
  void add_moments(const Operand& mean, const Operand& variance) {
    std::vector<int64_t> sizes(input_.sizes.begin(), input_.sizes.end());
    sizes.back() = 1;
    for (const Operand* moment : {&mean, &variance}) {
      moment->has_dtype(compute_dtype(input_.dtype)).has_shape(sizes).contiguous();
    }
    args.mean = mean.data;
    args.variance = variance.data;
  }

  template <class Backend>
  int64_t run(const Operand& workspace) const {
    workspace.has_dtype(compute_dtype(input_.dtype)).contiguous().pack_aligned();
    if (input_.numel == 0) return 0;
    NormLayout<Args> layout;
    if (!collapse(shape_, strides_, layout)) {
      input_.reject("has more than ", layout.kMaxDims, " dimensions that cannot be merged");
    }
    return Backend::run(input_.device_index, args, layout,
                        Workspace{workspace.data, workspace.numel});
  }

 private:
  void add_tensor(int tensor, const Operand& operand) {
    if (!operand) return;
    operand.has_shape(input_.sizes);
    if (tensor >= Args::kFirstWritten) operand.without_shared_elements();
    args.tensors[tensor] = {operand.data, operand.dtype};
    strides_[tensor] = operand.strides.data();
  }

  const Operand& input_;
  DType narrowest_;
  NormShape shape_;
  const int64_t* strides_[Args::kTensors] = {};
  bool has_parameter_ = false;
};

}  // namespace torch_ops::bindings
