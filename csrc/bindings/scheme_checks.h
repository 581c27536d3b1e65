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

  // Without `scale_dtype`, scales have the input's dtype. Without `min_scale`, the smallest normal
  // number of that dtype is the bound.
  void add_scheme(int64_t exponent_bits, int64_t mantissa_bits, int64_t quant_min,
                  int64_t quant_max, int64_t scale_rule, int64_t scaling,
                  std::optional<int64_t> scale_dtype, std::optional<double> min_scale,
                  double min_range, double max_range, bool after_float8) {
    const DType dtype = input_.dtype;
    const double tiny = dtype == DType::kFloat16   ? 0x1p-14
                        : dtype == DType::kFloat64 ? DBL_MIN
                                                   : FLT_MIN;
    scheme_ = {checked_format(exponent_bits, mantissa_bits, quant_min, quant_max),
               static_cast<ScaleRule>(std::clamp<int64_t>(scale_rule, -1, INT32_MAX)),
               enumerator(kSchemeOp, "scaling", scaling, {Scaling::kReciprocal, Scaling::kDivide}),
               checked_scale_dtype(scale_dtype),
               min_scale.value_or(tiny),
               min_range,
               max_range,
               after_float8};
    if (!scheme_.traits()) fail(kSchemeOp, "scale_rule ", scale_rule, " is unknown");
    if (!dispatch_variant(scheme_, [](auto) { return true; })) {
      fail(kSchemeOp, "no kernel is built for this scale_rule, scaling and exponent_bits");
    }
    if (after_float8 && !(scheme_.rule == ScaleRule::kAbsMax && IntVariant::serves(scheme_))) {
      fail(kSchemeOp, "after_float8 needs integers, and the scale_rule of the largest magnitude");
    }
    if (!(scheme_.min_scale >= 0 && std::isfinite(scheme_.min_scale))) {
      fail(kSchemeOp, "min_scale must be finite and not negative, got ", scheme_.min_scale);
    }
    if (!(min_range >= 0 && min_range <= max_range && std::isfinite(min_range))) {
      fail(kSchemeOp, "min_range must be finite, and lie between 0 and max_range (", max_range,
           "), got ", min_range);
    }
  }

  // What takes the place of each group's own range.
  void add_sources(const Operand& range, const Operand& scale, const Operand& zero_point) {
    const bool is_given = has(Origin::kGivenZeroPoint);
    check_range_of(input_, range);
    if (range && (has_groups_ || is_given || has(Origin::kMinimum) || scheme_.after_float8)) {
      range.reject("does not go with a group_size, or with this scheme");
    }
    pass_.range = range.data;
    if (bool(scale) != is_given || bool(zero_point) != is_given) {
      fail(kSchemeOp, "scale and zero_point must come with the scale_rule for them, and no other");
    }
    if (!is_given) return;
    pass_.scale = given(scale.floating());
    pass_.zero_point = given(zero_point);
    if (input_.dtype != DType::kFloat64) scheme_.scale_dtype = scale.dtype;
    scheme_.zero_point_dtype = zero_point.dtype;
  }

  void add_mask(const Operand& mask) {
    if (!mask) return;
    CheckedQuant quant(input_);
    quant.add_like_input(SegmentLayout::kWritten, written_);
    quant.check_mask(mask);
    if (has(Origin::kMinimum)) mask.reject("does not go with this scheme");
    if (input_.numel == 0) return;
    if (members_ % 8 != 0) mask.reject("needs groups that fill whole bytes");
    if (written_.strides.back() != 1 || !quant.shape().is_dense(SegmentLayout::kWritten)) {
      written_.reject("must be dense, with its last dimension innermost");
    }
    pass_.mask = static_cast<uint8_t*>(mask.data);
  }

  void add_found_qparams(const Operand& scale, const Operand& zero_point) {
    add_results(scale.has_dtype(scheme_.scale_dtype), zero_point.has_dtype(DType::kInt32),
                has(Origin::kZeroPoint) && !scheme_.after_float8 && !pass_.range);
    if (input_.numel == 0 && (scale.numel > 0 || zero_point.numel > 0)) {
      input_.reject("has rows without elements, for which no scale can be found");
    }
  }

  void add_grads(const Operand& grad, const Operand& of_scale, const Operand& of_zero_point) {
    grad_ = &grad.has_dtype(input_.dtype).has_shape(input_.sizes);
    pass_.grad = grad.data;
    const DType real = compute_dtype(input_.dtype);
    add_results(of_scale.has_dtype(real), of_zero_point.has_dtype(real),
                has(Origin::kGivenZeroPoint));
  }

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
    } else if (!scheme_.after_float8) {
      launch(pass_, scheme_, with_room(shape(input_).in_groups(members_)));
    } else {
      const GroupLayout rows = with_room(shape(input_).in_groups(width_));
      pass_.inner_members = members_;
      if (launch(pass_, scheme_, rows)) return;
      launch({pass_.dtype, pass_.input, nullptr, pass_.written}, Scheme::float8_stage(pass_.dtype),
             rows);
      pass_.input = pass_.written;
      scheme_.after_float8 = false;
      launch(pass_, scheme_, with_room(shape(written_).in_groups(members_)));
    }
  }

 private:
  bool has(Origin origin) const { return scheme_.traits()->origin == origin; }

  static ElementFormat checked_format(int64_t exponent_bits, int64_t mantissa_bits,
                                      int64_t quant_min, int64_t quant_max) {
    if (exponent_bits == 0 && mantissa_bits == 0) {
      if (quant_min < -128 || quant_min > 0 || quant_max < 0 || quant_max > 255 ||
          quant_min == quant_max) {
        fail(kSchemeOp,
             "quant_min and quant_max must hold 0 and another code, within [-128, 255], ", "got ",
             quant_min, " and ", quant_max);
      }
    } else if (exponent_bits < 2 || exponent_bits > 5 || mantissa_bits < 1 || mantissa_bits > 5) {
      fail(kSchemeOp,
           "exponent_bits and mantissa_bits must both be 0, or lie in [2, 5] and [1, 5]");
    } else if (quant_max < 1 || quant_max > 65504 || quant_min != -quant_max) {
      fail(kSchemeOp,
           "a float format needs a quant_max in [1, 65504], and its negative as quant_min");
    }
    return {int(exponent_bits), int(mantissa_bits), int(quant_min), int(quant_max)};
  }

  // The numbers are those of SCALE_DTYPES in torch_ops/dynamic/spec.py.
  DType checked_scale_dtype(std::optional<int64_t> number) const {
    constexpr DType kScaleDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
    if (number && (*number < 0 || *number > 2))
      fail(kSchemeOp, "scale_dtype ", *number, " is unknown");
    return number && input_.dtype != DType::kFloat64 ? kScaleDTypes[*number] : input_.dtype;
  }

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
    return {operand.data, operand.dtype, operand.element_bytes, 0};
  }

  void add_results(const Operand& of_scale, const Operand& of_zero_point, bool are_offered) {
    for (const Operand* result : {&of_scale, &of_zero_point}) {
      if (*result && !are_offered) result->reject("does not go with this scheme");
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
