// The code that the group norm's CUDA kernels share. `Walk` says which elements a thread takes, and
// loads and stores them. `PartialSums` is the workspace through which the kernels pass sums.
#pragma once

#include "core/cuda/runtime.cuh"
#include "core/cuda/vec8.cuh"
#include "group_norm/args.h"
#include "group_norm/cuda/plan.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

#include "group_norm/arithmetic.inl"

static_assert(kGroupVecSize == kVecSize);

// Returns whether the tensors can be moved as packs. For that, each contiguous line of channels or
// of pixels must consist of whole, aligned vectors.
inline bool are_packed(const GroupNormProblem& args, std::initializer_list<Images> tensors) {
  return (args.channels_last ? args.channels : args.pixels) % kVecSize == 0 &&
         std::all_of(tensors.begin(), tensors.end(), [&](const Images& tensor) {
           const int64_t line = args.channels_last ? tensor.pixel_stride : tensor.channel_stride;
           return is_pack_aligned(tensor.data) && (tensor.image_stride | line) % kVecSize == 0;
         });
}

// The elements that one thread takes, as a sequence of vectors that lie `step` pixels apart. A
// vector's eight elements run along the channels or the pixels, whichever are adjacent in memory,
// and lie `spread` apart. In a pack, `spread` is 1. Otherwise it is the number of lanes, so that
// neighbouring lanes access neighbouring elements.
struct Walk {
  int64_t image, channel, pixel;  // the place of the thread's first element
  // These count the pixels and the channels from there to the end of the block's share. An idle
  // thread has no pixels left.
  int pixels_left;
  int channels_left;
  int step, spread;
  bool channels_last, is_packed;

  TORCH_OPS_DEVICE bool has(int vector) const { return vector * step < pixels_left; }

  // Returns whether element `i` of a vector exists. The vector itself must exist.
  TORCH_OPS_DEVICE bool has_element(int vector, int i) const {
    return is_packed || i * spread < (channels_last ? channels_left : pixels_left - vector * step);
  }

  template <class T>
  TORCH_OPS_DEVICE T* start(const Images& tensor, int vector) const {
    return in_registers(tensor.at<T>(image, channel, pixel + vector * step));
  }

  // Loads one vector from the address that `start` gives for it. Elements that do not exist keep
  // the values that they have in `to`.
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

  // Loads the thread's first kCount vectors. It branches on `is_packed` once, outside the loop, so
  // that all the packs are in flight together.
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

  // Stores one vector at the address that `start` gives for it.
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

// An array of shape [batch, channels, parts] in the workspace, with two sums in each entry.
template <class Sum>
struct PartialSums {
  Sums<Sum, 2>* sums;
  int64_t parts;

  // Returns the size of the array, counted in elements of the compute dtype as a workspace is.
  static int64_t size(const GroupNormProblem& args, int64_t parts) {
    const int real_bytes = element_bytes(compute_dtype(args.input.dtype));
    return round_up(args.batch * args.channels * parts * 2 * sizeof(Sum), kPackBytes) / real_bytes;
  }

  TORCH_OPS_DEVICE Sums<Sum, 2>* of(const GroupNormProblem& args, int64_t image,
                                    int64_t channel) const {
    return sums + (image * args.channels + channel) * parts;
  }
};

// These three launch the small kernels of finish.cu, which add the partial sums in a fixed order.
void finish_statistics(const GroupNormForward& args, PartialSums<double> partials, Stream stream);
template <class Real>
void finish_pulls(const GroupNormBackward& args, PartialSums<Real> partials, GroupPull<Real>* pulls,
                  Stream stream);
// `are_ready` says that the sums were complete before the previous kernel started. This kernel can
// then add them while that one is still running.
template <class Real>
void finish_parameter_grads(const GroupNormBackward& args, PartialSums<Real> partials,
                            bool are_ready, Stream stream);

// These return 0, or launch nothing and return the size of the workspace that they need.
// `try_resident` returns no value if a group does not fit in registers.
std::optional<int64_t> try_resident(const GroupNormForward& args, Workspace, Stream stream);
std::optional<int64_t> try_resident(const GroupNormBackward& args, Workspace, Stream stream);
int64_t run_streaming(const GroupNormForward& args, Workspace workspace, Stream stream);
int64_t run_streaming(const GroupNormBackward& args, Workspace workspace, Stream stream);

}  // namespace torch_ops::cuda
