// The arithmetic on a row's statistics that every device shares.
#pragma once

#include "core/element.h"

namespace torch_ops {

// The exact mean is `mean + mean_residual`. The residual matters when the mean is much larger than
// the spread. An RMS norm has a mean of zero, so its `variance` is the mean square.
template <class Real>
struct Moments {
  Real mean, mean_residual, variance;
};

// From the averages of (x - pivot) and of its square, where `pivot` is a first estimate of the
// mean. The first average is only that estimate's rounding error, so nothing large cancels.
template <class Real, class Sum>
TORCH_OPS_HOST_DEVICE Moments<Real> moments_about(Real pivot, Sum offset, Sum square) {
  const Real mean = pivot + offset;
  const Real variance = square - offset * offset;
  return {mean, static_cast<Real>((pivot - mean) + offset), variance < 0 ? Real{0} : variance};
}

// The moments of a row from those of its parts. `average(term)` is the mean of `term(part)` over
// the parts, weighted by their widths.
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
