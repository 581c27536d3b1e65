// Turns a tensor's largest magnitude into the `amax` from which NVFP4's tensor scale is derived,
// and keeps a running maximum of that `amax`.
//
// torch_ops/_ops/quant/dynamic/magnitudes.py explains both rules, and states them in torch
// primitives.
#pragma once

#include <cfloat>

#include "quant/static/segments.h"

namespace torch_ops {

struct MagnitudeSearch {
  static constexpr int kOutlierRatio = 16, kLargeToAdopt = 5, kSmallToAdopt = 64;
  static constexpr int kMostHeadroom = 256;

  // The result, which is one number in the compute dtype.
  void* amax;
  // The running maximum, which is one number in the compute dtype, or null if none is kept.
  void* running;
  // Two counts that go with `running`: how many batches were far above it, and how many in a row
  // were far below it.
  int32_t* outliers;
  // A power of two by which the rounded magnitude is multiplied. With 0, the magnitude is neither
  // rounded nor multiplied.
  int headroom;

  // Writes `amax`, and updates the running maximum. `range` is the tensor's lowest and highest
  // element.
  template <class Real>
  TORCH_OPS_HOST_DEVICE void finish(Pair<Real> range) const {
    Real found = max_nan(max_nan(std::fabs(range.first), std::fabs(range.second)), Real{FLT_MIN});
    if (headroom && found < INFINITY) found = next_anchor(found) * headroom;
    *static_cast<Real*>(amax) = found;
    if (running && found < INFINITY) track(found, *static_cast<Real*>(running));
  }

 private:
  // Returns the least 2688 * 2^k that is not below `magnitude`. The tensor scale is 2688 / amax, so
  // such an `amax` makes it a power of two. The code uses that 2688 is 1.3125 * 2^11.
  template <class Real>
  TORCH_OPS_HOST_DEVICE static Real next_anchor(Real magnitude) {
    constexpr Bits<Real> kMantissa = (Bits<Real>{1} << (sizeof(Real) == 4 ? 23 : 52)) - 1;
    const Real anchor = bits_as<Real>(bits_as<Bits<Real>>(magnitude) & ~kMantissa) * Real{1.3125};
    return anchor < magnitude ? 2 * anchor : anchor;
  }

  // Updates the running maximum `kept` with one batch's `amax`. A batch that is more than
  // kOutlierRatio times larger or smaller is only counted. It replaces the maximum once there have
  // been kLargeToAdopt large batches, or kSmallToAdopt small ones in a row.
  template <class Real>
  TORCH_OPS_HOST_DEVICE void track(Real found, Real& kept) const {
    // With a headroom of 0 or 1, a batch of zeros gives less than this. Such a batch then neither
    // starts nor lowers the maximum.
    constexpr Real kSilent = 2 * FLT_MIN;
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
        // Clipping does more harm than a scale that is too large, so the next large batch is
        // adopted at once.
        large = kLargeToAdopt - 1;
        small = 0;
      }
    }
  }
};

}  // namespace torch_ops
