// The single-threaded kernels that each instruction set provides.
//
// An isa_*.cpp file includes this header, switches the compiler's target, defines a few vector
// primitives and includes kernels.inl. Every shared header must come in here, ahead of the switch:
// the linker merges inline functions, and could keep a copy that this processor cannot run.
#pragma once

#include <algorithm>
#include <array>

#include "common/norm.h"
#include "common/quant.h"

#ifdef __x86_64__
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about the deliberately undefined registers in its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#endif

namespace torch_ops::cpu {

struct Kernels {
  const char* name;
  // Over the rows [begin, end).
  void (*norm_forward)(const NormForward& args, int64_t begin, int64_t end);
  // Also adds those rows into `sums`, if given: [2, width] in the compute dtype, weight then bias.
  void (*norm_backward)(const NormBackward& args, int64_t begin, int64_t end, void* sums);
  // Over the elements [begin, end), where `begin` starts a mask byte.
  void (*quant_forward)(const QuantForward& args, int64_t begin, int64_t end);
  void (*quant_backward)(const QuantBackward& args, int64_t begin, int64_t end);
};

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
