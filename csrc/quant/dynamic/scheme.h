// Fake quantization whose scale comes from the range of each group of elements.
//
// It repeats torchao's eager arithmetic rounding by rounding. torch_ops/dynamic/reference.py says
// the same in torch primitives.
#pragma once

#include <cfloat>

#include "quant/static/segments.h"

namespace torch_ops {

// torch_ops/dynamic/recipe.py has the same numbers.
enum class Codec {
  kAsymmetric,
  kSymmetric,
  kMinMax,
  kE4M3,
  kE5M2,
  kE4M3ThenInt,  // a row to e4m3, and then its groups to symmetric integers
  kGiven,        // integers, with a scale and a zero point from the caller
};

struct Scheme {
  Codec codec;
  int64_t quant_min, quant_max;
  DType scale_dtype;
  double steps;  // what a group's range is divided by
  // Bounds of the scale. For kMinMax they bound the range, and for fp8 the largest magnitude.
  double floor, ceiling;

  static Scheme of(Codec codec, int64_t quant_min, int64_t quant_max, DType scale_dtype,
                   double floor, double ceiling) {
    double steps = quant_max - quant_min;
    if (codec == Codec::kSymmetric) steps /= 2;
    if (codec == Codec::kE4M3) steps = 448;
    if (codec == Codec::kE5M2) steps = 57344;
    return {codec, quant_min, quant_max, scale_dtype, steps, floor, ceiling};
  }

  // The two stages of kE4M3ThenInt.
  Scheme float8_stage() const { return of(Codec::kE4M3, 0, 0, scale_dtype, 1e-12, INFINITY); }
  Scheme int_stage() const {
    return {Codec::kSymmetric, quant_min, quant_max, scale_dtype, -1.0 * quant_min, floor, ceiling};
  }
};

constexpr double smallest_normal(DType dtype) {
  return dtype == DType::kFloat16 ? 0x1p-14 : dtype == DType::kFloat64 ? DBL_MIN : FLT_MIN;
}

template <class T>
TORCH_OPS_HOST_DEVICE Compute<T> rounded_to(Compute<T> value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, BFloat16>) {  // the high half of a word is already widened
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(value), "f"(0.0f));
    return __uint_as_float(word);
  }
#endif
  return widen(narrow<T>(value));
}

// A float64 is left as it is.
template <class Real>
TORCH_OPS_HOST_DEVICE Real rounded_to(DType dtype, Real value) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype == DType::kBFloat16) return rounded_to<BFloat16>(value);
    if (dtype == DType::kFloat16) return rounded_to<Half>(value);
  }
  return value;
}

template <class Real>
struct IntQParams {
  Real scale, inverse_scale, zero_point;
};

// A Scheme for elements of type T.
template <class T>
struct SchemeRules {
  using Real = Compute<T>;

  Real quant_min, quant_max, steps, inverse_steps, floor, ceiling;
  // Adding and taking away a power of two times `float8_shift` drops the bits that fp8 lacks.
  Real float8_shift, float8_smallest_normal;
  DType scale_dtype;
  bool is_symmetric;
  // A 16-bit element times a scale of its own type has that type too.
  bool rounds_products;

  SchemeRules(const Scheme& scheme, DType dtype)
      : quant_min(scheme.quant_min),
        quant_max(scheme.quant_max),
        steps(scheme.steps),
        inverse_steps(1 / scheme.steps),
        floor(scheme.codec == Codec::kMinMax ? scheme.floor : rounded_to<T>(scheme.floor)),
        ceiling(rounded_to<T>(scheme.ceiling)),
        float8_shift((sizeof(Real) == 4 ? 0x1p23 : 0x1p52) /
                     (scheme.codec == Codec::kE5M2 ? 4 : 8)),
        float8_smallest_normal(scheme.codec == Codec::kE5M2 ? 0x1p-14 : 0x1p-6),
        scale_dtype(scheme.scale_dtype),
        is_symmetric(scheme.codec == Codec::kSymmetric),
        rounds_products(sizeof(T) == 2 && scheme.scale_dtype == dtype) {}

  TORCH_OPS_HOST_DEVICE IntQParams<Real> int_qparams(Pair<Real> range) const {
    const Real low = min_nan(range.first, Real{0}), high = max_nan(range.second, Real{0});
    const Real span = is_symmetric ? max_nan(-low, high) : rounded_to<T>(high - low);
    const Real scale = max_nan(rounded_to<T>(over_steps(span)), floor);
    Real zero_point = 0;
    if (!is_symmetric) {
      // fmax drops the NaN of 0/0, where the scale has underflowed.
      zero_point = quant_min - std::rint(rounded_to<T>(low / scale));
      zero_point = std::fmin(std::fmax(zero_point, quant_min), quant_max);
    }
    return with_inverse(rounded_to(scale_dtype, scale), zero_point);
  }

  // The inverse stays finite, so that zeros stay zeros.
  TORCH_OPS_HOST_DEVICE IntQParams<Real> with_inverse(Real scale, Real zero_point) const {
    constexpr Real kLargest = sizeof(Real) == 4 ? FLT_MAX : DBL_MAX;
    return {scale, min_nan(rounded_to(scale_dtype, 1 / scale), kLargest), zero_point};
  }

  TORCH_OPS_HOST_DEVICE Real min_max_scale(Pair<Real> range) const {
    return over_steps(max_nan(range.second - range.first, floor));
  }

  // The code whose value the others count from.
  TORCH_OPS_HOST_DEVICE Real middle_code() const { return (steps + 1) / 2; }

  // What moving a group's highest element adds to its gradient, from the gradient of its scale.
  TORCH_OPS_HOST_DEVICE Real through_range(Pair<Real> range, Real grad_scale) const {
    return range.second - range.first >= floor ? grad_scale * inverse_steps : 0;
  }

  TORCH_OPS_HOST_DEVICE Real float8_scale(Pair<Real> range) const {
    const Real largest = max_nan(-range.first, range.second);
    return std::fabs(rounded_to<T>(over_steps(min_nan(max_nan(largest, floor), ceiling))));
  }

 private:
  // Torch's CUDA kernel divides by a Python number through its reciprocal.
  TORCH_OPS_HOST_DEVICE Real over_steps(Real value) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Real) == 4) return __fmul_rn(value, inverse_steps);
    return __dmul_rn(value, inverse_steps);
#else
    return value / steps;
#endif
  }
};

// Groups of equally spaced elements, in the memory order of the tensor that a kernel writes.
struct GroupLayout {
  // kNumber is a group's place among the scales.
  enum Role { kInput, kGrad, kWritten, kNumber };
  using Start = Offsets<4>;

  int64_t count, members;
  Start steps;  // from one member to the next
  Start origin;
  Layout<4, kMaxQuantDims> starts;

  TORCH_OPS_HOST_DEVICE Start start_of(int64_t group) const {
    Start start = starts.run_within(group).offsets;
    start.advance(1, origin);
    return start;
  }
};

// A forward pass, or with `grad` a backward pass that works from the input.
struct SchemePass {
  DType dtype;
  const void* input;  // these three through a GroupLayout
  const void* grad;
  void* written;  // the output or the input's gradient; it may be `input`
  // As in quant.h, or null. Each group's members are then adjacent, and fill whole bytes.
  uint8_t* mask;
  const void* range;  // a Pair in the compute dtype that stands for each group's own, or null
  QParamTensor scale, zero_point;  // [groups], for Codec::kGiven
  // [groups] each, or null. A forward pass stores its scales in the scheme's dtype and its zero
  // points as int32. A backward pass stores the gradients of given ones in the compute dtype.
  void* scale_result;
  void* zero_point_result;
  int64_t inner_members;  // of the groups of kE4M3ThenInt, whose GroupLayout is that of the rows

  template <class Real>
  TORCH_OPS_HOST_DEVICE void store_qparams(int64_t number, IntQParams<Real> qparams,
                                           DType as) const {
    if (zero_point_result) static_cast<int32_t*>(zero_point_result)[number] = qparams.zero_point;
    if (!scale_result) return;
    if (as == DType::kBFloat16) {
      static_cast<BFloat16*>(scale_result)[number] = narrow<BFloat16>(qparams.scale);
    } else if (as == DType::kFloat16) {
      static_cast<Half*>(scale_result)[number] = narrow<Half>(qparams.scale);
    } else {
      static_cast<Real*>(scale_result)[number] = qparams.scale;
    }
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE void store_grads(int64_t number, Real of_scale, Real of_zero_point) const {
    if (scale_result) static_cast<Real*>(scale_result)[number] = of_scale;
    if (zero_point_result) static_cast<Real*>(zero_point_result)[number] = of_zero_point;
  }

  // Whether adding a given zero point leaves a code in the input's 16-bit dtype.
  TORCH_OPS_HOST_DEVICE bool rounds_codes() const {
    return scale.dtype == dtype && (zero_point.dtype == dtype || zero_point.dtype >= DType::kUInt8);
  }
};

}  // namespace torch_ops
