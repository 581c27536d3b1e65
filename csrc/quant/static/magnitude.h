// Turns a tensor's largest magnitude into the `amax` of NVFP4, and keeps a running maximum of it.
//
// torch_ops/_ops/quant/dynamic/magnitudes.py explains both rules, and states them in torch primitives.
#pragma once

#include <cfloat>

#include "quant/static/segments.h"

namespace torch_ops {

struct MagnitudeSearch {
  static constexpr int kOutlierRatio = 16, kLargeToAdopt = 5, kSmallToAdopt = 64;
  static constexpr int kMostHeadroom = 256;

  void* amax;         // one number in the compute dtype, like `running`
  void* running;      // may be null
  int32_t* outliers;  // [2]: how many batches were too large, and how many in a row too small
  int headroom;       // a power of two, or 0 to leave the magnitude as it is

  template <class Real>
  TORCH_OPS_HOST_DEVICE void finish(Pair<Real> range) const {
    Real found = max_nan(max_nan(std::fabs(range.first), std::fabs(range.second)), Real{FLT_MIN});
    if (headroom && found < INFINITY) found = next_anchor(found) * headroom;
    *static_cast<Real*>(amax) = found;
    if (running && found < INFINITY) track(found, *static_cast<Real*>(running));
  }

 private:
  // The least 2688 * 2^k that is not below `magnitude`. 2688 is 1.3125 * 2^11.
  template <class Real>
  TORCH_OPS_HOST_DEVICE static Real next_anchor(Real magnitude) {
    constexpr Bits<Real> kMantissa = (Bits<Real>{1} << (sizeof(Real) == 4 ? 23 : 52)) - 1;
    const Real anchor = bits_as<Real>(bits_as<Bits<Real>>(magnitude) & ~kMantissa) * Real{1.3125};
    return anchor < magnitude ? 2 * anchor : anchor;
  }

  template <class Real>
  TORCH_OPS_HOST_DEVICE void track(Real found, Real& kept) const {
    constexpr Real kSilent = 2 * FLT_MIN;  // a batch of zeros gives less
    int32_t &large = outliers[0], &small = outliers[1];
    if (!(kept >= kSilent)) {
      kept = found;
      large = small = 0;
    } else if (found > kept * kOutlierRatio) {
      small = 0;
      if (large < kLargeToAdopt - 1) {
        ++large;
      } else {
        kept = found;
        large = 0;
      }
    } else if (found * kOutlierRatio >= kept) {
      small = 0;
      if (found > kept) kept = found;
    } else if (found >= kSilent) {
      if (small < kSmallToAdopt - 1) {
        ++small;
      } else {
        kept = found;
        large = kLargeToAdopt - 1;
        small = 0;
      }
    }
  }
};

}  // namespace torch_ops
