// A layout for the fast kernels, with few dimensions and indices of 32 bits. Finding the offsets of
// an index takes a third of the instructions that `Layout` needs.
#pragma once

#include "elementwise/args.h"

namespace torch_ops::cuda {

// Divides numbers below 2^31 by a fixed divisor, with one multiplication and a shift. This is the
// method of Granlund and Montgomery's "Division by invariant integers using multiplication".
class SmallDivider {
 public:
  explicit SmallDivider(uint32_t divisor = 1) : divisor_(divisor) {
    while ((uint64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1;
  }

  TORCH_OPS_HOST_DEVICE uint32_t divisor() const { return divisor_; }
  TORCH_OPS_HOST_DEVICE uint32_t quotient(uint32_t value) const {
    return (static_cast<uint32_t>(uint64_t{value} * multiplier_ >> 32) + value) >> shift_;
  }

 private:
  uint32_t divisor_, multiplier_, shift_ = 0;
};

template <int kTensors>
struct SmallOffsets {
  uint32_t values[kTensors];

  TORCH_OPS_HOST_DEVICE uint32_t operator[](int tensor) const { return values[tensor]; }
};

// Each tensor's offsets count units of its own, which are usually packs. With packs of 16 bytes, a
// tensor may span 32 GB.
template <int kTensors, int kRank>
class PackLayout {
 public:
  // `units` has the number of elements in each tensor's unit.
  explicit PackLayout(const Offsets<kTensors>& units) {
    for (int tensor = 0; tensor < kTensors; ++tensor) units_[tensor] = units[tensor];
  }

  // Adds a dimension outside the existing ones. The strides count elements.
  void add_outer(int64_t size, const Offsets<kTensors>& strides) {
    if (size == 1) return;
    fits_ = fits_ && rank_ < kRank && size <= INT32_MAX / count_;
    if (!fits_) return;
    count_ *= size;
    sizes_[rank_] = SmallDivider(size);
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      const int64_t stride = strides[tensor] / units_[tensor];
      const int64_t last = last_[tensor] + (size - 1) * stride;
      fits_ &= strides[tensor] % units_[tensor] == 0 && last <= INT32_MAX;
      last_[tensor] = last;
      strides_[rank_][tensor] = stride;
    }
    ++rank_;
  }

  // Returns whether all the dimensions could be added. If not, the layout must not be used.
  bool fits() const { return fits_; }

  TORCH_OPS_HOST_DEVICE uint32_t count() const { return count_; }

  // Returns the offsets of an index below `count()`, added to `offsets`.
  TORCH_OPS_HOST_DEVICE SmallOffsets<kTensors> offsets_at(
      uint32_t index, SmallOffsets<kTensors> offsets = {}) const {
    for (int dim = 0; dim < kRank; ++dim) {
      const uint32_t outer = dim + 1 < kRank ? sizes_[dim].quotient(index) : 0;
      const uint32_t within = index - outer * sizes_[dim].divisor();
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        offsets.values[tensor] += within * strides_[dim][tensor];
      }
      index = outer;
    }
    return offsets;
  }

 private:
  SmallDivider sizes_[kRank];
  uint32_t strides_[kRank][kTensors] = {};
  uint32_t count_ = 1;
  // Only the host uses the rest.
  uint32_t units_[kTensors], last_[kTensors] = {};
  int rank_ = 0;
  bool fits_ = true;
};

template <int kTensors>
Offsets<kTensors> all_equal_to(int64_t value) {
  Offsets<kTensors> all;
  for (int64_t& each : all.values) each = value;
  return all;
}

// Returns whether a tensor starts at an address from which packs of `size` elements can be moved.
inline bool starts_a_pack(const ElementwiseTensor& tensor, int size) {
  const int bytes = smaller(size * element_bytes(tensor.dtype), kPackBytes);
  return reinterpret_cast<uintptr_t>(tensor.data) % bytes == 0;
}

}  // namespace torch_ops::cuda
