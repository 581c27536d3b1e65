// The table of single-threaded kernels that each instruction set provides, and the types of their
// arguments.
//
// Each isa_*.cpp file includes this header, switches the compiler's target, defines a few vector
// primitives, and then includes kernels.inl. Every header that these files share must be included
// here, before the target is switched. Otherwise its inline functions would be compiled for each
// instruction set, and the linker could keep a copy that the processor cannot run.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "divergence/args.h"
#include "elementwise/args.h"
#include "group_norm/args.h"
#include "norm/rotary_tables.h"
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

// The piece of a norm that one call of a kernel processes: up to kMaxRows rows of each tensor, over
// a range of columns. Within a row, the columns are adjacent in memory.
template <class Args>
struct NormTile {
  static constexpr int64_t kMaxRows = 64;

  struct Rows {
    char* first;
    int64_t pitch;  // the bytes from one row to the next
  };

  int64_t rows, first_column, columns;
  // These locate the rows' statistics in `mean` and `variance`.
  int64_t first_moments, moments_stride;
  Rows tensors[Args::kTensors];
  char* scratch;  // room for three tiles in the compute dtype; only fusions have it

  template <class T>
  T* row(int tensor, int64_t index) const {
    return reinterpret_cast<T*>(tensors[tensor].first + index * tensors[tensor].pitch);
  }
  int64_t moments_offset(int64_t index) const { return first_moments + index * moments_stride; }
};

// The steps that a kernel runs on a tile. `measure` computes each row's statistics, or its sums in
// a backward pass. `apply` uses those to write the results.
struct NormSteps {
  bool measure, apply;
};

// The two sums over a row that `add_gradient_terms` in norm/arithmetic.inl accumulates. The group
// norm uses the same type for the two sums of a channel.
using GradientSums = std::array<double, 2>;

// Buffers in the compute dtype that accumulate the gradient of each ParameterKind that the call
// has. Both pointers are null if no such gradient is wanted.
struct ParameterSums {
  void* totals;  // [kinds, width]: the kernel adds the tile's rows to these
  void* recent;  // [kinds, the tile's columns]: scratch memory for the sums of the last few rows
};

// The piece of a group norm that one call of a kernel processes: a range of channels and a range of
// pixels of one image.
struct GroupTile {
  enum { kMean, kScale, kShift, kSlope, kOffset, kConstants };

  int64_t image, first_channel, channels, first_pixel, pixels;
  // A table of shape [kConstants, channels] in the compute dtype. While a forward pass measures,
  // the row kMean holds the pivots, which are first estimates of the means.
  const void* constants;

  // Returns a function that maps a channel and a pixel of the tile to that element's address.
  template <class T>
  auto elements(const Images& tensor) const {
    return [first = tensor.at<T>(image, first_channel, first_pixel), across = tensor.channel_stride,
            along = tensor.pixel_stride](int64_t channel, int64_t pixel) {
      return first + channel * across + pixel * along;
    };
  }
};

// The largest number of elements in a piece of a SegmentTiling (see quant/static/segments.h).
constexpr int kSegmentPiece = 256;

// One task of a quantizer's reduction, in the terms of quant/static/segments.h. It reduces the
// items [first_item, end_item) of a slot, and writes one result for each segment of that slot.
struct SegmentTask {
  SegmentTiling::Slot slot;
  int64_t first_item, end_item;
  Pair<double>* results;  // [slot.width]
};

// The piece of an elementwise op that one call of a kernel processes. Within a row, the columns are
// adjacent in memory. The rows of an absent tensor are null.
struct ElementwiseTile {
  struct Rows {
    char* first;
    int64_t pitch;  // the bytes from one row to the next
  };

  int64_t rows, columns;
  Rows tensors[ActAndMulBackward::kTensors];  // no other op has as many

  template <class T>
  T* row(int tensor, int64_t index) const {
    return reinterpret_cast<T*>(tensors[tensor].first + index * tensors[tensor].pitch);
  }
};

struct Kernels {
  const char* name;
  // `moments` points to one Moments in the compute dtype for each row of the tile. The measuring
  // step writes them, and the applying step reads them. `row_sums` works in the same way.
  void (*norm_forward)(const NormForward& args, const NormTile<NormForward>& tile, NormSteps steps,
                       void* moments);
  void (*norm_backward)(const NormBackward& args, const NormTile<NormBackward>& tile,
                        NormSteps steps, GradientSums* row_sums, ParameterSums sums);
  // If `sums` is given, these two measure each channel into it, and it must start at zero. If it is
  // null, they write the result.
  void (*group_norm_forward)(const GroupNormForward& args, const GroupTile& tile,
                             GradientSums* sums);
  void (*group_norm_backward)(const GroupNormBackward& args, const GroupTile& tile,
                              GradientSums* sums);
  // These two process the elements [begin, end). `begin` must be a multiple of 8, so that it starts
  // a byte of the mask.
  void (*quant_forward)(const QuantForward& args, int64_t begin, int64_t end);
  void (*quant_backward)(const QuantBackward& args, int64_t begin, int64_t end);
  void (*quant_gradients)(const QuantGradients& args, const SegmentTiling& tiling,
                          const SegmentTask& task);
  void (*quant_range)(const Observation& args, const SegmentTiling& tiling,
                      const SegmentTask& task);
  // Processes the groups [begin, end). `scratch` must have room for one group of each tensor in
  // which a group's elements are not adjacent.
  void (*scheme_pass)(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
                      int64_t begin, int64_t end, void* scratch);
  decltype(scheme_pass) search_pass;  // the same for a scheme that searches for its scales
  void (*act_and_mul)(const ActAndMul& args, const ElementwiseTile& tile);
  void (*act_and_mul_backward)(const ActAndMulBackward& args, const ElementwiseTile& tile);
  void (*rope)(const Rope& args, const ElementwiseTile& tile);
  void (*gated_add)(const GatedAdd& args, const ElementwiseTile& tile);
  // If `sums` is given, this adds the tile's terms of the gate's gradient to it. It holds one
  // number in the compute dtype for each column.
  void (*gated_add_backward)(const GatedAddBackward& args, const ElementwiseTile& tile, void* sums);
  void (*divergence)(const Divergence& args, int64_t begin, int64_t end);  // for these rows
};

// Returns the kernels of the best instruction set that this processor has.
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

// `Vector` is the compiler's built-in vector type, which has the usual arithmetic operators.
template <class Element, int kCount>
struct VectorOf {
  typedef Element type __attribute__((vector_size(sizeof(Element) * kCount)));
};

template <class Element, int kCount>
using Vector = typename VectorOf<Element, kCount>::type;

}  // namespace torch_ops::cpu

// Functions between TORCH_OPS_BEGIN_TARGET and TORCH_OPS_END_TARGET may use the named instructions.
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
