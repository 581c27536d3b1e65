// What the group norm's kernels share: the way of a thread through its vectors, and partial sums.
#pragma once

#include "core/cuda/runtime.cuh"
#include "core/cuda/vec8.cuh"
#include "group_norm/args.h"
#include "group_norm/cuda/plan.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

#include "group_norm/arithmetic.inl"

static_assert(kGroupVecSize == kVecSize);

// Whether every line along the adjacent direction consists of whole, aligned vectors.
inline bool are_packed(const GroupNormProblem& args, std::initializer_list<Images> tensors) {
  return (args.channels_last ? args.channels : args.pixels) % kVecSize == 0 &&
         std::all_of(tensors.begin(), tensors.end(), [&](const Images& tensor) {
           const int64_t line = args.channels_last ? tensor.pixel_stride : tensor.channel_stride;
           return is_pack_aligned(tensor.data) && (tensor.image_stride | line) % kVecSize == 0;
         });
}

// A thread's vectors lie `step` pixels apart. Their elements run along the adjacent direction,
// `spread` apart: 1 in a pack, and else the lanes' number, so that these read side by side.
struct Walk {
  int64_t image, channel, pixel;  // of the first element
  int pixels_left;                // from there to the end of the block's; none for an idle thread
  int channels_left;              // likewise
  int step, spread;
  bool channels_last, is_packed;

  TORCH_OPS_DEVICE bool has(int vector) const { return vector * step < pixels_left; }

  // Of a vector that it has.
  TORCH_OPS_DEVICE bool has_element(int vector, int i) const {
    return is_packed || i * spread < (channels_last ? channels_left : pixels_left - vector * step);
  }

  template <class T>
  TORCH_OPS_DEVICE T* start(const Images& tensor, int vector) const {
    return in_registers(tensor.at<T>(image, channel, pixel + vector * step));
  }

  // `from` is the vector's `start`. An element that does not exist keeps its value in `to`.
  template <class T>
  TORCH_OPS_DEVICE void load(const T* from, int vector, Vec8<T>& to) const {
    constexpr int N = Vec8<T>::N;
    if (!has(vector)) return;
#pragma unroll
    for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
      if (is_packed) {
        to.packs[pack] = load_once<N>(from + pack * N);
        continue;
      }
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int own = pack * N + i;
        elements[i] = has_element(vector, own) ? from[own * spread] : to.packs[pack].element(i);
      }
      to.packs[pack] = Pack<T, N>::of_elements(elements);
    }
  }

  // The first vectors. With one branch around them, packs are in flight together.
  template <class T, int kCount>
  TORCH_OPS_DEVICE void load(const Images& tensor, Vec8<T> (&to)[kCount]) const {
    const T* from = start<T>(tensor, 0);
    const auto load_as = [&](bool packed) {
      Walk known = *this;
      known.is_packed = packed;
#pragma unroll
      for (int v = 0; v < kCount; ++v)
        known.load(from + v * (step * tensor.pixel_stride), v, to[v]);
    };
    is_packed ? load_as(true) : load_as(false);
  }

  // `to` is the vector's `start`.
  template <class T>
  TORCH_OPS_DEVICE void store(T* to, int vector, const Wide8<Compute<T>>& values) const {
    constexpr int N = Vec8<T>::N;
    const Vec8<T> rounded = Vec8<T>::of(values);
    if (is_packed) {
#pragma unroll
      for (int pack = 0; pack < Vec8<T>::kPacks; ++pack) {
        cuda::store(to + pack * N, rounded.packs[pack]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (has_element(vector, i)) to[i * spread] = rounded.packs[i / N].element(i % N);
    }
  }
};

// Two sums for each part of each channel of each image, in that order from the innermost.
template <class Sum>
struct PartialSums {
  Sums<Sum, 2>* sums;
  int64_t parts;

  // In numbers of the compute dtype.
  static int64_t size(const GroupNormProblem& args, int64_t parts) {
    const int real_bytes = element_bytes(compute_dtype(args.input.dtype));
    return round_up(args.batch * args.channels * parts * 2 * sizeof(Sum), kPackBytes) / real_bytes;
  }

  TORCH_OPS_DEVICE Sums<Sum, 2>* of(const GroupNormProblem& args, int64_t image,
                                    int64_t channel) const {
    return sums + (image * args.channels + channel) * parts;
  }
};

// These launch the small kernels that add partial sums, in a fixed order.
void finish_statistics(const GroupNormForward& args, PartialSums<double> partials, Stream stream);
template <class Real>
void finish_pulls(const GroupNormBackward& args, PartialSums<Real> partials, GroupPull<Real>* pulls,
                  Stream stream);
// `are_ready` says that the sums were written before the previous kernel, which it then overlaps.
template <class Real>
void finish_parameter_grads(const GroupNormBackward& args, PartialSums<Real> partials,
                            bool are_ready, Stream stream);

// These return what `launch` does. The resident kernels return nothing if a group does not fit.
std::optional<int64_t> try_resident(const GroupNormForward& args, Workspace, Stream stream);
std::optional<int64_t> try_resident(const GroupNormBackward& args, Workspace, Stream stream);
int64_t run_streaming(const GroupNormForward& args, Workspace workspace, Stream stream);
int64_t run_streaming(const GroupNormBackward& args, Workspace workspace, Stream stream);

}  // namespace torch_ops::cuda
