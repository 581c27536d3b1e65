// One step of a min/max observer. It merges a segment's range into the running minimum and maximum,
// and derives the segment's scale and zero point from those.
//
// The code rounds at the same steps as torch.ao does, and those differ between the CPU and CUDA.
// torch_ops/_ops/quant/static/observer_reference.py states the same rules in torch primitives.
#pragma once

#include "quant/static/magnitude.h"
#include "quant/static/segments.h"

namespace torch_ops {

// How a range becomes qparams. The first three rules are those of torch.ao's observers, of which
// kFractional gives a floating zero point. The fused rules are those of
// `torch.fused_moving_avg_obs_fake_quant`. torch_ops/_ops/quant/static/options.py has the same
// numbers.
enum class QParamRule {
  kAffine = 0,
  kSymmetric = 1,
  kFractional = 2,
  kFusedAffine = 3,
  kFusedSymmetric = 4
};

#ifdef __CUDA_ARCH__
constexpr bool kOnCuda = true;
#else
constexpr bool kOnCuda = false;
#endif

// The arguments of an observer's step. It is a reduction over segments, and has the methods that
// segments.h lists. The dynamic schemes use the same reduction to find a whole tensor's range.
struct Observation {
  DType dtype;
  const void* input;  // a SegmentLayout gives its offsets
  Switch observing;   // whether the running minimum and maximum are updated
  Switch deriving;    // whether the qparams are derived from them
  // These four have one element for each segment, and are updated in place.
  float* min_value;
  float* max_value;
  float* scale;
  void* zero_point;
  bool has_float_zero_point;  // whether `zero_point` holds float32 rather than int32
  const float* eps;           // points to the smallest scale that is allowed
  // Whether the statistics are moving averages, rather than the extremes of all batches.
  bool averages;
  float averaging_constant;
  QParamRule rule;
  int64_t quant_min, quant_max, symmetric_zero_point;
  // If this is not null, the input is one segment, and the only result is its range. That is
  // written here, as a Pair in the compute dtype.
  void* bare_range;
  // If `magnitude.amax` is not null, the input is one segment, and its range goes to `magnitude`
  // instead of the observer's state.
  MagnitudeSearch magnitude;

  TORCH_OPS_HOST_DEVICE bool reads_input() const { return observing.is_on(); }
  TORCH_OPS_HOST_DEVICE bool has_results() const { return true; }

  template <class Real>
  TORCH_OPS_HOST_DEVICE static Pair<Real> nothing() {
    return {INFINITY, -INFINITY};
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE static Pair<Real> merge(Pair<Real> a, Pair<Real> b) {
    return {min_nan(a.first, b.first), max_nan(a.second, b.second)};
  }

  // Updates one segment's state. `range` is the segment's lowest and highest input, and is ignored
  // while `observing` is off.
  template <class Real>
  TORCH_OPS_HOST_DEVICE void finish(const SegmentLayout::SegmentOffsets& segment,
                                    Pair<Real> range) const {
    if (bare_range) {
      *static_cast<Pair<Real>*>(bare_range) = range;
      return;
    }
    if (magnitude.amax) return magnitude.finish(range);
    const int64_t offset = segment[SegmentLayout::kResult];
    float low = min_value[offset], high = max_value[offset];
    if (observing.is_on()) {
      const float new_low = range.first, new_high = range.second;
      const bool is_first = low == INFINITY && high == -INFINITY;
      min_value[offset] = low = averages ? averaged(low, new_low, is_first) : min_nan(low, new_low);
      max_value[offset] = high =
          averages ? averaged(high, new_high, is_first) : max_nan(high, new_high);
    }
    if (!deriving.is_on()) return;
    const QParams<double> qparams =
        is_fused() ? fused_qparams(low, high) : observer_qparams(low, high);
    scale[offset] = qparams.scale;
    if (has_float_zero_point) {
      static_cast<float*>(zero_point)[offset] = qparams.zero_point;
    } else {
      static_cast<int32_t*>(zero_point)[offset] = clamped(qparams.zero_point, INT32_MIN, INT32_MAX);
    }
  }

 private:
  TORCH_OPS_HOST_DEVICE bool is_fused() const {
    return rule == QParamRule::kFusedAffine || rule == QParamRule::kFusedSymmetric;
  }

  // Clamps `value` to [low, high]. A NaN becomes `low`.
  TORCH_OPS_HOST_DEVICE static double clamped(double value, double low, double high) {
    return value > high ? high : value > low ? value : low;
  }

  // Divides as torch divides a tensor by a Python number. On CUDA, torch multiplies by the number's
  // reciprocal.
  TORCH_OPS_HOST_DEVICE static float divided(float value, float number) {
    return kOnCuda ? value * (1 / number) : value / number;
  }

  // Takes one step of the moving average. On CUDA, torch's fused op rounds the step once, whereas
  // its observers round the product and the sum separately.
  TORCH_OPS_HOST_DEVICE float averaged(float old, float next, bool is_first) const {
    if (is_fused() ? std::fabs(old) == INFINITY : is_first) return next;
#ifdef __CUDA_ARCH__
    if (!is_fused()) return old + __fmul_rn(averaging_constant, next - old);
    return fmaf(averaging_constant, next - old, old);
#else
    return old + averaging_constant * (next - old);
#endif
  }

  // Returns the qparams that a torch.ao observer's `calculate_qparams` gives for this range.
  TORCH_OPS_HOST_DEVICE QParams<double> observer_qparams(float low, float high) const {
    const float steps = quant_max - quant_min;
    if (rule == QParamRule::kFractional) {
      const float step = divided(high - low, steps), kept = step > *eps ? step : 1;
      return {kept, -low / kept};
    }
    low = min_nan(low, 0.0f);
    high = max_nan(high, 0.0f);
    if (rule == QParamRule::kSymmetric) {
      return {max_nan(divided(max_nan(-low, high), steps / 2), *eps),
              static_cast<double>(symmetric_zero_point)};
    }
    const float step = max_nan(divided(high - low, steps), *eps);
    return {step, clamped(quant_min - double{std::rint(low / step)}, quant_min, quant_max)};
  }

  // Returns the qparams that `torch.fused_moving_avg_obs_fake_quant` gives for this range.
  TORCH_OPS_HOST_DEVICE QParams<double> fused_qparams(float low, float high) const {
    const int64_t steps = quant_max - quant_min;
    const bool is_centered = rule == QParamRule::kFusedSymmetric && low < 0 && high > 0;
    if (is_centered) {
      const float below = steps / 2 + 1, above = steps / 2;
      const float widest = max_nan(-low / below, high / above);
      low = -widest * below;
      high = widest * above;
    }
    low = min_nan(low, 0.0f);
    high = max_nan(high, 0.0f);
    float step = (double{high} - low) / steps;
    if (1 / step == INFINITY) step = 0.1f;
    constexpr float kSmallestCpuScale = 6.1e-5f;
    if (!kOnCuda && step < kSmallestCpuScale) {
      const float full = kSmallestCpuScale * steps, growth = kSmallestCpuScale / step;
      const bool from_zero = low == 0, to_zero = !from_zero && high == 0;
      low = to_zero ? -full : low * growth;
      high = from_zero ? full : high * growth;
      step = kSmallestCpuScale;
    }
    // Either end of the range gives the zero point. As in torch, we take the end whose terms are
    // smaller, because its subtraction has the smaller rounding error.
    const double lowest = quant_min, highest = quant_max;
    const double below = low / double{step}, above = high / double{step};
    const bool from_low = std::fabs(lowest) - below < std::fabs(highest) + above;
    const double zero = is_centered ? (lowest + highest) / 2
                        : from_low  ? lowest - below
                                    : highest - above;
    return {step, std::rint(clamped(zero, lowest, highest))};
  }
};

}  // namespace torch_ops
