// The arguments of the dynamic fake-quantization kernels, which the CPU and CUDA share. A kernel
// gets a SchemePass with its tensors, a GroupLayout and a Scheme.
#pragma once

#include "quant/dynamic/rules.h"

namespace torch_ops {

// Says where the groups of a launch lie in each tensor. A group's elements, its *members*, are
// equally spaced. The groups are listed in the memory order of one of the tensors.
struct GroupLayout {
  // The first three roles are tensors. The offset for kNumber is a group's index among the scales.
  enum Role { kInput, kGrad, kWritten, kNumber };
  using Start = Offsets<4>;

  // The number of groups, and the number of members in each.
  int64_t count, members;
  Start steps;                      // the strides from one member to the next
  Start origin;                     // the offsets of the first group
  Layout<4, kMaxQuantDims> starts;  // maps a group to its offsets from `origin`
  // A group that is a tile has several rows. Each has `members` elements, and they lie `row_steps`
  // apart.
  int64_t rows = 1;
  Start row_steps{};

  TORCH_OPS_HOST_DEVICE Start start_of(int64_t group) const {
    Start start = starts.run_within(group).offsets;
    start.advance(1, origin);
    return start;
  }

  // Returns whether each group is one contiguous stretch of this tensor.
  TORCH_OPS_HOST_DEVICE bool is_adjacent(int role) const { return steps[role] == 1 && rows == 1; }
};

// The order in which a search adds up a group's terms. The group is padded with zeros, and cut into
// runs of kSearchRun. A run's terms are added in turn to kSearchChains sums. Those are then summed
// by adding their second half to their first until one number is left. The runs' sums are added in
// turn to kSearchTotals totals, which are summed by halves too.
constexpr int kSearchRun = 32, kSearchChains = 4, kSearchTotals = 32;

// The weights of the elements' squared errors in a search. The input's rows fall into sets of equal
// size, and each set has one weight for each column, in the compute dtype.
struct Importance {
  const void* data;  // null if all elements weigh the same
  int64_t members;
  Divider groups_per_row, groups_per_set;

  template <class Real>
  TORCH_OPS_HOST_DEVICE const Real* of_group(int64_t number) const {
    if (!data) return nullptr;
    int64_t index = groups_per_row.divide(number).remainder;
    if (number >= groups_per_set.divisor()) {
      index += groups_per_set.divide(number).quotient * groups_per_row.divisor();
    }
    return static_cast<const Real*>(data) + index * members;
  }
};

// The tensors of a forward pass or, if `grad` is not null, of a backward pass that works from the
// input. A GroupLayout gives the offsets into `input`, `grad` and `written`.
struct SchemePass {
  DType dtype;
  const void* input;
  const void* grad;
  void* written;  // the output, the codes or the input's gradient; it may be the same as `input`
  // Whether `written` receives codes. Those are contiguous, and the layout's offsets count codes
  // rather than bytes.
  bool writes_codes;
  // The mask that quant/static/args.h describes, or null. With a mask, each group's members must be
  // adjacent in `written`, and fill whole bytes of the mask.
  uint8_t* mask;
  // A range that many groups share can come in two forms. `range` is the whole tensor's lowest and
  // highest element, as a Pair in the compute dtype. `amax` holds largest magnitudes, each of which
  // serves `groups_per_amax` groups. NVFP4 derives its global scale from the shared range. The
  // other rules use it in place of each group's own range.
  const void* range;
  QParamTensor amax;
  bool has_many_amaxes;
  Divider groups_per_amax;
  QParamTensor scale, zero_point;  // one of each for each group, with ScaleRule::kGiven
  // These two receive one number for each group, or for each shared range if that replaces the
  // groups' own. Either may be null. A forward pass stores the scales in the scheme's dtype and the
  // zero points as int32. With Origin::kMinimum, it stores the value of level 0 in place of a zero
  // point, in the compute dtype. A backward pass stores the gradients of the given qparams, in the
  // compute dtype.
  void* scale_result;
  void* zero_point_result;
  // This receives NVFP4's global scale for each shared range, in the compute dtype.
  void* global_scale_result;
  // With `after_float8`, each group of the layout is a whole row, and this is the size of the
  // integer groups within it.
  int64_t inner_members;
  Importance importance;

  TORCH_OPS_HOST_DEVICE bool has_whole_range() const { return range || amax.data; }

  // Returns the range that the group with this number shares with others.
  template <class T, class Real = Compute<T>>
  TORCH_OPS_HOST_DEVICE Pair<Real> whole_range(const SchemeRules<T>& rules, int64_t number) const {
    if (range) return *static_cast<const Pair<Real>*>(range);
    const int64_t index = place_of_amax(number).quotient;
    Real largest = std::fabs(amax.bytes == sizeof(Real) ? amax.stored<Real>(index)
                                                        : widen(amax.stored<T>(index)));
    if (!rules.has_global_scale) largest = rounded_to<T>(largest);
    return {-largest, largest};
  }

  // Returns the qparams of the group with this number. It calls `measure()` only if the rule needs
  // the group's own range, and sets `own` to the range that it used.
  template <class Variant, class T, class Measure, class Real = Compute<T>>
  TORCH_OPS_HOST_DEVICE GroupQParams<Real> qparams(const SchemeRules<T>& rules, int64_t number,
                                                   Measure measure, Pair<Real>& own) const {
    if constexpr (Variant::kOrigin == Origin::kGivenZeroPoint) {
      return rules.qparams_of(scale.at<Real>(number), zero_point.at<Real>(number));
    }
    if (Variant::kIsFloat && Variant::kScaling == Scaling::kDivide && scale.data) {
      return {scale.stored<Real>(number)};
    }
    const bool shares = kMayShare<Variant> && has_whole_range();
    const Pair<Real> whole = shares ? whole_range(rules, number) : Pair<Real>{};
    own = shares && !(Variant::kIsFloat && rules.has_global_scale) ? whole : measure();
    return rules.template qparams<Variant>(own, whole);
  }

  // Writes a group's qparams to the results. Where groups share a range, only the first of them
  // writes what they have in common.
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
  // Whether any rule of the variant accepts a shared range. The other variants compile no code for
  // one.
  template <class Variant>
  static constexpr bool kMayShare =
      Variant::kOrigin != Origin::kMinimum && Variant::kScaling != Scaling::kHalfUp;

  template <class Value>
  TORCH_OPS_HOST_DEVICE static void store(void* results, int64_t index, Value value) {
    if (results) static_cast<Value*>(results)[index] = value;
  }

  // Returns the index of a group's shared range, and the group's place among those that share it.
  TORCH_OPS_HOST_DEVICE Divider::Result place_of_amax(int64_t number) const {
    return has_many_amaxes ? groups_per_amax.divide(number) : Divider::Result{0, number};
  }
};

}  // namespace torch_ops
