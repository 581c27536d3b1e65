// Code that the forward and the backward image kernels share. This path normalizes over the
// channels of small NCHW images, such as 7 by 7, in which the pixels of one channel do not make
// whole packs. Each pixel is thus a row of the norm, and each channel is a column.
//
// A slab is N consecutive channels of an image, where N is the number of elements in a pack. It
// consists of exactly as many aligned packs as there are pixels. A thread takes the pack at the
// same position in every slab that it visits. Its packs therefore always hold the same N pixels,
// and each spans at most two channels.
//
// A block passes over an image several times, and each pass is called a sweep. Only the first sweep
// reads from memory, and the others find the image in the cache.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/paths.h"
#include "norm/cuda/plan.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

constexpr int kImageThreads = 512, kMostImagePixels = 256;
constexpr int kSweepBatch = 4;  // the packs of a tensor that a thread has in flight

struct ImageMap {
  int64_t images;
  int pixels, image_packs;
  // The slabs that a block covers in one step of a sweep, with one thread for each pack.
  int slabs_at_once;

  TORCH_OPS_HOST_DEVICE int busy_threads() const { return slabs_at_once * pixels; }
  int threads() const { return round_up(busy_threads(), kWarpSize); }

  // Returns nullopt unless every tensor is contiguous NCHW, with images of a size that suits this
  // path. `n` is the number of elements in a pack.
  template <class Args>
  static std::optional<ImageMap> of(const NormCall<Args>& call, int n) {
    constexpr int kMostChannels = 4096, kLeastElements = 8192;
    const auto& [rows, columns] = call.layout;
    const int64_t pixels = rows.size(0), channels = call.args.width;
    const bool suits = pixels > n && pixels <= kMostImagePixels && pixels % n != 0 &&
                       channels % n == 0 && channels <= kMostChannels &&
                       pixels * channels >= kLeastElements;
    if (!suits || rows.rank() > 2 || !rows.has_step(call.layout.kMoments, 1)) return std::nullopt;
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      const bool is_dense = columns.has_step(tensor, pixels) && rows.strides(0)[tensor] == 1 &&
                            (rows.rank() == 1 || rows.strides(1)[tensor] == pixels * channels) &&
                            is_pack_aligned(call.args.tensors[tensor].data);
      if (call.args.tensors[tensor] && !is_dense) return std::nullopt;
    }
    return ImageMap{call.args.rows / pixels, int(pixels), int(pixels * channels / n),
                    int(smaller(kImageThreads / pixels, channels / n))};
  }
};

// The static shared memory of both kernels. `add_up` reduces `shares` to `of_slabs`, and those to
// `results`. Only the backward pass uses `of_packs`.
template <int N>
struct ImageShared {
  union {
    // The padding spreads the shares of one pixel over the banks.
    Sums<float, 2> shares[N][kImageThreads + 2];
    Sums<float, 4> of_packs[kSweepBatch * kImageThreads];
  };
  Sums<float, 2> of_slabs[kImageThreads];
  Sums<float, 4> results[kMostImagePixels];
};

// Locates a thread's packs in an image, and the pixels and channels of their elements.
template <int N>
class SlabPlace {
 public:
  TORCH_OPS_DEVICE explicit SlabPlace(const ImageMap& map)
      : map_(map),
        slab_(threadIdx.x / map.pixels),
        place_(threadIdx.x - slab_ * map.pixels),
        channel_(threadIdx.x * N / map.pixels),
        in_first_((channel_ + 1) * map.pixels - threadIdx.x * N),
        steps_(is_busy() ? (map.image_packs - threadIdx.x - 1) / map.busy_threads() + 1 : 0) {}

  // Returns whether element `i` of the thread's packs is in the first of a pack's two channels.
  TORCH_OPS_DEVICE bool is_in_first(int i) const { return i < in_first_; }
  TORCH_OPS_DEVICE int pixel(int i) const {
    return (is_in_first(i) ? map_.pixels : 0) - in_first_ + i;
  }

  // Returns the index, within the image, of the thread's pack in one step of a sweep.
  TORCH_OPS_DEVICE int pack(int step) const { return step * map_.busy_threads() + threadIdx.x; }
  TORCH_OPS_DEVICE bool has(int step) const { return step < steps_; }
  TORCH_OPS_DEVICE int first_channel(int step) const {
    return step * map_.slabs_at_once * N + channel_;
  }

  // Calls `body(first)` for each batch of kSweepBatch steps, where `first` is the batch's first
  // step. All threads make the same calls, so `body` may contain barriers.
  template <class Body>
  TORCH_OPS_DEVICE void sweep(Body body) const {
#pragma unroll 1
    for (int first = 0; first * map_.busy_threads() < map_.image_packs; first += kSweepBatch)
      body(first);
  }

  template <class T>
  TORCH_OPS_DEVICE T* address(const NormTensor& tensor, int64_t image, int step) const {
    return tensor.as<T>() + image * map_.image_packs * N + unsigned(pack(step) * N);
  }

  template <class T>
  TORCH_OPS_DEVICE void load(const NormTensor& tensor, int64_t image, int first,
                             Pack<T, N> (&packs)[kSweepBatch]) const {
    const T* from = in_registers(address<T>(tensor, image, first));
#pragma unroll
    for (int step = 0; step < kSweepBatch; ++step) {
      if (has(first + step))
        packs[step] = load_once<N>(from + unsigned(step * map_.busy_threads() * N));
    }
  }

  template <class T>
  TORCH_OPS_DEVICE void prefetch(const NormTensor& tensor, int64_t image) const {
    if (threadIdx.x != 0 || image >= map_.images) return;
    const auto start = reinterpret_cast<uintptr_t>(address<T>(tensor, image, 0));
    prefetch_to_l2(reinterpret_cast<const void*>(start - start % kPackBytes),
                   map_.image_packs * N * sizeof(T) / kPackBytes * kPackBytes);
  }

  // Adds up all threads' `sums` for each pixel, in a fixed order, and stores `finish(pixel, total)`
  // in `shared.results`.
  template <class Finish>
  TORCH_OPS_DEVICE void add_up(ImageShared<N>& shared, const Sums<float, 2> (&sums)[N],
                               Finish finish) const {
#pragma unroll
    for (int i = 0; i < N; ++i) shared.shares[i][threadIdx.x] = sums[i];
    __syncthreads();
    Sums<float, 2> total{};
    if (is_busy()) {
#pragma unroll
      for (unsigned plane = 0; plane < N; ++plane) {
        const unsigned element = plane * map_.pixels + place_;
        total = total + shared.shares[element % N][slab_ * map_.pixels + element / N];
      }
      shared.of_slabs[threadIdx.x] = total;
    }
    __syncthreads();
    if (slab_ == 0) {
      for (int slab = 1; slab < map_.slabs_at_once; ++slab) {
        total = total + shared.of_slabs[slab * map_.pixels + place_];
      }
      shared.results[place_] = finish(place_, total);
    }
    __syncthreads();
  }

 private:
  TORCH_OPS_DEVICE bool is_busy() const { return slab_ < map_.slabs_at_once; }

  const ImageMap& map_;
  int slab_, place_, channel_, in_first_, steps_;
};

// Returns `launch(In{}, Other{}, map)` if the tensors are images that suit this path, and otherwise
// false.
template <class Args, class Launcher>
bool dispatch_images(const NormCall<Args>& call, int other, Launcher launch) {
  bool launched = false;
  dispatch_norm(call.args, other, [&](auto in, auto type) {
    if constexpr (sizeof(in) < 8) {
      const auto map = ImageMap::of(call, kPackSize<decltype(in), decltype(type)>);
      launched = map && launch(in, type, *map);
    }
  });
  return launched;
}

}  // namespace torch_ops::cuda
