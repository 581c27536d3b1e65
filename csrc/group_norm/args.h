// The arguments of the group norm's kernels, and the constants that those derive for each group and
// each channel. The CPU and CUDA share this code.
#pragma once

#include "norm/args.h"

namespace torch_ops {

// A tensor that is viewed as [batch, channels, pixels]. All its spatial dimensions are merged into
// the pixels.
struct Images : NormTensor {
  int64_t image_stride, channel_stride, pixel_stride;

  template <class T>
  TORCH_OPS_HOST_DEVICE T* at(int64_t image, int64_t channel, int64_t pixel) const {
    return as<T>() + image * image_stride + channel * channel_stride + pixel * pixel_stride;
  }
};

// A group's normalized elements are (x - mean) * rstd + shift. The small `shift` corrects for the
// rounding of the mean.
template <class Real>
struct GroupStatistics {
  Real mean, rstd, shift;
};

// Takes the sums of a gradient and of its products with x - mean. Returns the same first sum, and
// the sum of the products with the normalized input.
template <class TwoSums, class Real>
TORCH_OPS_HOST_DEVICE TwoSums normalize_terms(TwoSums sums, GroupStatistics<Real> group) {
  return {sums[0], sums[1] * group.rstd + sums[0] * group.shift};
}

// The part of the input's gradient that flows through the group's mean and variance. Each element's
// gradient is reduced by (x - mean) * slope + offset, which this code calls the *pull*.
template <class Real>
struct GroupPull {
  Real slope, offset;

  // Takes the group's means of g and of g * normal. Here `normal` is the normalized input, and g is
  // its gradient.
  template <class Sum>
  TORCH_OPS_HOST_DEVICE static GroupPull of(GroupStatistics<Real> group, Sum mean_g,
                                            Sum mean_g_normal) {
    return {Real(group.rstd * (group.rstd * mean_g_normal)),
            Real(group.rstd * (mean_g + group.shift * mean_g_normal))};
  }
};

// A channel's statistics, weight and bias, folded together. Before the activation, its output is (x
// - mean) * scale + shift.
template <class V>
struct ChannelAffine {
  V mean, scale, shift;
};

// The arguments that the forward and the backward pass share.
struct GroupNormProblem {
  int64_t batch, channels, pixels, groups;
  Divider group_channels;  // the number of channels in a group
  bool channels_last;      // whether channels, rather than pixels, are adjacent in every tensor
  bool silu;
  double eps;
  DType parameter;            // the dtype of the weight, the bias and their gradients
  const void *weight, *bias;  // [channels] or null
  void* statistics;           // one GroupStatistics for each of [batch, groups]
  Images input;

  TORCH_OPS_HOST_DEVICE int64_t group_size() const { return group_channels.divisor() * pixels; }

  // Returns the index of a channel's group among the groups of the whole batch.
  TORCH_OPS_HOST_DEVICE int64_t group_of(int64_t image, int64_t channel) const {
    return image * groups + group_channels.divide(channel).quotient;
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE GroupStatistics<Real>& statistics_of(int64_t group) const {
    return static_cast<GroupStatistics<Real>*>(statistics)[group];
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE Real weight_of(int64_t channel) const {
    return weight ? parameter_at<Real>(weight, parameter, channel) : 1;
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE Real bias_of(int64_t channel) const {
    return bias ? parameter_at<Real>(bias, parameter, channel) : 0;
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE static ChannelAffine<Real> affine(GroupStatistics<Real> group, Real weight,
                                                          Real bias) {
    return {group.mean, group.rstd * weight, group.shift * weight + bias};
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE ChannelAffine<Real> affine_of(int64_t image, int64_t channel) const {
    return affine(statistics_of<Real>(group_of(image, channel)), weight_of<Real>(channel),
                  bias_of<Real>(channel));
  }

  // Computes a group's statistics from its sums of x - pivot (`offsets`) and of the squares of
  // that.
  template <class Real>
  TORCH_OPS_HOST_DEVICE GroupStatistics<Real> statistics_from(Real pivot, double offsets,
                                                              double squares) const {
    const Moments<double> moments =
        moments_about<double>(pivot, offsets / group_size(), squares / group_size());
    const Real mean = moments.mean, residual = (moments.mean - mean) + moments.mean_residual;
    // A variance that has overflowed gives NaN. It would otherwise give zeros, which look like a
    // valid result.
    const Real rstd =
        Real(moments.variance) < INFINITY ? 1 / std::sqrt(moments.variance + eps) : NAN;
    return {mean, rstd, -residual * rstd};
  }
};

// The forward pass writes `output` and `statistics`.
struct GroupNormForward : GroupNormProblem {
  Images output;
  // Whether `statistics` already holds a first estimate of each mean. See `pivot_of`.
  bool has_first_mean;

  // Returns the *pivot*, which is subtracted from a channel's elements before they are summed, so
  // that the variance does not cancel. It is the first element of the channel's group. The group's
  // sums are kept in double, which has enough spare bits for a float32 result even if that element
  // is far from the mean. A float64 input has no such spare bits, so it is measured a second time
  // with the first mean as its pivot.
  template <class In>
  TORCH_OPS_HOST_DEVICE Compute<In> pivot_of(int64_t image, int64_t channel) const {
    if (has_first_mean) return statistics_of<Compute<In>>(group_of(image, channel)).mean;
    return widen(*input.at<In>(image, channel - group_channels.divide(channel).remainder, 0));
  }

  // Calls `measure(args)` once, and for a float64 input a second time with `has_first_mean` set.
  template <class Measure>
  void for_each_pivot(Measure measure) const {
    measure(*this);
    GroupNormForward again = *this;
    again.has_first_mean = true;
    if (input.dtype == DType::kFloat64) measure(again);
  }
};

struct GroupNormBackward : GroupNormProblem {
  Images grad_output, grad_input;  // `grad_input` has no data if it is not wanted
  void *grad_weight, *grad_bias;   // [channels] or null

  // Writes one channel's parameter gradients. They are its sums from `add_channel_terms`, after
  // `normalize_terms`, added over the whole batch.
  template <class Real>
  TORCH_OPS_HOST_DEVICE void write_grads(int64_t channel, Real of_bias, Real of_weight) const {
    dispatch_beside<Real>(parameter, [&](auto type) {
      using T = decltype(type);
      if (grad_weight) static_cast<T*>(grad_weight)[channel] = narrow<T>(of_weight);
      if (grad_bias) static_cast<T*>(grad_bias)[channel] = narrow<T>(of_bias);
    });
  }
};

}  // namespace torch_ops
