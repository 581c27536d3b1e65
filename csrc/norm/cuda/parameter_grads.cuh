// The sums over rows that give the gradients of a norm's weight and bias.
//
// Each split (the blocks that visit the same rows) sums its own rows, and a second kernel adds the
// splits' partial sums in a fixed order. Without atomics, results repeat bit for bit.
#pragma once

#include <algorithm>

#include "norm/cuda/paths.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

enum ParameterKind { kWeight, kBias, kParameterKinds };

// The backward pass of `affine`, for a thread that has the same kColumns columns in every row.
template <class Real, int kColumns, class Sum = Real>
struct AffineBackward {
  Real weight[kColumns];
  Sum sums[kParameterKinds][kColumns] = {};

  // From the output's gradient to that of the normalized input.
  TORCH_OPS_DEVICE Real operator()(int own, Real grad) const {
    return rounded_product(grad, weight[own]);
  }

  TORCH_OPS_DEVICE void accumulate(int own, Real grad, Real normal) {
    sums[kWeight][own] = fma(Sum{grad}, Sum{normal}, sums[kWeight][own]);
    sums[kBias][own] += grad;
  }
};

// Each set of parameters has `splits` of its own, and a split's number counts over all of them.
class ParameterGrads {
 public:
  ParameterGrads(const NormCall<NormBackward>& call, int splits)
      : weight_(call.args.grad_weight),
        bias_(call.args.grad_bias),
        partials_(call.workspace.data),
        width_(call.args.width),
        pitch_(pitch_for(call.args)),
        dtype_(call.args.parameter),
        splits_(splits),
        sets_(call.args.sets.count.divisor()) {}

  // How many of the `wanted` splits the workspace has room for. One needs no room.
  static int affordable_splits(const NormCall<NormBackward>& call, int wanted) {
    if (!call.args.wants_parameter_grads()) return wanted;
    const int64_t each = kParameterKinds * pitch_for(call.args) * call.args.sets.count.divisor();
    return std::clamp<int64_t>(call.workspace.size / each, 1, wanted);
  }

  static int64_t workspace_size(const NormBackward& args, int64_t splits) {
    if (splits == 1 || !args.wants_parameter_grads()) return 0;
    return splits * kParameterKinds * pitch_for(args);
  }

  TORCH_OPS_HOST_DEVICE int splits() const { return splits_; }
  int sets() const { return sets_; }
  TORCH_OPS_HOST_DEVICE int64_t width() const { return width_; }
  TORCH_OPS_HOST_DEVICE int64_t split_pitch() const { return kParameterKinds * pitch_; }
  TORCH_OPS_HOST_DEVICE void* total(int kind) const { return kind == kWeight ? weight_ : bias_; }

  template <class Real>
  TORCH_OPS_DEVICE Real* partial(int64_t split, int kind, int64_t column) const {
    return static_cast<Real*>(partials_) + (split * kParameterKinds + kind) * pitch_ + column;
  }

  template <class Real, int N>
  TORCH_OPS_DEVICE void write_totals(int set, int kind, int64_t column, Sums<Real, N> sums) const {
    dispatch_beside<Real>(dtype_, [&](auto type) {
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

  // Writes a split's partial sums for N columns. With one split, they are the totals.
  template <class Real, int N>
  TORCH_OPS_DEVICE void write(int split, int kind, int64_t column, Sums<Real, N> sums) const {
    if (splits_ == 1) return write_totals(split, kind, column, sums);
    *reinterpret_cast<Sums<Real, N>*>(partial<Real>(split, kind, column)) = sums;
    if (N == 1 && column + 1 == width_) {  // the second kernel reads whole packs
#pragma unroll 1
      while (++column < pitch_) *partial<Real>(split, kind, column) = 0;
    }
  }

  // Launches the kernel that adds the splits' sums.
  void add_partials(Stream stream) const;

 private:
  // Rounded up, so that sums can be written a pack at a time.
  static int64_t pitch_for(const NormBackward& args) {
    return round_up(args.width, kPackBytes / sizeof(float));
  }

  void *weight_, *bias_, *partials_;
  int64_t width_, pitch_;
  DType dtype_;
  int splits_, sets_;
};

}  // namespace torch_ops::cuda
