// The two ways in which the threads of an elementwise kernel walk through its tensors.
//
// A walk gives each thread a *place*, which is N elements of every tensor. `PackWalk` is the fast
// one, and moves them as one pack. `ElementWalk` moves them one at a time, and serves all other
// layouts and dtypes. A kernel is written once, with the walk as a template argument.
#pragma once

#include <algorithm>

#include "core/cuda/math.cuh"
#include "core/cuda/pack.cuh"
#include "core/cuda/runtime.cuh"
#include "elementwise/cuda/pack_layout.h"

namespace torch_ops::cuda {

constexpr int kElementwiseThreads = 256;

// Returns `wanted`, or the number of blocks that an SM has room for if that is smaller.
constexpr int resident_blocks(int wanted) {
#if __CUDA_ARCH__ == 750
  return smaller(wanted, 1024 / kElementwiseThreads);
#else
  return smaller(wanted, 1536 / kElementwiseThreads);
#endif
}

// N elements of a dtype that is only known at run time. They are held as they were loaded, and
// converted when they are used, so that no load has to wait for the one before it.
template <class Real, int N>
class AnyElements {
 public:
  // Loads the first `count` of the elements that lie `step` apart. The others are zero.
  TORCH_OPS_DEVICE AnyElements(const ElementwiseTensor& tensor, int64_t offset, int64_t step,
                               int count)
      : dtype_(tensor.dtype) {
    using Narrow = std::conditional_t<sizeof(Real) == 4, uint16_t, uint32_t>;
    const auto load = [&](const auto* address) {
#pragma unroll
      for (int i = 0; i < N; ++i, address += step) {
        if (i < count) bits_[i] = *address;
      }
    };
    is_narrow() ? load(tensor.as<Narrow>() + offset) : load(tensor.as<Bits<Real>>() + offset);
  }
  AnyElements() = default;

  TORCH_OPS_DEVICE Real operator[](int i) const {
    if (!is_narrow()) return bits_as<Real>(bits_[i]);
    if constexpr (sizeof(Real) == 8) return __uint_as_float(bits_[i]);
    const uint16_t bits = bits_[i];
    return dtype_ == DType::kFloat16 ? widen(Half{bits}) : widen(BFloat16{bits});
  }

 private:
  TORCH_OPS_DEVICE bool is_narrow() const {
    return dtype_ != (sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64);
  }

  Bits<Real> bits_[N] = {};
  DType dtype_;
};

template <class Real>
TORCH_OPS_DEVICE void store_element(const ElementwiseTensor& tensor, int64_t offset, Real value) {
  if (tensor.dtype == DType::kFloat32) {
    tensor.as<float>()[offset] = value;
  } else if constexpr (sizeof(Real) == 8) {
    tensor.as<double>()[offset] = value;
  } else {
    tensor.as<uint16_t>()[offset] = tensor.dtype == DType::kFloat16
                                        ? narrow_pair<Half>(value, 0)
                                        : narrow_pair<BFloat16>(value, 0);
  }
}

TORCH_OPS_DEVICE void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Says which elements of the innermost dimension a place has. That dimension of `size` elements is
// cut into equal pieces, and the place has the same position in each piece.
struct Spacing {
  int64_t size;
  Divider piece;
};

template <class Args, int kSize>
class PackWalk {
 public:
  static constexpr int N = kSize;
  using Real = float;
  using Index = uint32_t;
  using Place = SmallOffsets<Args::kTensors>;
  template <class T>
  using Loaded = Pack<T, N>;

  // A layout of further dimensions, along which a thread can move its place.
  struct Path : PackLayout<Args::kTensors, 2> {
    explicit Path(const typename Args::Dims& dims)
        : PackLayout<Args::kTensors, 2>(all_equal_to<Args::kTensors>(N)) {
      for (int dim = 0; dim < dims.rank(); ++dim)
        this->add_outer(dims.size(dim), dims.strides(dim));
    }
    TORCH_OPS_DEVICE Place move(const Place& place, Index index) const {
      return this->offsets_at(index, place);
    }
  };

  explicit PackWalk(const Args& args) : layout_(all_equal_to<Args::kTensors>(N)) {
    const auto& dims = args.layout;
    has_packs_ = dims.size(0) % N == 0;
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      const ElementwiseTensor& own = tensors_[tensor] = args.tensors[tensor];
      has_packs_ &= !own || (dims.strides(0)[tensor] == 1 && starts_a_pack(own, N));
    }
    if (!has_packs_) return;
    layout_.add_outer(dims.size(0) / N, all_equal_to<Args::kTensors>(N));
    for (int dim = 1; dim < dims.rank(); ++dim)
      layout_.add_outer(dims.size(dim), dims.strides(dim));
  }

  // Returns whether the tensors consist of aligned packs. If not, the walk must not be used.
  bool fits() const { return has_packs_ && layout_.fits(); }
  Spacing spacing() const { return {N, Divider(1)}; }

  TORCH_OPS_HOST_DEVICE Index places() const { return layout_.count(); }
  TORCH_OPS_DEVICE Place place(Index index) const { return layout_.offsets_at(index); }
  TORCH_OPS_DEVICE bool has(int tensor) const { return bool(tensors_[tensor]); }

  template <class T>
  TORCH_OPS_DEVICE void prefetch(int tensor, const Place& place) const {
    prefetch_line_to_l2(address<T>(tensor, place));
  }

  template <class T>
  TORCH_OPS_DEVICE Loaded<T> load(int tensor, const Place& place) const {
    return load_once<N>(address<T>(tensor, place));
  }

  // Loads from a tensor that many threads read, such as a gate. It has the type T or float32.
  template <class T>
  TORCH_OPS_DEVICE Pack<float, N> load_shared(int tensor, const Place& place) const {
    if (sizeof(T) == 4 || tensors_[tensor].dtype == DType::kFloat32) {
      return load_cached<N>(address<float>(tensor, place));
    }
    const Pack<T, N> pack = load_cached<N>(address<T>(tensor, place));
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = pack[i];
    return Pack<float, N>::of(values);
  }

  template <class T>
  TORCH_OPS_DEVICE void store(int tensor, const Place& place, const Real (&values)[N],
                              bool is_wanted = true) const {
    cuda::store(address<T>(tensor, place), Pack<T, N>::of(values), is_wanted && has(tensor));
  }

 private:
  template <class T>
  TORCH_OPS_DEVICE T* address(int tensor, const Place& place) const {
    return tensors_[tensor].template as<T>() + uint64_t{place[tensor]} * N;
  }

  ElementwiseTensor tensors_[Args::kTensors];
  PackLayout<Args::kTensors, 4> layout_;
  bool has_packs_;
};

// The elements of a place lie a quarter of the innermost dimension apart. A thread thus finds four
// elements with one set of divisions, and neighbouring threads still move neighbouring elements.
// This walk ignores the types that a kernel names, and goes by each tensor's dtype.
template <class Args, class ComputeType>
class ElementWalk {
 public:
  static constexpr int N = 4;
  using Real = ComputeType;
  using Index = int64_t;
  struct Place {
    typename Args::Strides offsets;
    int count;  // the number of its elements that exist
  };
  template <class T>
  using Loaded = AnyElements<Real, N>;

  struct Path {
    explicit Path(const typename Args::Dims& dims) : dims(dims) {}
    TORCH_OPS_DEVICE Place move(Place place, Index index) const {
      place.offsets.advance(1, dims.run_within(index).offsets);
      return place;
    }
    typename Args::Dims dims;
  };

  explicit ElementWalk(const Args& args)
      : spacing_{args.layout.size(0), Divider(ceil_div(args.layout.size(0), N))},
        places_(args.count / spacing_.size * spacing_.piece.divisor()),
        inner_strides_(args.layout.strides(0)) {
    std::copy_n(args.tensors, Args::kTensors, tensors_);
    for (int dim = 1; dim < args.layout.rank(); ++dim) {
      outer_.add_outer(args.layout.size(dim), args.layout.strides(dim));
    }
  }

  Spacing spacing() const { return spacing_; }

  TORCH_OPS_HOST_DEVICE Index places() const { return places_; }
  TORCH_OPS_DEVICE bool has(int tensor) const { return bool(tensors_[tensor]); }

  TORCH_OPS_DEVICE Place place(Index index) const {
    const auto [outer, first] = spacing_.piece.divide(index);
    Place place{outer_.run_within(outer).offsets, 0};
    place.offsets.advance(first, inner_strides_);
#pragma unroll
    for (int i = 0; i < N; ++i) place.count += first + i * spacing_.piece.divisor() < spacing_.size;
    return place;
  }

  template <class T>
  TORCH_OPS_DEVICE void prefetch(int, const Place&) const {}

  template <class T>
  TORCH_OPS_DEVICE Loaded<T> load(int tensor, const Place& place) const {
    return {tensors_[tensor], place.offsets[tensor], step(tensor), place.count};
  }

  template <class T>
  TORCH_OPS_DEVICE Loaded<T> load_shared(int tensor, const Place& place) const {
    return load<T>(tensor, place);
  }

  template <class T>
  TORCH_OPS_DEVICE void store(int tensor, const Place& place, const Real (&values)[N],
                              bool is_wanted = true) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (is_wanted && i < place.count && has(tensor)) {
        store_element(tensors_[tensor], place.offsets[tensor] + i * step(tensor), values[i]);
      }
    }
  }

 private:
  TORCH_OPS_DEVICE int64_t step(int tensor) const {
    return spacing_.piece.divisor() * inner_strides_[tensor];
  }

  ElementwiseTensor tensors_[Args::kTensors];
  Spacing spacing_;
  Index places_;
  typename Args::Strides inner_strides_;
  typename Args::Dims outer_;
};

// The blocks of a kernel in which each thread has one index.
struct Grid {
  static constexpr int kBlocksPerSm = 2048 / kElementwiseThreads;  // the most that can run at once

  // A backward pass starts at the end of its tensors, which the previous kernel has left in the L2
  // cache.
  Grid(int64_t indices, bool from_end, Stream stream)
      : blocks(ceil_div(indices, kElementwiseThreads)),
        first_wave(kBlocksPerSm * device_facts(stream.device).sm_count),
        from_end(from_end) {}

  template <class Index>
  TORCH_OPS_DEVICE Index own_index() const {
    return Index{from_end ? blocks - 1 - blockIdx.x : blockIdx.x} * blockDim.x + threadIdx.x;
  }

  // These blocks may start before the previous kernel has ended, and prefetch while they wait.
  TORCH_OPS_DEVICE bool starts_early() const { return blockIdx.x < first_wave; }

  template <class Kernel, class... Args>
  void run(Stream stream, Kernel kernel, const Args&... args) const {
    Launch(blocks, kElementwiseThreads, stream).run(kernel, *this, args...);
  }

  unsigned blocks, first_wave;
  bool from_end;
};

// Calls `body(place)` with this thread's place, if it has one. `prefetch(place)` must prefetch what
// the body reads.
template <class Walk, class Prefetch, class Body>
TORCH_OPS_DEVICE void with_own_place(const Grid& grid, const Walk& walk, Prefetch prefetch,
                                     Body body) {
  const auto index = grid.own_index<typename Walk::Index>();
  if (index >= walk.places()) return;
  const typename Walk::Place place = walk.place(index);
  if (grid.starts_early()) prefetch(place);
  pdl_wait();
  pdl_launch_dependents();
  body(place);
}

// Calls `body(first, second)` with values of the two types, which are float or one 16-bit type.
template <class Body>
bool dispatch_pair(DType first, DType second, Body body) {
  const auto with_narrow = [&](auto narrow) {
    if (first == second) return body(narrow, narrow);
    return first == DType::kFloat32 ? body(float{}, narrow) : body(narrow, float{});
  };
  if (first == DType::kFloat16 || second == DType::kFloat16) return with_narrow(Half{});
  if (first == DType::kBFloat16 || second == DType::kBFloat16) return with_narrow(BFloat16{});
  return body(float{}, float{});
}

template <class A, class B>
using Narrower = std::conditional_t<sizeof(A) <= sizeof(B), A, B>;
template <class A, class B>
using Wider = std::conditional_t<sizeof(A) <= sizeof(B), B, A>;

// Runs a call on a kernel for packs if it can, and otherwise on the general one. The two tensors
// `first` and `second` decide the types of the kernel for packs, and `try_packs` returns whether it
// has launched it. `run_elements` gets a value of the compute type.
template <class Args, class TryPacks, class RunElements>
void choose_kernel(const Args& args, int first, int second, TryPacks try_packs,
                   RunElements run_elements) {
  if (args.dtype == DType::kFloat64) return run_elements(double{});
  const DType a = args.tensors[first].dtype, b = args.tensors[second].dtype;
  // A kernel for float32 alone cannot read a 16-bit gate or table.
  const bool has_kernel = a == args.dtype || b == args.dtype;
  if (!has_kernel || !dispatch_pair(a, b, try_packs)) run_elements(float{});
}

}  // namespace torch_ops::cuda
