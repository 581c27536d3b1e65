// Checks the operands of a dynamic fake-quantization op, lays out its groups and launches it.
#pragma once

#include "bindings/quant_checks.h"
#include "quant/dynamic/shape.h"

namespace torch_ops::bindings {

constexpr const char* kSchemeOp = "dynamic_fake_quantize";

inline void check_range_of(const Operand& input, const Operand& range) {
  range.has_dtype(compute_dtype(input.dtype)).has_shape({2}).contiguous().pack_aligned();
}

// Builds the arguments of a dynamic scheme's kernel. Call the `add_...` methods that an op needs in
// the order in which they are declared, because each relies on the earlier ones. Then call `run`.
class CheckedScheme {
 public:
  CheckedScheme(const Operand& input, std::optional<int64_t> group_size)
      : input_(input.floating()), has_groups_(group_size) {
    width_ = input.sizes.empty() ? 1 : input.sizes.back();
    members_ = group_size.value_or(width_);
    if (group_size && members_ < 1) fail(kSchemeOp, "group_size must be positive, got ", members_);
    pass_.dtype = input.dtype;
    pass_.input = input.data;
  }

  // Without `scale_dtype`, the scales have the input's dtype. Without `min_scale`, they are at
  // least the smallest normal number of the input's dtype.
  void add_scheme(int64_t exponent_bits, int64_t mantissa_bits, int64_t quant_min,
                  int64_t quant_max, int64_t scale_rule, int64_t scaling,
                  std::optional<int64_t> scale_dtype, std::optional<double> min_scale,
                  double min_range, double max_range, bool after_float8,
                  std::optional<int64_t> tile_rows, bool search) {
    const DType dtype = input_.dtype;
    const double tiny = dtype == DType::kFloat16   ? 0x1p-14
                        : dtype == DType::kFloat64 ? DBL_MIN
                                                   : FLT_MIN;
    scheme_ = {checked_format(exponent_bits, mantissa_bits, quant_min, quant_max),
               static_cast<ScaleRule>(std::clamp<int64_t>(scale_rule, -1, INT32_MAX)),
               enumerator(kSchemeOp, "scaling", scaling,
                          {Scaling::kReciprocal, Scaling::kDivide, Scaling::kHalfUp}),
               checked_scale_dtype(scale_dtype),
               min_scale.value_or(tiny),
               min_range,
               max_range,
               after_float8,
               search};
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
    if (max_range < INFINITY && has(Origin::kZero) && !is_plain_float()) {
      fail(kSchemeOp, "max_range does not go with this scheme");
    }
    if (scheme_.rule == ScaleRule::kSignedMax && members_ > INT32_MAX) {
      fail(kSchemeOp, "group_size must fit in 32 bits with this scale_rule, got ", members_);
    }
    const bool can_search = dispatch_variant(scheme_, [](auto built) { return built.kCanSearch; });
    if (search && (!can_search || is_plain_float())) {
      fail(kSchemeOp, "search needs a block format, or symmetric integers that divide");
    }
    add_tiles(tile_rows);
  }

  void add_output(const Operand& output) {
    written_ = &output.has_dtype(input_.dtype).has_shape(input_.sizes).without_shared_elements();
    pass_.written = output.data;
  }

  void add_codes(const Operand& codes) {
    const ElementFormat& format = scheme_.format;
    if (format.is_float() &&
        1 + format.exponent_bits + format.mantissa_bits != format.code_bits()) {
      fail(kSchemeOp, "exponent_bits and mantissa_bits must make codes of 4 or 8 bits");
    }
    if (scheme_.after_float8) fail(kSchemeOp, "after_float8 does not go with codes");
    std::vector<int64_t> shape(input_.sizes.begin(), input_.sizes.end());
    if (format.code_bits() == 4) {
      if (members_ % 2 != 0 || tile_rows_) {
        fail(kSchemeOp, "codes of 4 bits need an even group_size or input width, and no tile_rows");
      }
      shape.back() /= 2;
    }
    codes.has_dtype(DType::kUInt8).has_shape(Sizes(shape)).contiguous().pack_aligned();
    pass_.written = codes.data;
    pass_.writes_codes = true;
  }

  // Adds the range that many groups share, if there is one. It is either the whole tensor's
  // `range`, or the largest magnitudes in `amax`.
  void add_whole_range(const Operand& range, const Operand& amax) {
    check_range_of(input_, range);
    const bool has_global_scale = scheme_.traits()->has_global_scale;
    const bool takes_one =
        scheme_.rule == ScaleRule::kAsymmetric || scheme_.rule == ScaleRule::kSymmetric ||
        scheme_.rule == ScaleRule::kAbsMax || scheme_.rule == ScaleRule::kWideAbsMax ||
        scheme_.rule == ScaleRule::kWidePower;
    for (const Operand* whole : {&range, &amax}) {
      if (*whole && !has_global_scale &&
          (has_groups_ || !takes_one || scheme_.after_float8 || scheme_.searches)) {
        whole->reject("does not go with a group_size, or with this scheme");
      }
    }
    if (range && amax) amax.reject("does not go with a range");
    if (has_global_scale && !range && !amax)
      fail(kSchemeOp, "this scale_rule needs a range or an amax");
    pass_.range = range.data;
    whole_ranges_ = range ? 1 : -1;
    if (amax) add_amax(amax);
  }

  // Adds the qparams that the caller supplies. ScaleRule::kGiven needs them, and every other rule
  // refuses them. A float format takes only scales, in the compute dtype.
  void add_given(const Operand& scale, const Operand& zero_point) {
    const bool is_given = scheme_.rule == ScaleRule::kGiven;
    if (bool(scale) != is_given || bool(zero_point) != has(Origin::kGivenZeroPoint)) {
      fail(kSchemeOp, "scale and zero_point must come with the scale_rule for them, and no other");
    }
    if (!is_given) return;
    pass_.scale = given(scale.floating());
    if (!zero_point) {
      scale.has_dtype(compute_dtype(input_.dtype));
      return;
    }
    pass_.zero_point = given(zero_point);
    if (input_.dtype != DType::kFloat64) scheme_.scale_dtype = scale.dtype;
    scheme_.zero_point_dtype = zero_point.dtype;
  }

  // The shape of `importance` must be some of the input's leading sizes, then ones, and then the
  // input's last size.
  void add_importance(const Operand& importance) {
    if (!importance) return;
    if (!scheme_.searches) importance.reject("needs a scheme that searches");
    importance.has_dtype(compute_dtype(input_.dtype)).contiguous();
    const Sizes sizes = importance.sizes;
    if (sizes.empty() || sizes.back() != width_ || !serves_whole_rows(sizes, sizes.size() - 1)) {
      importance.reject("must have the leading sizes of input, ", describe(input_.sizes),
                        ", then ones, and then its last size, got ", describe(sizes));
    }
    if (input_.numel == 0) return;
    pass_.importance = {importance.data, members_, Divider(width_ / members_),
                        Divider(count_groups() / (importance.numel / width_))};
  }

  void add_mask(const Operand& mask) {
    if (!mask) return;
    CheckedQuant quant(input_);
    quant.add_like_input(SegmentLayout::kWritten, *written_);
    quant.check_mask(mask);
    if (has(Origin::kMinimum) || tile_rows_ || scheme_.searches)
      mask.reject("does not go with this scheme");
    if (input_.numel == 0) return;
    if (members_ % 8 != 0) mask.reject("needs groups that fill whole bytes");
    if (written_->strides.back() != 1 || !quant.shape().is_dense(SegmentLayout::kWritten)) {
      written_->reject("must be dense, with its last dimension innermost");
    }
    pass_.mask = static_cast<uint8_t*>(mask.data);
  }

  // Adds the tensors in which a forward pass reports the qparams that it has derived.
  void add_found_qparams(const Operand& scale, const Operand& zero_point) {
    add_qparams(scale, zero_point,
                has(Origin::kZeroPoint) && !scheme_.after_float8 && whole_ranges_ < 0);
  }

  // Adds the tensors that receive the qparams when the op writes codes.
  void add_scales(const Operand& scale, const Operand& zero_point, const Operand& global_scale) {
    if (has(Origin::kZero) && zero_point) zero_point.reject("does not go with this scheme");
    add_qparams(scale, zero_point, true);
    if (bool(global_scale) != scheme_.traits()->has_global_scale) {
      fail(kSchemeOp, "global_scale must come with a scale_rule that has one, and no other");
    }
    check_count(global_scale.has_dtype(compute_dtype(input_.dtype)), whole_ranges_);
    if (input_.numel == 0 && global_scale.numel > 0) input_.reject("has no elements to scale");
    pass_.global_scale_result = global_scale.data;
  }

  void add_grads(const Operand& grad, const Operand& of_scale, const Operand& of_zero_point) {
    if (scheme_.searches ||
        !dispatch_variant(scheme_, [](auto variant) { return variant.kHasBackward; })) {
      fail(kSchemeOp, "this scale_rule and scaling pass every gradient, and have no backward pass");
    }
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
    if (tile_rows_ || (whole_ranges_ == 1 && !scheme_.traits()->has_global_scale)) {
      GroupShape all = shape(input_);
      for (const GroupLayout& part :
           with_room(tile_rows_ ? std::move(all).in_tiles(*tile_rows_, members_)
                                : std::move(all).in_chunks())) {
        launch(pass_, scheme_, part);
      }
    } else if (!scheme_.after_float8) {
      launch(pass_, scheme_, with_room(shape(input_).in_groups(members_)));
    } else {
      const GroupLayout rows = with_room(shape(input_).in_groups(width_));
      pass_.inner_members = members_;
      if (launch(pass_, scheme_, rows)) return;
      // No kernel runs both stages for this call. We round the rows to fp8 into the written tensor,
      // and run the integer stage on that tensor in place.
      launch({pass_.dtype, pass_.input, nullptr, pass_.written}, Scheme::float8_stage(pass_.dtype),
             rows);
      pass_.input = pass_.written;
      scheme_.after_float8 = false;
      launch(pass_, scheme_, with_room(shape(*written_).in_groups(members_)));
    }
  }

 private:
  bool has(Origin origin) const { return scheme_.traits()->origin == origin; }

  bool is_plain_float() const {
    return FloatVariant::serves(scheme_) && !scheme_.traits()->has_global_scale;
  }

  // Checks the shape of the groups. Tiles may be cut short at the edges, but the size of any other
  // group must divide the last dimension.
  void add_tiles(std::optional<int64_t> rows) {
    tile_rows_ = rows;
    if (!rows && has_groups_ && width_ % members_ != 0) {
      fail(kSchemeOp, "group_size ", members_,
           " does not divide the last dimension of input, whose shape is ", describe(input_.sizes));
    }
    if (rows && (*rows < 1 || !has_groups_ || !is_plain_float() || input_.sizes.size() < 2)) {
      fail(kSchemeOp,
           "tile_rows must be positive, and needs a group_size, floats with a plain "
           "scale, and an input of two dimensions or more");
    }
  }

  // Returns whether the first `count` of the sizes are some of the input's leading sizes followed
  // by ones, so that each of their indices stands for whole rows of the input.
  bool serves_whole_rows(Sizes sizes, size_t count) const {
    while (count > 0 && sizes[count - 1] == 1) --count;
    return sizes.size() <= input_.sizes.size() && (count == 0 || count < input_.sizes.size()) &&
           std::equal(sizes.begin(), sizes.begin() + count, input_.sizes.begin());
  }

  // The shape of `amax` must be some of the input's leading sizes followed by ones. It may not vary
  // along the input's last dimension, so each of its values serves whole rows.
  void add_amax(const Operand& amax) {
    if (amax.dtype != input_.dtype) amax.has_dtype(compute_dtype(input_.dtype));
    if (!serves_whole_rows(amax.contiguous().sizes, amax.sizes.size())) {
      amax.reject("must have the leading sizes of input, ", describe(input_.sizes),
                  ", and then ones, got ", describe(amax.sizes));
    }
    whole_ranges_ = amax.numel;
    pass_.amax = {amax.data, amax.dtype, amax.element_bytes, 0};
    pass_.has_many_amaxes = amax.numel > 1 && input_.numel > 0;
    if (pass_.has_many_amaxes) pass_.groups_per_amax = Divider(count_groups() / amax.numel);
  }

  void add_qparams(const Operand& scale, const Operand& zero_point, bool are_offered) {
    const DType real = compute_dtype(input_.dtype);
    if (has(Origin::kMinimum)) scheme_.scale_dtype = real;
    scale.has_dtype(scheme_.traits()->in_byte ? DType::kUInt8 : scheme_.scale_dtype);
    add_results(scale, zero_point.has_dtype(has(Origin::kMinimum) ? real : DType::kInt32),
                are_offered);
    if (input_.numel == 0 && (scale.numel > 0 || zero_point.numel > 0)) {
      input_.reject("has rows without elements, for which no scale can be found");
    }
  }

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

  // `number` is an index into SCALE_DTYPES of torch_ops/_ops/quant/dynamic/spec.py. A float64 input
  // always has float64 scales.
  DType checked_scale_dtype(std::optional<int64_t> number) const {
    constexpr DType kScaleDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
    if (number && (*number < 0 || *number > 2))
      fail(kSchemeOp, "scale_dtype ", *number, " is unknown");
    return number && input_.dtype != DType::kFloat64 ? kScaleDTypes[*number] : input_.dtype;
  }

  int64_t count_groups() const {
    const auto tiles = [](int64_t size, int64_t side) { return size / side + (size % side != 0); };
    int64_t groups = has_groups_ ? tiles(width_, members_) : 1;
    const size_t rank = input_.sizes.size();
    for (size_t dim = 1; dim < rank; ++dim) {
      groups *= tiles(input_.sizes[dim - 1], dim == rank - 1 ? tile_rows_.value_or(1) : 1);
    }
    return groups;
  }

  static void check_count(const Operand& operand, int64_t groups) {
    if (operand && operand.contiguous().numel != groups) {
      operand.reject("must have an element for each of the input's ", groups, " groups, got shape ",
                     describe(operand.sizes));
    }
  }

  void check_per_group(const Operand& operand) const {
    if (!operand) return;
    const bool shares = whole_ranges_ >= 0 && !scheme_.traits()->has_global_scale;
    check_count(operand, shares ? whole_ranges_ : count_groups());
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
    GroupShape shape(written_ ? GroupLayout::kWritten : GroupLayout::kInput);
    int64_t of_codes = 1;
    for (int64_t dim = int64_t(input_.sizes.size()) - 1; dim >= 0;
         of_codes *= input_.sizes[dim--]) {
      const int64_t of_written = written_ ? written_->strides[dim] : of_codes;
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
  const Operand* written_ = nullptr;  // null if the op writes codes
  const Operand* grad_ = nullptr;
  const bool has_groups_;
  int64_t width_, members_;
  std::optional<int64_t> tile_rows_;
  int64_t whole_ranges_ = -1;  // the number of shared ranges, or -1 if there are none
  Scheme scheme_;
  SchemePass pass_{};
};

}  // namespace torch_ops::bindings
