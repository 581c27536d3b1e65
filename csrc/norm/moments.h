// Computes a row's moments, which are its mean and its variance, without cancellation. The CPU and
// the CUDA kernels share this code.
#pragma once

#include "core/element.h"

namespace torch_ops {

// `mean_residual` is the rounding error of `mean`, so the exact mean is the sum of the two. It
// matters when the mean is much larger than the standard deviation. An RMS norm takes the mean to
// be zero, so its `variance` is the mean square.
template <class Real>
struct Moments {
  Real mean, mean_residual, variance;
};

// Returns a row's moments. `pivot` is a first estimate of the mean, `offset` is the average of (x -
// pivot), and `square` is the average of (x - pivot)^2. Since `offset` is only the error of the
// estimate, subtracting its square cancels nothing large.
template <class Real, class Sum>
TORCH_OPS_HOST_DEVICE Moments<Real> moments_about(Real pivot, Sum offset, Sum square) {
  const Real mean = pivot + offset;
  const Real variance = square - offset * offset;
  return {mean, static_cast<Real>((pivot - mean) + offset), variance < 0 ? Real{0} : variance};
}

// Returns the moments of a row from the moments of its parts. `average(term)` must return the mean
// of `term(part)` over the parts, weighted by their widths.
template <class Real, class Average>
TORCH_OPS_HOST_DEVICE Moments<Real> merge_moments(Average average) {
  const Real pivot = average([](Moments<Real> part) -> double { return part.mean; });
  const auto offset = [=](Moments<Real> part) {
    return (double{part.mean} - pivot) + part.mean_residual;
  };
  const auto square = [=](Moments<Real> part) {
    return part.variance + offset(part) * offset(part);
  };
  return moments_about(pivot, average(offset), average(square));
}

}  // namespace torch_ops
