// The single-threaded kernels that each instruction set provides.
//
// An isa_*.cpp file includes this header, switches the compiler's target, defines a few vector
// primitives and includes kernels.inl. Every shared header must come in here, ahead of the switch:
// the linker merges inline functions, and could keep a copy that this processor cannot run.
#pragma once

#include <algorithm>
#include <array>

#include "group_norm/args.h"
#include "quant/dynamic/args.h"
#include "quant/static/args.h"
#include "quant/static/observer.h"

#ifdef __x86_64__
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about the deliberately undefined registers in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#endif

namespace torch_ops::cpu {

// Some rows of each of a norm's tensors, over some columns that are adjacent in memory.
template <class Args>
struct NormTile {
  static constexpr int64_t kMaxRows = 64;

  struct Rows {
    char* first;
    int64_t pitch;  // in bytes
  };

  int64_t rows, first_column, columns;
  int64_t first_moments, moments_stride;
  Rows tensors[Args::kTensors];
  char* scratch;  // for a fusion: two tiles in the compute dtype

  template <class T>
  T* row(int tensor, int64_t index) const {
    return reinterpret_cast<T*>(tensors[tensor].first + index * tensors[tensor].pitch);
  }
  int64_t moments_offset(int64_t index) const { return first_moments + index * moments_stride; }
};

// `measure` computes the statistics or sums of each row of a tile. `apply` writes the outputs.
struct NormSteps {
  bool measure, apply;
};

// A row's two sums of `add_gradient_terms`.
using GradientSums = std::array<double, 2>;

// In the compute dtype, the weight's and then the bias's. Null unless a parameter wants a gradient.
struct ParameterSums {
  void* totals;  // [2, width], which a tile's rows are added to
  void* recent;  // [2, the tile's columns], of scratch memory
};

// Some channels and pixels of one image.
struct GroupTile {
  enum { kMean, kScale, kShift, kSlope, kOffset, kConstants };

  int64_t image, first_channel, channels, first_pixel, pixels;
  // [kConstants, channels] in the compute dtype. To measure a forward pass, the mean is the pivot.
  const void* constants;

  // A function from a channel and a pixel of the tile to their address.
  template <class T>
  auto elements(const Images& tensor) const {
    return [first = tensor.at<T>(image, first_channel, first_pixel), across = tensor.channel_stride,
            along = tensor.pixel_stride](int64_t channel, int64_t pixel) {
      return first + channel * across + pixel * along;
    };
  }
};

// The most elements in a piece of a SegmentTiling.
constexpr int kSegmentPiece = 256;

// Some of a slot's items, and where their result for each of its segments goes.
struct SegmentTask {
  SegmentTiling::Slot slot;
  int64_t first_item, end_item;
  Pair<double>* results;  // [slot.width]
};

struct Kernels {
  const char* name;
  // `moments` is a Moments in the compute dtype for each row.
  void (*norm_forward)(const NormForward& args, const NormTile<NormForward>& tile, NormSteps steps,
                       void* moments);
  void (*norm_backward)(const NormBackward& args, const NormTile<NormBackward>& tile,
                        NormSteps steps, GradientSums* row_sums, ParameterSums sums);
  // With `sums`, which start at zero, they measure each channel. Without, they write the result.
  void (*group_norm_forward)(const GroupNormForward& args, const GroupTile& tile,
                             GradientSums* sums);
  void (*group_norm_backward)(const GroupNormBackward& args, const GroupTile& tile,
                              GradientSums* sums);
  // Over the elements [begin, end), where `begin` starts a mask byte.
  void (*quant_forward)(const QuantForward& args, int64_t begin, int64_t end);
  void (*quant_backward)(const QuantBackward& args, int64_t begin, int64_t end);
  void (*quant_gradients)(const QuantGradients& args, const SegmentTiling& tiling,
                          const SegmentTask& task);
  void (*quant_range)(const Observation& args, const SegmentTiling& tiling,
                      const SegmentTask& task);
  // Over the groups [begin, end). `scratch` holds one group of each tensor whose members are not
  // adjacent.
  void (*scheme_pass)(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      int64_t begin, int64_t end, void* scratch);
};

// The kernels of the best instruction set that this processor has.
const Kernels& kernels();

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

template <class Element, int kCount>
struct VectorOf {
  typedef Element type __attribute__((vector_size(sizeof(Element) * kCount)));
};

template <class Element, int kCount>
using Vector = typename VectorOf<Element, kCount>::type;

}  // namespace torch_ops::cpu

#define TORCH_OPS_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TORCH_OPS_BEGIN_TARGET(features) \
  TORCH_OPS_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TORCH_OPS_END_TARGET TORCH_OPS_PRAGMA(clang attribute pop)
#else
#define TORCH_OPS_BEGIN_TARGET(features) \
  TORCH_OPS_PRAGMA(GCC push_options) TORCH_OPS_PRAGMA(GCC target(features))
#define TORCH_OPS_END_TARGET TORCH_OPS_PRAGMA(GCC pop_options)
#endif
