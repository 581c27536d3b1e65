// Checks the operands of a static fake-quantization op against its input, and builds the kernel's
// layouts from their strides.
#pragma once

#include <array>
#include <vector>

#include "bindings/operand.h"
#include "quant/static/shape.h"

namespace torch_ops::bindings {

inline Switch switch_of(const Operand& flag) {
  if (flag && (is_floating(flag.dtype) || flag.numel != 1)) {
    flag.reject("must be one integer, got ", describe(flag.dtype), " of shape ",
                describe(flag.sizes));
  }
  return {static_cast<const uint8_t*>(flag.data)};
}

// The per-segment tensors (the qparams, and results such as their gradients) can relate to the
// input in two ways. With `axis`, they have one value for each index of that dimension. Without it,
// they broadcast against the input. If `group_size` is given then, their last dimension has one
// value for each group.
class CheckedQuant {
 public:
  using Role = SegmentLayout::Role;

  explicit CheckedQuant(const Operand& input, std::optional<int64_t> axis = std::nullopt,
                        std::optional<int64_t> group_size = std::nullopt)
      : input_(input), rank_(input.sizes.size()), axis_(axis), group_(group_size.value_or(1)) {
    input.floating();
    if (axis && (*axis < 0 || *axis >= rank_)) {
      fail(input.op(), "axis must lie in [0, ", rank_, "), got ", *axis);
    }
    if (group_ < 1) fail(input.op(), "group_size must be positive, got ", group_);
    if (axis && group_size) fail(input.op(), "axis and group_size exclude each other");
    operands_[Role::kInput] = &input;
  }

  void add_like_input(Role tensor, const Operand& operand) {
    operand.has_dtype(input_.dtype).has_shape(input_.sizes);
    if (tensor == Role::kWritten) operand.without_shared_elements();
    if (operand) operands_[tensor] = &operand;
  }

  void add_per_segment(Role tensor, const Operand& operand) {
    if (!operand) return;
    if (axis_) operand.has_shape({input_.sizes[*axis_]});
    const int64_t rank = operand.sizes.size();
    for (int64_t own = 0; own < rank && !axis_; ++own) {
      const int64_t dim = own + rank_ - rank;
      if (operand.sizes[own] != 1 && (dim < 0 || operand.sizes[own] != segments_along(dim))) {
        operand.reject("has shape ", describe(operand.sizes), ", which does not broadcast to ",
                       describe_segments());
      }
    }
    operands_[tensor] = &operand;
  }

  // Adds the scale and the zero point. If either tensor is absent, the matching number is used.
  QParamTable add_qparams(const Operand& scale, const Operand& zero_point, double scale_number,
                          double zero_point_number, int64_t quant_min, int64_t quant_max,
                          int64_t rounding, const Operand& enabled) {
    const char* op = input_.op();
    check_range(quant_min, quant_max);
    if (!scale && !(scale_number > 0 && std::isfinite(scale_number))) {
      fail(op, "scale must be positive and finite, got ", scale_number);
    }
    if (!zero_point && !std::isfinite(zero_point_number)) {
      fail(op, "zero_point must be finite, got ", zero_point_number);
    }
    const Rounding known = enumerator(
        op, "rounding", rounding,
        {Rounding::kTorch, Rounding::kOnnx, Rounding::kMegEngine, Rounding::kFractional});
    add_per_segment(Role::kScale, scale.floating());
    add_per_segment(Role::kZeroPoint, zero_point);
    return {parameter(scale, scale_number),
            parameter(zero_point, zero_point_number),
            quant_min,
            quant_max,
            known,
            switch_of(enabled)};
  }

  void check_range(int64_t quant_min, int64_t quant_max) const {
    if (quant_min > quant_max) {
      fail(input_.op(), "quant_min (", quant_min, ") must not exceed quant_max (", quant_max, ")");
    }
  }

  // Adds a per-segment result. Call it after `add_qparams`, because it checks that each pair of a
  // scale and a zero point has an element of the result to itself.
  void add_result(const Operand& result, DType dtype) {
    if (!result) return;
    result.has_dtype(dtype).contiguous();
    if (const Operand* other = operands_[Role::kResult]) result.has_shape(other->sizes);
    add_per_segment(Role::kResult, result);
    for (int64_t dim = 0; dim < rank_ && input_.numel > 0; ++dim) {
      const bool varies = stride(Role::kScale, dim) || stride(Role::kZeroPoint, dim);
      if (varies && !stride(Role::kResult, dim)) {
        result.reject("must have an element for each pair of a scale and a zero point");
      }
    }
  }

  // Returns the dimensions of all the operands that were added. The input must not be empty.
  QuantShape shape() const {
    QuantShape shape(operands_[Role::kWritten] ? Role::kWritten : Role::kInput);
    for (int64_t dim = rank_ - 1; dim >= 0; --dim) {
      QuantShape::Strides strides;
      for (size_t tensor = 0; tensor < operands_.size(); ++tensor) {
        strides[tensor] = stride(tensor, dim);
      }
      shape.add(input_.sizes[dim], strides, dim == rank_ - 1 ? group_ : 1);
    }
    return shape;
  }

  // Returns the elementwise pass from the input to the written tensor. If there is a mask, the
  // written tensor must be dense and aligned.
  QuantPass pass(const QuantShape& shape, const Operand& mask) const {
    const Operand& written = *operands_[Role::kWritten];
    if (mask && !shape.is_dense(Role::kWritten)) written.reject("must be dense, with no gaps");
    if (mask) written.pack_aligned();
    QuantPass pass;
    pass.dtype = input_.dtype;
    pass.count = input_.numel;
    pass.source = input_.data;
    pass.destination = written.data;
    require_room(shape.lay_out(Role::kInput, pass.source_layout) &&
                 shape.lay_out(Role::kWritten, pass.destination_layout));
    return pass;
  }

  void check_mask(const Operand& mask) const {
    mask.has_dtype(DType::kUInt8).has_shape({ceil_div(input_.numel, 8)}).contiguous();
  }

  void require_room(bool has_room) const {
    if (!has_room) {
      input_.reject("has more than ", kMaxQuantDims, " dimensions that cannot be merged");
    }
  }

  // Runs a reduction over segments, with a second launch for any short last groups. Returns 0, or
  // the size of the workspace with which the call must be repeated.
  template <class Backend, class Args>
  int64_t run_on_segments(const Args& args, const Operand& workspace) const {
    workspace.has_dtype(compute_dtype(input_.dtype)).contiguous().pack_aligned();
    if (input_.numel == 0) return 0;
    const auto run = [&](const QuantShape& part) {
      SegmentLayout layout;
      require_room(part.lay_out(layout, input_.dtype));
      return Backend::run(input_.device_index, args, layout,
                          Workspace{workspace.data, workspace.numel});
    };
    QuantShape whole_groups = shape();
    const std::optional<QuantShape> short_groups = whole_groups.split_off_short_groups();
    const int64_t needed = run(whole_groups);
    return needed == 0 && short_groups ? run(*short_groups) : needed;
  }

 private:
  static QParamTensor parameter(const Operand& tensor, double number) {
    if (!tensor) return {nullptr, DType::kFloat64, 0, number};
    return {tensor.data, tensor.dtype, tensor.element_bytes, 0};
  }

  int64_t segments_along(int64_t dim) const {
    const int64_t size = input_.sizes[dim];
    return dim == rank_ - 1 ? size / group_ + (size % group_ != 0) : size;
  }

  std::string describe_segments() const {
    std::vector<int64_t> sizes;
    for (int64_t dim = 0; dim < rank_; ++dim) sizes.push_back(segments_along(dim));
    return (group_ > 1 ? "the input's groups, " : "the input's, ") + describe(Sizes(sizes));
  }

  // Returns a tensor's stride along one of the input's dimensions. It is 0 if the tensor is absent,
  // or broadcasts along that dimension.
  int64_t stride(int tensor, int64_t dim) const {
    const Operand* operand = operands_[tensor];
    if (!operand) return 0;
    const int64_t own = tensor < Role::kScale || !axis_ ? dim + operand->sizes.size() - rank_
                        : dim == *axis_                 ? 0
                                                        : -1;
    return own >= 0 && operand->sizes[own] > 1 ? operand->strides[own] : 0;
  }

  const Operand& input_;
  const int64_t rank_;
  const std::optional<int64_t> axis_;
  const int64_t group_;
  std::array<const Operand*, 6> operands_{};
};

}  // namespace torch_ops::bindings
