// Code that the forward and the backward streaming kernels share. The streaming path takes every
// call that the other paths decline, such as rows that are too wide to stay on the chip, and
// tensors that are contiguous in no direction.
//
// It cuts each row into parts and runs three kernels:
//   1. Measure each part of each row.
//   2. Merge the results of a row's parts. This is skipped if a row has only one part.
//   3. Read the rows again, and apply the merged result.
// Step 3 starts from the last rows, because step 1 has left those in the L2 cache.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/paths.h"
#include "norm/cuda/row.cuh"
#include "norm/cuda/streaming/plan.h"

namespace torch_ops::cuda {

template <class Real>
using StreamingTeam = Team<Real, kStreamingThreads>;

// How a kernel finds the address of a column.
enum class Access {
  kPacked,   // the rows of every tensor consist of aligned packs
  kStrided,  // each tensor has a single stride between its columns
  // The columns span several dimensions that cannot be merged, so each offset takes divisions.
  kIndexed,
};

// This function is not inlined, because its code would be repeated for every element of every
// tensor.
template <int kTensor, class Columns>
__device__ __noinline__ int64_t indexed_offset(const Columns& columns, int64_t column) {
  return columns.offsets_at(column)[kTensor];
}

// N elements that are loaded one by one. Unlike a Pack, this gives each its own register, because
// combining two 16-bit elements into one word would have to wait for both loads.
template <class T, int N>
struct Scalars {
  T elements[N];

  TORCH_OPS_DEVICE Compute<T> operator[](int i) const { return widen(elements[i]); }
};

// Loads and stores a thread's columns in one part of a row. The thread has kGroups groups of N
// columns. With Access::kPacked, a group is one pack. Otherwise the thread's columns lie blockDim.x
// apart, so that neighbouring threads access neighbouring columns.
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

  // If `has_row` is false, the thread has no columns: its loads give zeros, and it stores nothing.
  TORCH_OPS_DEVICE PartColumns(const Args& args, const NormLayout<Args>& layout, int64_t part,
                               bool has_row = true)
      : args_(args),
        layout_(layout),
        first_(part * (blockDim.x * kCount) + threadIdx.x * (kPacked ? N : 1)),
        left_(has_row ? min(args.width - first_, int64_t{INT32_MAX}) : 0) {
    asm("" : "+r"(left_));  // stops the compiler from recomputing this for each element
  }

  TORCH_OPS_DEVICE int64_t column(int own) const { return first_ + distance(own); }
  TORCH_OPS_DEVICE bool has(int own) const {
    return distance(kPacked ? own - own % N : own) < left_;
  }

  // Loads the thread's columns of a row. Columns past the end of the row read as zeros.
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

  // Loads one group of the weight or the bias. For columns past the end of the row, it reads the
  // start of the parameter instead.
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

  // Calls `use(own, address)` for each of the thread's packs, or elements, that lies inside the
  // row.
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

// The shape of a streaming launch. The grid has one block for each part of each batch of rows, and
// consecutive blocks take the parts of the same batch.
struct StreamingGrid {
  BlockShape block;
  Divider parts;

  // `columns` is the number of columns that one thread takes in a part.
  StreamingGrid(int64_t width, int columns)
      : block(plan_streaming_block(ceil_div(width, columns))),
        parts(ceil_div(width, block.lanes * columns)) {}

  template <class Kernel, class... Args>
  void run(int64_t batches, Stream stream, Kernel kernel, const Args&... args) const {
    Launch(batches * parts.divisor(), dim3(block.lanes, block.teams), stream).run(kernel, args...);
  }
};

// Locates, in the workspace, the results of step 1 (`partials`) and of step 2 (`totals`). If a row
// has only one part, the two are the same memory.
template <class Result>
struct RowResults {
  int64_t parts;
  Result *totals, *partials;  // [rows], [rows, parts]

  RowResults(void* memory, int64_t rows, int64_t parts)
      : parts(parts),
        totals(static_cast<Result*>(memory)),
        partials(totals + (parts > 1 ? rows : 0)) {}

  static int64_t count(int64_t rows, int64_t parts) { return rows * (parts > 1 ? parts + 1 : 1); }

  // Returns the sum of `term(result, part)` over the parts of `row`. The row's whole team calls
  // this.
  template <class Term>
  TORCH_OPS_DEVICE double sum(StreamingTeam<double>& team, int64_t row, bool exists,
                              Term term) const {
    Sums<double, 1> total{};
    for (int64_t part = threadIdx.x; exists && part < parts; part += blockDim.x) {
      total[0] += term(partials[row * parts + part], part);
    }
    return team.sum(total)[0];
  }

  // Launches `kernel(*this, rows, args...)` with one team for each row, unless there is only one
  // part and so nothing to merge.
  template <class Kernel, class... Args>
  void merge(int64_t rows, Stream stream, Kernel kernel, const Args&... args) const {
    if (parts == 1) return;
    const BlockShape block = plan_streaming_block(parts);
    Launch(ceil_div(rows, block.teams), dim3(block.lanes, block.teams), stream)
        .run(kernel, *this, rows, args...);
  }
};

// Returns `run(In{}, Other{}, access)`, where `access` is a std::integral_constant of the fastest
// Access that the layout allows.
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
