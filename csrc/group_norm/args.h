// What the group norm's kernels of every device are handed, and what they work out for a channel.
#pragma once

#include "norm/args.h"

namespace torch_ops {

// A tensor of [batch, channels, pixels].
struct Images : NormTensor {
  int64_t image_stride, channel_stride, pixel_stride;

  template <class T>
  TORCH_OPS_HOST_DEVICE T* at(int64_t image, int64_t channel, int64_t pixel) const {
    return as<T>() + image * image_stride + channel * channel_stride + pixel * pixel_stride;
  }
};

// A group's normalized elements are (x - mean) * rstd + shift.
template <class Real>
struct GroupStatistics {
  Real mean, rstd, shift;
};

// Makes a sum of products with x - mean, the second, that of products with the normalized input.
template <class TwoSums, class Real>
TORCH_OPS_HOST_DEVICE TwoSums normalize_terms(TwoSums sums, GroupStatistics<Real> group) {
  return {sums[0], sums[1] * group.rstd + sums[0] * group.shift};
}

// What a group's elements take from their own gradient: (x - mean) * slope + offset.
template <class Real>
struct GroupPull {
  Real slope, offset;

  // From the group's means of g and of g * normal, where g is the normalized input's gradient.
  template <class Sum>
  TORCH_OPS_HOST_DEVICE static GroupPull of(GroupStatistics<Real> group, Sum mean_g,
                                            Sum mean_g_normal) {
    return {Real(group.rstd * (group.rstd * mean_g_normal)),
            Real(group.rstd * (mean_g + group.shift * mean_g_normal))};
  }
};

// Before the activation, a channel's output is (x - mean) * scale + shift.
template <class V>
struct ChannelAffine {
  V mean, scale, shift;
};

struct GroupNormProblem {
  int64_t batch, channels, pixels, groups;
  Divider group_channels;
  bool channels_last;  // whether every tensor's channels are adjacent, or else its pixels
  bool silu;
  double eps;
  DType parameter;            // of the weight, the bias and their gradients
  const void *weight, *bias;  // [channels] or null
  void* statistics;           // [batch, groups] of GroupStatistics
  Images input;

  TORCH_OPS_HOST_DEVICE int64_t group_size() const { return group_channels.divisor() * pixels; }

  // Counts over the whole batch.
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

  // From the group's sums of x - pivot and of its square.
  template <class Real>
  TORCH_OPS_HOST_DEVICE GroupStatistics<Real> statistics_from(Real pivot, double offsets,
                                                              double squares) const {
    const Moments<double> moments =
        moments_about<double>(pivot, offsets / group_size(), squares / group_size());
    const Real mean = moments.mean, residual = (moments.mean - mean) + moments.mean_residual;
    // An infinite variance would give zeros, which look like a valid result.
    const Real rstd =
        Real(moments.variance) < INFINITY ? 1 / std::sqrt(moments.variance + eps) : NAN;
    return {mean, rstd, -residual * rstd};
  }
};

// It writes the statistics.
struct GroupNormForward : GroupNormProblem {
  Images output;
  bool has_first_mean;

  // What a channel's sums are taken about: its group's first element. They are kept in double,
  // where the distance to the mean costs no bit of a float. A float64 input is measured a second
  // time.
  template <class In>
  TORCH_OPS_HOST_DEVICE Compute<In> pivot_of(int64_t image, int64_t channel) const {
    if (has_first_mean) return statistics_of<Compute<In>>(group_of(image, channel)).mean;
    return widen(*input.at<In>(image, channel - group_channels.divide(channel).remainder, 0));
  }

  // Calls `measure(args)` as often as that takes.
  template <class Measure>
  void for_each_pivot(Measure measure) const {
    measure(*this);
    GroupNormForward again = *this;
    again.has_first_mean = true;
    if (input.dtype == DType::kFloat64) measure(again);
  }
};

struct GroupNormBackward : GroupNormProblem {
  Images grad_output, grad_input;  // the second may be absent
  void *grad_weight, *grad_bias;   // [channels] or null

  // From a channel's sums of `add_channel_terms`, over the whole batch.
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
