// Checks the operands of a dynamic fake-quantization op, and lays out its groups.
#pragma once

#include "bindings/quant_checks.h"
#include "quant/dynamic/shape.h"

namespace torch_ops::bindings {

constexpr const char* kSchemeOp = "dynamic_fake_quantize";

inline void check_range_of(const Operand& input, const Operand& range) {
  range.has_dtype(compute_dtype(input.dtype)).has_shape({2}).contiguous().pack_aligned();
}

// The `add_` calls come in the order in which they stand here.
class CheckedScheme {
 public:
  CheckedScheme(const Operand& input, const Operand& written, std::optional<int64_t> group_size)
      : input_(input.floating()), written_(written), has_groups_(group_size) {
    written.has_dtype(input.dtype).has_shape(input.sizes).without_shared_elements();
    width_ = input.sizes.empty() ? 1 : input.sizes.back();
    members_ = group_size.value_or(width_);
    if (group_size && members_ < 1) fail(kSchemeOp, "group_size must be positive, got ", members_);
    if (group_size && width_ % members_ != 0) {
      fail(kSchemeOp, "group_size ", members_,
           " does not divide the last dimension of input, whose shape is ", describe(input.sizes));
    }
    pass_.dtype = input.dtype;
    pass_.input = input.data;
    pass_.written = written.data;
  }

  // `scale_dtype` is a DType's number. Without it, scales have the input's dtype. Without
  // `own_floor`, that dtype's smallest normal number is the floor.
  void add_rules(int64_t codec, int64_t quant_min, int64_t quant_max,
                 std::optional<int64_t> scale_dtype, std::optional<double> own_floor,
                 double ceiling) {
    const double floor = own_floor.value_or(smallest_normal(input_.dtype));
    if (codec < 0 || codec > static_cast<int>(Codec::kGiven)) {
      fail(kSchemeOp, "codec ", codec, " is unknown");
    }
    if (quant_min < -128 || quant_min > 0 || quant_max < 0 || quant_max > 255 ||
        quant_min == quant_max) {
      fail(kSchemeOp, "quant_min and quant_max must hold 0 and another code, within [-128, 255], ",
           "got ", quant_min, " and ", quant_max);
    }
    if (scale_dtype && (*scale_dtype < 0 || *scale_dtype > static_cast<int>(DType::kFloat32))) {
      fail(kSchemeOp, "scale_dtype ", *scale_dtype, " is unknown");
    }
    if (!(floor >= 0 && floor <= ceiling)) {
      fail(kSchemeOp, "floor must lie between 0 and ceiling (", ceiling, "), got ", floor);
    }
    if (!std::isfinite(floor)) fail(kSchemeOp, "floor must be finite, got ", floor);
    const bool is_own = !scale_dtype || input_.dtype == DType::kFloat64;
    scheme_ = Scheme::of(static_cast<Codec>(codec), quant_min, quant_max,
                         is_own ? input_.dtype : static_cast<DType>(*scale_dtype), floor, ceiling);
  }

  // What takes the place of each group's own range.
  void add_sources(const Operand& range, const Operand& scale, const Operand& zero_point) {
    const bool is_given = scheme_.codec == Codec::kGiven;
    check_range_of(input_, range);
    if (range && (has_groups_ || is_given || scheme_.codec == Codec::kMinMax ||
                  scheme_.codec == Codec::kE4M3ThenInt)) {
      range.reject("does not go with a group_size, or with this codec");
    }
    pass_.range = range.data;
    if (bool(scale) != is_given || bool(zero_point) != is_given) {
      fail(kSchemeOp, "scale and zero_point must come with the codec for them, and with no other");
    }
    if (!is_given) return;
    pass_.scale = given(scale.floating());
    pass_.zero_point = given(zero_point);
    if (input_.dtype != DType::kFloat64) scheme_.scale_dtype = scale.dtype;
  }

  void add_mask(const Operand& mask) {
    if (!mask) return;
    CheckedQuant quant(input_);
    quant.add_like_input(SegmentLayout::kWritten, written_);
    quant.check_mask(mask);
    if (scheme_.codec == Codec::kMinMax) mask.reject("does not go with this codec");
    if (input_.numel == 0) return;
    if (members_ % 8 != 0) mask.reject("needs groups that fill whole bytes");
    if (written_.strides.back() != 1 || !quant.shape().is_dense(SegmentLayout::kWritten)) {
      written_.reject("must be dense, with its last dimension innermost");
    }
    pass_.mask = static_cast<uint8_t*>(mask.data);
  }

  void add_found_qparams(const Operand& scale, const Operand& zero_point) {
    add_results(scale.has_dtype(scheme_.scale_dtype), zero_point.has_dtype(DType::kInt32),
                scheme_.codec <= Codec::kSymmetric && !pass_.range);
    if (input_.numel == 0 && (scale.numel > 0 || zero_point.numel > 0)) {
      input_.reject("has rows without elements, for which no scale can be found");
    }
  }

  void add_grads(const Operand& grad, const Operand& of_scale, const Operand& of_zero_point) {
    grad_ = &grad.has_dtype(input_.dtype).has_shape(input_.sizes);
    pass_.grad = grad.data;
    const DType real = compute_dtype(input_.dtype);
    add_results(of_scale.has_dtype(real), of_zero_point.has_dtype(real),
                scheme_.codec == Codec::kGiven);
  }

  // `Backend::run` returns false for a kE4M3ThenInt pass that it cannot do in one launch.
  template <class Backend>
  void run() {
    if (input_.numel == 0) return;
    const auto launch = [&](const SchemePass& pass, const Scheme& scheme,
                            const GroupLayout& layout) {
      return Backend::run(input_.device_index, pass, scheme, layout);
    };
    if (pass_.range) {
      for (const GroupLayout& part : with_room(shape(input_).in_chunks())) {
        launch(pass_, scheme_, part);
      }
    } else if (scheme_.codec != Codec::kE4M3ThenInt) {
      launch(pass_, scheme_, with_room(shape(input_).in_groups(members_)));
    } else {
      const GroupLayout rows = with_room(shape(input_).in_groups(width_));
      pass_.inner_members = members_;
      if (launch(pass_, scheme_, rows)) return;
      launch({pass_.dtype, pass_.input, nullptr, pass_.written}, scheme_.float8_stage(), rows);
      pass_.input = pass_.written;
      launch(pass_, scheme_.int_stage(), with_room(shape(written_).in_groups(members_)));
    }
  }

 private:
  void check_per_group(const Operand& operand) const {
    if (!operand) return;
    int64_t groups = has_groups_ ? width_ / members_ : 1;
    for (size_t dim = 1; dim < input_.sizes.size(); ++dim) groups *= input_.sizes[dim - 1];
    if (operand.contiguous().numel != groups) {
      operand.reject("must have an element for each of the input's ", groups, " groups, got shape ",
                     describe(operand.sizes));
    }
  }

  QParamTensor given(const Operand& operand) const {
    check_per_group(operand);
    if (operand.dtype == DType::kFloat64 && input_.dtype != DType::kFloat64) {
      operand.reject("may be float64 only beside a float64 input");
    }
    return {operand.data, operand.dtype, kDTypes[static_cast<int>(operand.dtype)].bytes, 0};
  }

  void add_results(const Operand& of_scale, const Operand& of_zero_point, bool are_offered) {
    for (const Operand* result : {&of_scale, &of_zero_point}) {
      if (*result && !are_offered) result->reject("does not go with this codec");
      check_per_group(*result);
    }
    pass_.scale_result = of_scale.data;
    pass_.zero_point_result = of_zero_point.data;
  }

  GroupShape shape(const Operand& source) const {
    GroupShape shape;
    for (int64_t dim = int64_t(input_.sizes.size()) - 1; dim >= 0; --dim) {
      const int64_t of_written = written_.strides[dim];
      shape.add_outer(input_.sizes[dim],
                      {source.strides[dim], grad_ ? grad_->strides[dim] : of_written, of_written});
    }
    return shape;
  }

  template <class Layouts>
  Layouts with_room(std::optional<Layouts> layouts) const {
    if (!layouts)
      input_.reject("has more than ", kMaxQuantDims, " dimensions that cannot be merged");
    return *std::move(layouts);
  }

  const Operand& input_;
  const Operand& written_;
  const Operand* grad_ = nullptr;
  const bool has_groups_;
  int64_t width_, members_;
  Scheme scheme_;
  SchemePass pass_{};
};

}  // namespace torch_ops::bindings
