// What the streaming kernels share. They serve rows that no cluster can hold, and layouts without
// contiguous lines, in three steps: measure each part of each row, merge a row's parts, and apply
// the result. The last step starts from the last rows, which the first left in the L2 cache.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/paths.h"
#include "norm/cuda/row.cuh"
#include "norm/cuda/streaming/plan.h"

namespace torch_ops::cuda {

template <class Real>
using StreamingTeam = Team<Real, kStreamingThreads>;

enum class Access {
  kPacked,   // every tensor's rows are aligned packs
  kStrided,  // their columns have one stride each
  kIndexed,
};

// Out of line: it would otherwise be repeated for every element of every tensor.
template <int kTensor, class Columns>
__device__ __noinline__ int64_t indexed_offset(const Columns& columns, int64_t column) {
  return columns.offsets_at(column)[kTensor];
}

// One element in each register, since packing two together would wait for both loads.
template <class T, int N>
struct Scalars {
  T elements[N];

  TORCH_OPS_DEVICE Compute<T> operator[](int i) const { return widen(elements[i]); }
};

// A thread's columns in one of the parts into which a row is cut: kGroups groups of N. A group is a
// pack, or else columns a team apart, so that those of a warp are adjacent.
template <class Args, class In, class Other, Access kAccess, int kGroups>
class PartColumns {
  static constexpr bool kPacked = kAccess == Access::kPacked;

 public:
  static constexpr int N = kPacked                                         ? kPackSize<In, Other>
                           : kAccess == Access::kStrided && sizeof(In) < 8 ? 4
                                                                           : 2;
  static constexpr int kCount = kGroups * N;
  using RowOffsets = Offsets<Args::kTensors + 1>;

  template <class T>
  struct Elements {
    std::conditional_t<kPacked, Pack<T, N>, Scalars<T, N>> groups[kGroups];

    TORCH_OPS_DEVICE Compute<T> operator[](int own) const { return groups[own / N][own % N]; }
  };

  // Without a row, the thread has no columns.
  TORCH_OPS_DEVICE PartColumns(const Args& args, const NormLayout<Args>& layout, int64_t part,
                               bool has_row = true)
      : args_(args),
        layout_(layout),
        first_(part * (blockDim.x * kCount) + threadIdx.x * (kPacked ? N : 1)),
        left_(has_row ? min(args.width - first_, int64_t{INT32_MAX}) : 0) {
    asm("" : "+r"(left_));  // or the compiler derives it anew for each element
  }

  TORCH_OPS_DEVICE int64_t column(int own) const { return first_ + distance(own); }
  TORCH_OPS_DEVICE bool has(int own) const {
    return distance(kPacked ? own - own % N : own) < left_;
  }

  // Absent columns read as zeros.
  template <class T, int kTensor>
  TORCH_OPS_DEVICE Elements<T> load(const RowOffsets& row) const {
    Elements<T> loaded{};
    for_each_address<T, kTensor>(row, [&](int own, const T* address) {
      if constexpr (kPacked) {
        loaded.groups[own / N] = load_once<N>(address);
      } else {
        loaded.groups[own / N].elements[own % N] = *address;
      }
    });
    return loaded;
  }

  template <class T, int kTensor>
  TORCH_OPS_DEVICE void store(const RowOffsets& row, const Compute<In>* values) const {
    for_each_address<T, kTensor>(row, [&](int own, T* address) {
      const auto pack = Pack<T, N>::of(values + own - own % N);
      if constexpr (kPacked) {
        cuda::store<Caching::kEvictFirst>(address, pack);
      } else {
        *address = pack.element(own % N);
      }
    });
  }

  // An absent column reads as the first of the row.
  template <class T>
  TORCH_OPS_DEVICE Pack<T, N> load_parameter(const T* data, int group) const {
    const auto address = [&](int own) { return has(own) ? data + first_ + distance(own) : data; };
    if constexpr (kPacked) {
      return load_cached<N>(address(group * N));
    } else {
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i) elements[i] = *address(group * N + i);
      return Pack<T, N>::of_elements(elements);
    }
  }

 private:
  TORCH_OPS_DEVICE static int distance(int own) {
    return kPacked ? pack_distance<N>(own / N) + own % N : own * blockDim.x;
  }

  // Of each pack or element that is present.
  template <class T, int kTensor, class Use>
  TORCH_OPS_DEVICE void for_each_address(const RowOffsets& row, Use use) const {
    constexpr int kStep = kPacked ? N : 1;
    T* data = args_.tensors[kTensor].template as<T>() + row[kTensor];
    const int64_t stride = kPacked ? 1 : layout_.columns.strides(0)[kTensor];
    T* address = data + first_ * stride;
#pragma unroll
    for (int own = 0; own < kCount; own += kStep) {
      if constexpr (kAccess == Access::kIndexed) {
        address = data + indexed_offset<kTensor>(layout_.columns, column(own));
      }
      if (has(own)) use(own, address);
      address = in_registers(address + distance(kStep) * stride);
    }
  }

  const Args& args_;
  const NormLayout<Args>& layout_;
  int64_t first_;
  int left_;
};

// A grid whose blocks cover the parts of a row, for one batch of rows after another.
struct StreamingGrid {
  BlockShape block;
  Divider parts;

  // A thread takes `columns` of each part.
  StreamingGrid(int64_t width, int columns)
      : block(plan_streaming_block(ceil_div(width, columns))),
        parts(ceil_div(width, block.lanes * columns)) {}

  template <class Kernel, class... Args>
  void run(int64_t batches, Stream stream, Kernel kernel, const Args&... args) const {
    Launch(batches * parts.divisor(), dim3(block.lanes, block.teams), stream).run(kernel, args...);
  }
};

// The result of each row's parts, and of the whole rows. With one part they are the same memory.
template <class Result>
struct RowResults {
  int64_t parts;
  Result *totals, *partials;  // [rows], [rows, parts]

  RowResults(void* memory, int64_t rows, int64_t parts)
      : parts(parts),
        totals(static_cast<Result*>(memory)),
        partials(totals + (parts > 1 ? rows : 0)) {}

  static int64_t count(int64_t rows, int64_t parts) { return rows * (parts > 1 ? parts + 1 : 1); }

  // For the team of `row`: the sum of `term(part)` over its parts.
  template <class Term>
  TORCH_OPS_DEVICE double sum(StreamingTeam<double>& team, int64_t row, bool exists,
                              Term term) const {
    Sums<double, 1> total{};
    for (int64_t part = threadIdx.x; exists && part < parts; part += blockDim.x) {
      total[0] += term(partials[row * parts + part], part);
    }
    return team.sum(total)[0];
  }

  // Launches `kernel(*this, rows, args...)` with a team for each row, if there is more than a part.
  template <class Kernel, class... Args>
  void merge(int64_t rows, Stream stream, Kernel kernel, const Args&... args) const {
    if (parts == 1) return;
    const BlockShape block = plan_streaming_block(parts);
    Launch(ceil_div(rows, block.teams), dim3(block.lanes, block.teams), stream)
        .run(kernel, *this, rows, args...);
  }
};

// Returns `run(In{}, Other{}, access)`, where the type of `access` holds its value.
template <class Args, class Run>
int64_t dispatch_streaming(const NormCall<Args>& call, int other, Run run) {
  return dispatch_norm(call.args, other, [&](auto in, auto type) {
    if (call.are_all_packed(kPackSize<decltype(in), decltype(type)>)) {
      return run(in, type, std::integral_constant<Access, Access::kPacked>{});
    } else if (call.layout.columns.rank() == 1) {
      return run(in, type, std::integral_constant<Access, Access::kStrided>{});
    }
    return run(in, type, std::integral_constant<Access, Access::kIndexed>{});
  });
}

}  // namespace torch_ops::cuda
