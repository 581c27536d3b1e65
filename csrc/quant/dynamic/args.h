// What the dynamic fake-quantization kernels of every device are handed, beside a Scheme.
#pragma once

#include "quant/dynamic/rules.h"

namespace torch_ops {

// Groups of equally spaced elements, in the memory order of one of a kernel's tensors.
struct GroupLayout {
  // kNumber is a group's place among the scales.
  enum Role { kInput, kGrad, kWritten, kNumber };
  using Start = Offsets<4>;

  int64_t count, members;
  Start steps;  // from one member to the next
  Start origin;
  Layout<4, kMaxQuantDims> starts;
  // A tile has several rows, each of that many `members`.
  int64_t rows = 1;
  Start row_steps{};

  TORCH_OPS_HOST_DEVICE Start start_of(int64_t group) const {
    Start start = starts.run_within(group).offsets;
    start.advance(1, origin);
    return start;
  }

  TORCH_OPS_HOST_DEVICE bool is_adjacent(int role) const { return steps[role] == 1 && rows == 1; }
};

// A forward pass, or with `grad` a backward pass that works from the input.
struct SchemePass {
  DType dtype;
  const void* input;  // these three through a GroupLayout
  const void* grad;
  void* written;  // the output or the input's gradient; it may be `input`
  // Whether `written` holds codes. The layout then counts them, and they are contiguous.
  bool writes_codes;
  // As in quant/static/args.h, or null. Each group's members are then adjacent, and fill whole
  // bytes.
  uint8_t* mask;
  // The whole tensor's range, as a Pair in the compute dtype or as largest magnitudes, each for
  // `groups_per_amax` groups. Without a global scale, it stands for each group's own range.
  const void* range;
  QParamTensor amax;
  bool has_many_amaxes;
  Divider groups_per_amax;
  QParamTensor scale, zero_point;  // [groups], for ScaleRule::kGiven
  // One for each range, or null. A forward pass stores its scales in the scheme's dtype, and its
  // zero points as int32, or for Origin::kMinimum the value of level 0 in the compute dtype. A
  // backward pass stores the gradients of given ones in the compute dtype.
  void* scale_result;
  void* zero_point_result;
  void* global_scale_result;  // in the compute dtype, for each of the whole tensor's ranges
  int64_t inner_members;      // a group's size, where `after_float8` makes the layout one of rows

  TORCH_OPS_HOST_DEVICE bool has_whole_range() const { return range || amax.data; }

  // Of the group with this number. It calls `measure` if it needs the group's own `range`.
  template <class Variant, class T, class Measure, class Real = Compute<T>>
  TORCH_OPS_HOST_DEVICE GroupQParams<Real> qparams(const SchemeRules<T>& rules, int64_t number,
                                                   Measure measure, Pair<Real>& own) const {
    if constexpr (Variant::kOrigin == Origin::kGivenZeroPoint) {
      return rules.qparams_of(scale.at<Real>(number), zero_point.at<Real>(number));
    }
    const bool shares = kMayShare<Variant> && has_whole_range();
    const Pair<Real> whole = shares ? whole_range(rules, number) : Pair<Real>{};
    own = shares && !(Variant::kIsFloat && rules.has_global_scale) ? whole : measure();
    return rules.template qparams<Variant>(own, whole);
  }

  template <class Variant, class T, class Real = Compute<T>>
  TORCH_OPS_HOST_DEVICE void store_qparams(const SchemeRules<T>& rules, int64_t number,
                                           GroupQParams<Real> qparams) const {
    if (kMayShare<Variant> && has_whole_range()) {
      const Divider::Result place = place_of_amax(number);
      if (Variant::kIsFloat && rules.has_global_scale) {
        if (place.remainder == 0) store(global_scale_result, place.quotient, qparams.global_scale);
      } else if (place.remainder == 0) {
        number = place.quotient;
      } else {
        return;
      }
    }
    if constexpr (Variant::kOrigin == Origin::kMinimum) {
      const Real middle = qparams.minimum + rounded_product(qparams.scale, qparams.zero_point);
      store(zero_point_result, number, middle);
    } else if constexpr (Variant::kOrigin == Origin::kZeroPoint) {
      store<int32_t>(zero_point_result, number, qparams.zero_point);
    }
    const bool multiplies = Variant::kScaling == Scaling::kReciprocal;
    if (Variant::kIsFloat && (multiplies || rules.has_global_scale)) {
      store(scale_result, number, rules.code_of_scale(qparams));
    } else if (rules.scale_dtype == DType::kBFloat16) {
      store(scale_result, number, narrow<BFloat16>(qparams.scale));
    } else if (rules.scale_dtype == DType::kFloat16) {
      store(scale_result, number, narrow<Half>(qparams.scale));
    } else {
      store(scale_result, number, qparams.scale);
    }
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE void store_grads(int64_t number, Real of_scale, Real of_zero_point) const {
    store(scale_result, number, of_scale);
    store(zero_point_result, number, of_zero_point);
  }

 private:
  template <class Variant>
  static constexpr bool kMayShare =
      Variant::kOrigin != Origin::kMinimum && Variant::kScaling != Scaling::kHalfUp;

  template <class Value>
  TORCH_OPS_HOST_DEVICE static void store(void* results, int64_t index, Value value) {
    if (results) static_cast<Value*>(results)[index] = value;
  }

  TORCH_OPS_HOST_DEVICE Divider::Result place_of_amax(int64_t number) const {
    return has_many_amaxes ? groups_per_amax.divide(number) : Divider::Result{0, number};
  }

  template <class T, class Real = Compute<T>>
  TORCH_OPS_HOST_DEVICE Pair<Real> whole_range(const SchemeRules<T>& rules, int64_t number) const {
    if (range) return *static_cast<const Pair<Real>*>(range);
    const int64_t index = place_of_amax(number).quotient;
    Real largest = std::fabs(amax.bytes == sizeof(Real) ? amax.stored<Real>(index)
                                                        : widen(amax.stored<T>(index)));
    if (!rules.has_global_scale) largest = rounded_to<T>(largest);
    return {-largest, largest};
  }
};

}  // namespace torch_ops
