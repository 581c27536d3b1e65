// The gradients of a norm's parameters, such as its weight and its bias. They are sums over rows.
//
// A backward kernel divides the rows among splits. A split is a block, or the blocks that share the
// columns of the same rows. Each split sums over its own rows and writes these partial sums to the
// workspace. A second kernel, in parameter_grads.cu, then adds them in a fixed order. There are no
// atomics, so results repeat bit for bit.
#pragma once

#include <algorithm>

#include "norm/cuda/paths.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

// The backward pass of normal * weight + bias, for a thread that has the same kColumns columns in
// every row. It holds the weight of those columns, and their running sums for the gradients of the
// first kKinds kinds of parameters. Each kind that is left out saves a register for each column.
template <class Real, int kColumns, class Sum = Real, int kKinds = kParameterKinds>
struct AffineBackward {
  Real weight[kColumns];
  Sum sums[kKinds][kColumns] = {};

  // Returns the gradient of the normalized input, given the gradient of the output.
  TORCH_OPS_DEVICE Real operator()(int own, Real grad) const {
    return rounded_product(grad, weight[own]);
  }

  TORCH_OPS_DEVICE void accumulate(int own, Real grad, Real normal) {
    sums[kWeight][own] = fma(Sum{grad}, Sum{normal}, sums[kWeight][own]);
    if constexpr (kKinds > kBias) sums[kBias][own] += grad;
  }
};

// Tells a kernel where to write its sums. The partial sums in the workspace have the shape [sets *
// splits, kinds of parameters, pitch]. Each set of parameters has its own `splits` splits, and the
// splits are numbered consecutively across the sets.
class ParameterGrads {
 public:
  ParameterGrads(const NormCall<NormBackward>& call, int splits)
      : partials_(call.workspace.data),
        width_(call.args.width),
        pitch_(pitch_for(call.args)),
        kinds_(call.args.parameter_kinds()),
        splits_(splits),
        sets_(call.args.sets.count.divisor()) {
    for (int kind = 0; kind < kinds_; ++kind) {
      const ParameterGradient gradient = call.args.gradient(kind);
      totals_[kind] = {gradient.data, gradient.dtype, gradient.is_shared ? sets_ * splits : splits};
    }
  }

  // Returns how many of the `wanted` splits the workspace has room for. That is at least 1, because
  // a single split writes the gradients directly, or else `least_workspace` has made room for it.
  static int affordable_splits(const NormCall<NormBackward>& call, int wanted) {
    if (!call.args.wants_parameter_grads()) return wanted;
    return std::clamp<int64_t>(call.workspace.size / split_size(call.args), 1, wanted);
  }

  // A gradient that all sets share goes through the workspace even if each set has only one split.
  static int64_t least_workspace(const NormBackward& args) {
    for (int kind = 0; kind < args.parameter_kinds(); ++kind) {
      if (args.gradient(kind).data && args.gradient(kind).is_shared) return split_size(args);
    }
    return 0;
  }

  static int64_t workspace_size(const NormBackward& args, int64_t splits) {
    if (splits == 1 || !args.wants_parameter_grads()) return 0;
    return splits * split_size(args);
  }

  TORCH_OPS_HOST_DEVICE int splits() const { return splits_; }
  TORCH_OPS_HOST_DEVICE int64_t width() const { return width_; }
  TORCH_OPS_HOST_DEVICE int64_t split_pitch() const { return kinds_ * pitch_; }
  // Returns the gradient tensor of one kind of parameter, or null if it is not wanted.
  TORCH_OPS_HOST_DEVICE void* total(int kind) const { return totals_[kind].data; }
  TORCH_OPS_HOST_DEVICE DType dtype(int kind) const { return totals_[kind].dtype; }
  TORCH_OPS_HOST_DEVICE int total_bytes(int kind) const { return element_bytes(dtype(kind)); }
  // Returns the number of splits whose sums make up one row of that tensor.
  TORCH_OPS_HOST_DEVICE int terms(int kind) const { return totals_[kind].terms; }

  template <class Real>
  TORCH_OPS_DEVICE Real* partial(int64_t split, int kind, int64_t column) const {
    return static_cast<Real*>(partials_) + (split * kinds_ + kind) * pitch_ + column;
  }

  // Rounds the final sums of N columns to the parameters' dtype, and writes them to the gradient.
  template <class Real, int N>
  TORCH_OPS_DEVICE void write_totals(int set, int kind, int64_t column, Sums<Real, N> sums) const {
    dispatch_beside<Real>(dtype(kind), [&](auto type) {
      using T = decltype(type);
      T* to = static_cast<T*>(total(kind)) + set * width_ + column;
      struct alignas(sizeof(T) * N) {
        T values[N];
      } group;
#pragma unroll
      for (int i = 0; i < N; ++i) group.values[i] = narrow<T>(sums[i]);
      if (N > 1 && column + N <= width_ && reinterpret_cast<uintptr_t>(to) % sizeof(group) == 0) {
        *reinterpret_cast<decltype(group)*>(to) = group;
        return;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (column + i < width_) to[i] = group.values[i];
      }
    });
  }

  // Writes a split's partial sums for N columns. If no other split adds to them, these are the
  // final sums, and the split's number is the set's.
  template <class Real, int N>
  TORCH_OPS_DEVICE void write(int split, int kind, int64_t column, Sums<Real, N> sums) const {
    if (terms(kind) == 1) return write_totals(split, kind, column, sums);
    *reinterpret_cast<Sums<Real, N>*>(partial<Real>(split, kind, column)) = sums;
    // The second kernel reads whole packs, so the padding after the last column must be zeroed.
    if (N == 1 && column + 1 == width_) {
#pragma unroll 1
      while (++column < pitch_) *partial<Real>(split, kind, column) = 0;
    }
  }

  // Launches the kernel that adds the splits' partial sums, if there are any to add.
  void add_partials(Stream stream) const;

 private:
  // The width is rounded up, so that the sums can be written a pack at a time.
  static int64_t pitch_for(const NormBackward& args) {
    return round_up(args.width, kPackBytes / sizeof(float));
  }

  // Returns the size of the partial sums if each set has one split.
  static int64_t split_size(const NormBackward& args) {
    return args.parameter_kinds() * pitch_for(args) * args.sets.count.divisor();
  }

  struct {
    void* data;
    DType dtype;
    int terms;
  } totals_[kAddendGate + 1] = {};
  void* partials_;
  int64_t width_, pitch_;
  int kinds_, splits_, sets_;
};

}  // namespace torch_ops::cuda
