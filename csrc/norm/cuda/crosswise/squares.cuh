// Code that the forward and the backward crosswise kernels share. This path takes tensors whose
// columns are contiguous instead of their rows, as in a norm over the channels of NCHW or over a
// transposed matrix. Other tensors of the same call may have contiguous rows.
//
// A thread holds squares of N rows by N columns, where N is the number of elements in a pack. It
// can load or store a square as N packs in either direction, and transposes it in registers. The
// terms are:
//   band      N consecutive rows. threadIdx.x selects one, and a block's bands make up its tile.
//   patch     A thread's squares in one band, which together have kCrosswiseColumns columns.
//   sharers   The threads along y, which together cover all the columns of a band.
//   shares    The partial sums that one sharer contributes to a row.
#pragma once

#include "core/cuda/runtime.cuh"
#include "norm/cuda/crosswise/plan.h"
#include "norm/cuda/paths.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

// Describes how a tensor's squares lie in memory. The strides are in elements.
struct Squares {
  bool transposed;        // whether a pack runs along a column instead of along a row
  int64_t pack_stride;    // between the packs of a square
  int64_t square_stride;  // between the squares of two neighbouring sharers
};

template <class Args>
struct CrosswiseMap {
  static constexpr int kMoments = Args::kTensors;

  int64_t bands;  // the number of bands in the whole tensor
  int64_t moments_stride;
  int sharers;    // the threads along y that have columns
  int row_lanes;  // the threads that add up one row's shares
  Squares tensors[Args::kTensors];
  Layout<Args::kTensors + 1, 4> offsets;  // maps a band's number to its offsets

  // Returns nullopt unless every tensor consists of aligned squares of n by n elements.
  static std::optional<CrosswiseMap> of(const NormCall<Args>& call, int n,
                                        const CrosswisePlan& plan) {
    const auto& rows = call.layout.rows;
    if (call.layout.columns.rank() > 1 || rows.size(0) % n != 0) return std::nullopt;
    CrosswiseMap map{call.args.rows / n, rows.strides(0)[kMoments],
                     static_cast<int>(call.args.width / kCrosswiseColumns), plan.row_lanes};
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      const int64_t row_stride = rows.strides(0)[tensor];
      const int64_t column_stride = call.layout.columns.strides(0)[tensor];
      if (call.is_packed(tensor, n)) {
        map.tensors[tensor] = {false, row_stride, n};
      } else if (row_stride == 1 && column_stride % n == 0 && rows.has_multiples_of(tensor, n, 1) &&
                 is_pack_aligned(call.args.tensors[tensor].data)) {
        map.tensors[tensor] = {true, column_stride, n * column_stride};
      } else {
        return std::nullopt;
      }
    }
    for (int dim = 0; dim < rows.rank(); ++dim) {
      Offsets<Args::kTensors + 1> strides{};
      strides.advance(dim == 0 ? n : 1, rows.strides(dim));
      if (!map.offsets.add_outer(rows.size(dim) / (dim == 0 ? n : 1), strides)) return std::nullopt;
    }
    return map;
  }
};

// A thread's N rows by kCrosswiseColumns columns of one tensor.
template <class T, int N>
struct Patch {
  static constexpr int kSquares = kCrosswiseColumns / N;
  Pack<T, N> packs[kSquares][N] = {};

  // `at` and `set_row` expect each pack to run along a row, as it does after a load and `orient`.
  TORCH_OPS_DEVICE Compute<T> at(int row, int column) const {
    return packs[column / N][row][column % N];
  }

  TORCH_OPS_DEVICE void set_row(int row, const Compute<T>* values) {
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      packs[square][row] = Pack<T, N>::of(values + square * N);
    }
  }

  TORCH_OPS_DEVICE void forget_widened() {
#pragma unroll
    for (int pack = 0; pack < kSquares * N; ++pack) {
      packs[pack / N][pack % N].template forget_widened<false>();
    }
  }

  // Transposes each square if the tensor is transposed. After a load, this makes each pack run
  // along a row. Before a store, it restores the tensor's own direction.
  TORCH_OPS_DEVICE void orient(const Squares& squares) {
    if (!squares.transposed) return;
    const Patch old = *this;
#pragma unroll
    for (int pack = 0; pack < kSquares * N; ++pack) {
      const Pack<T, N>(&square)[N] = old.packs[pack / N];
      const int line = pack % N;
#pragma unroll
      for (int word = 0; word < Pack<T, N>::kWords; ++word) {
        packs[pack / N][line].words[word] =
            sizeof(T) == 4 ? square[word].words[line]
                           : __byte_perm(square[2 * word % N].words[line / 2],
                                         square[(2 * word + 1) % N].words[line / 2],
                                         line % 2 ? 0x7632 : 0x5410);
      }
    }
  }
};

// Locates, loads and stores a thread's patch in one tile.
template <class Args, int N>
class CrosswisePlace {
 public:
  TORCH_OPS_DEVICE CrosswisePlace(const Args& args, const CrosswiseMap<Args>& map, int64_t tile)
      : args_(args),
        map_(map),
        band_(tile * blockDim.x + threadIdx.x),
        offsets_(map.offsets.offsets_at(band_)) {}

  TORCH_OPS_DEVICE bool has_rows() const { return band_ < map_.bands; }
  TORCH_OPS_DEVICE bool has_patch() const { return has_rows() && threadIdx.y < map_.sharers; }

  TORCH_OPS_DEVICE int64_t moments_offset(int row) const {
    return offsets_[map_.kMoments] + row * map_.moments_stride;
  }

  template <class T>
  TORCH_OPS_DEVICE Patch<T, N> load(int tensor) const {
    Patch<T, N> patch;
    if (has_patch()) {
      for_each_pack(tensor, patch,
                    [](T* address, Pack<T, N>& pack) { pack = load_once<N>(address); });
    }
    return patch;
  }

  template <class T>
  TORCH_OPS_DEVICE void store(int tensor, Patch<T, N> patch) const {
    if (!has_patch()) return;
    patch.orient(map_.tensors[tensor]);
    for_each_pack(tensor, patch, [](T* address, Pack<T, N>& pack) {
      cuda::store<Caching::kPastL1>(address, pack);
    });
  }

 private:
  template <class T, class Use>
  TORCH_OPS_DEVICE void for_each_pack(int tensor, Patch<T, N>& patch, Use use) const {
    const Squares& squares = map_.tensors[tensor];
    T* rows = args_.tensors[tensor].template as<T>() + offsets_[tensor];
#pragma unroll
    for (int square = 0; square < patch.kSquares; ++square) {
      T* address = rows + (square * map_.sharers + threadIdx.y) * squares.square_stride;
#pragma unroll
      for (int line = 0; line < N; ++line, address = in_registers(address + squares.pack_stride)) {
        use(address, patch.packs[square][line]);
      }
    }
  }

  const Args& args_;
  const CrosswiseMap<Args>& map_;
  int64_t band_;
  Offsets<Args::kTensors + 1> offsets_;
};

// Returns the column at which one of the thread's squares starts. A thread that has no columns gets
// those of the last sharer, so that its loads of the parameters stay in bounds.
template <int N>
TORCH_OPS_DEVICE int square_column(int square, int sharers) {
  return (square * sharers + min(static_cast<int>(threadIdx.y), sharers - 1)) * N;
}

// Reduces over the sharers of each row, through shared memory. In `share`, each thread stores
// `kShares` numbers for each of its N rows. In `combine`, a few lanes for each row reduce them to
// one Result. All the row's threads then read that with `result`.
template <int N, int kShares>
class RowExchange {
  static constexpr int kGroup = 4;  // floats in a pack

 public:
  using Result = Sums<float, kGroup>;

  TORCH_OPS_DEVICE RowExchange() : memory_(shared_memory()) {}

  // Calls `measure(row, shares)` for each of the thread's rows. It must add to the kShares numbers
  // in `shares`, which start at zero.
  template <class Measure>
  TORCH_OPS_DEVICE void share(Measure measure) const {
#pragma unroll
    for (int first = 0; first < N; first += kGroup) {
      float shares[kGroup][kShares] = {};
#pragma unroll
      for (int row = 0; row < kGroup; ++row) measure(first + row, shares[row]);
#pragma unroll
      for (int kind = 0; kind < kShares; ++kind) {
        in_shared<float4>(share_address(kind, threadIdx.y, threadIdx.x * N + first)) = {
            shares[0][kind], shares[1][kind], shares[2][kind], shares[3][kind]};
      }
    }
  }

  // Calls `combine(sum)` for each row, which must return the row's Result. It can call `sum(term)`
  // to add up `term(share)` over the row's sharers, where `share(kind)` reads one of a sharer's
  // numbers.
  template <class Combine>
  TORCH_OPS_DEVICE void combine(int sharers, int row_lanes, Combine combine) const {
    __syncthreads();
    const int thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread & (row_lanes - 1);
    const int rows = blockDim.x * N, shift = __ffs(row_lanes) - 1;
    // The loop contains shuffles, so all lanes of a warp must run the same iterations.
#pragma unroll 1
    for (int turn = thread & -kWarpSize; turn >> shift < rows; turn += blockDim.x * blockDim.y) {
      const unsigned wanted = (turn + thread % kWarpSize) >> shift, row = min(wanted, rows - 1);
      const Result result = combine([&](auto term) {
        const auto term_of = [&](int sharer) {
          return term([&](int kind) { return in_shared<float>(share_address(kind, sharer, row)); });
        };
        decltype(term_of(0)) total{};
#pragma unroll 2
        for (int sharer = lane; sharer < sharers; sharer += row_lanes)
          total = total + term_of(sharer);
        return sum_lanes<kWarpSize>(total, row_lanes);
      });
      if (lane == 0 && wanted == row) in_shared<Result>(result_address(row / N, row % N)) = result;
    }
    __syncthreads();
  }

  TORCH_OPS_DEVICE Result result(int row) const {
    return in_shared<Result>(result_address(threadIdx.x, row));
  }

 private:
  TORCH_OPS_DEVICE uint32_t result_address(int band, int row) const {
    return memory_ + exchange_results_bytes(band, N) + row * sizeof(Result);
  }

  TORCH_OPS_DEVICE uint32_t share_address(int kind, int sharer, int row) const {
    return memory_ + exchange_results_bytes(blockDim.x, N) +
           (kind * blockDim.y + sharer) * exchange_pitch(blockDim.x, N) + row * sizeof(float);
  }

  uint32_t memory_;
};

// Returns `launch(In{}, Other{}, pack_size)` if the call may suit this path, and otherwise false.
// It only does if in some tensor the elements of a row are not adjacent.
template <class Args, class Launcher>
bool dispatch_crosswise(const NormCall<Args>& call, int other, Launcher launch) {
  const auto& strides = call.layout.columns.strides(0).values;
  if (*std::max_element(strides, strides + Args::kTensors) <= 1) return false;
  if (call.args.width % kCrosswiseColumns != 0 || !call.has_aligned_parameters()) return false;
  bool launched = false;
  dispatch_norm(call.args, other, [&](auto in, auto type) {
    constexpr int N = kPackSize<decltype(in), decltype(type)>;
    if constexpr (N == 8) launched = launch(in, type, std::integral_constant<int, 8>{});
    // 16-bit tensors fall back to packs of four elements if packs of eight do not fit their layout,
    // as with images of 14 by 14 pixels.
    if constexpr (N >= 4) launched = launched || launch(in, type, std::integral_constant<int, 4>{});
  });
  return launched;
}

}  // namespace torch_ops::cuda
