// The device code that the two passes of the rotated path share: where a thread's packs lie, and
// how it rotates them. head_map.h explains the couples of packs.
#pragma once

#include "norm/cuda/rotated/head_map.h"
#include "norm/cuda/row.cuh"

namespace torch_ops::cuda {

#include "elementwise/rotation.inl"

// Locates one of this thread's packs.
template <int N>
struct PackPlace {
  // The packs that the row has no use for get distinct columns past its end.
  int column;
  bool exists;
  int head;
  int entry;  // where the pack's entries start in a row of the tables, or -1 if it is not rotated

  PackPlace() = default;
  TORCH_OPS_DEVICE PackPlace(const HeadMap& map, int width, int pack) {
    const int couple = threadIdx.x + pack / 2 * blockDim.x, member = pack % 2;
    head = map.couples.quotient(couple);
    const int offset = (couple - head * map.couples.divisor()) * N;
    // The columns that need no partner are divided between the two packs of their couples.
    const bool has_partners = offset < map.half;
    const int in_head = offset + (has_partners ? member * map.half
                                  : member     ? map.head_width / 2
                                               : map.half);
    const int in_table = has_partners                       ? offset + member * map.second_entry
                         : map.order == EntryOrder::kByPair ? in_head >> 1
                                                            : in_head;
    exists = 2 * N * couple < width;
    column = exists ? head * map.head_width + in_head : (2 * couple + member) * N;
    entry = exists && in_head < map.rotated ? head * map.head_stride + in_table : -1;
  }
};

// Prefetches up to `bytes` bytes of both tables into the L2 cache, from a row's offset on.
template <class Table>
TORCH_OPS_DEVICE void prefetch_entries(const HeadMap& map, uint32_t offset, int bytes) {
  const int64_t start = uint64_t{offset} * static_cast<uint32_t>(map.table_unit * sizeof(Table));
  bytes = smaller(bytes, map.table_bytes - start) & -kPackBytes;
  if (bytes <= 0) return;
  for (const void* table : {map.cos, map.sin}) {
    const uintptr_t address = (reinterpret_cast<uintptr_t>(table) + start) & -uintptr_t{kPackBytes};
    prefetch_to_l2(reinterpret_cast<const void*>(address), bytes);
  }
}

// Holds the table entries with which a thread rotates its packs of one row. The columns that are
// not rotated keep a cosine of 1 and a sine of 0.
template <class Table, int N, int kPacks>
class Rotator {
 public:
  TORCH_OPS_DEVICE Rotator(const HeadMap& map, int width) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      entries_[pack] = PackPlace<N>(map, width, pack).entry;
      cos_[pack] = Pack<Table, N>::filled(1);
    }
  }

  // Starts to load the entries for the row that has this offset in the tables.
  TORCH_OPS_DEVICE void load(const HeadMap& map, uint32_t offset) {
    const Table* cos = in_registers(row_of(map, map.cos, offset));
    const Table* sin = in_registers(row_of(map, map.sin, offset));
    const auto load_packs = [&](auto count) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (entries_[pack] < 0) continue;
        const auto cosines = load_cached<count.value>(cos + entries_[pack]);
        const auto sines = load_cached<count.value>(sin + entries_[pack]);
#pragma unroll
        for (int word = 0; word < cosines.kWords; ++word) {
          cos_[pack].words[word] = cosines.words[word];
          sin_[pack].words[word] = sines.words[word];
        }
      }
    };
    map.order == EntryOrder::kByPair ? load_packs(std::integral_constant<int, N / 2>{})
                                     : load_packs(std::integral_constant<int, N>{});
  }

  // Rotates the thread's columns of a row in place. The backward pass sets kTransposed.
  template <bool kTransposed>
  TORCH_OPS_DEVICE void rotate(const HeadMap& map, float (&values)[kPacks][N]) const {
    const auto turn = [&](int a, int b, Rotation<float> rotation) {
      if (kTransposed) rotation = rotation.transposed();
      const float first = values[a / N][a % N], second = values[b / N][b % N];
      values[a / N][a % N] = rotation.first(first, second);
      values[b / N][b % N] = rotation.second(first, second);
    };
    const auto by_column = [&](int a, int b) {
      turn(a, b, {cos_[a / N][a % N], sin_[a / N][a % N], cos_[b / N][b % N], sin_[b / N][b % N]});
    };
    if (map.half > 0) {
#pragma unroll
      for (int own = 0; own < kPacks * N; ++own) {
        if (own / N % 2 == 0) by_column(own, own + N);
      }
    } else if (map.order == EntryOrder::kByColumn) {
#pragma unroll
      for (int own = 0; own < kPacks * N; own += 2) by_column(own, own + 1);
    } else if (map.order == EntryOrder::kByPair) {
#pragma unroll
      for (int own = 0; own < kPacks * N; own += 2) {
        const float cos = cos_[own / N][own % N / 2], sin = sin_[own / N][own % N / 2];
        turn(own, own + 1, {cos, sin, cos, sin});
      }
    } else {
#pragma unroll
      for (int own = 0; own < kPacks * N; own += 2) {
        const int pack = own / N, i = own % N;
        const float cos = map.cos_is_odd ? cos_[pack][i + 1] : cos_[pack][i];
        const float sin = map.sin_is_odd ? sin_[pack][i + 1] : sin_[pack][i];
        turn(own, own + 1, {cos, sin, cos, sin});
      }
    }
  }

 private:
  TORCH_OPS_DEVICE static const Table* row_of(const HeadMap& map, const void* table,
                                              uint32_t offset) {
    return static_cast<const Table*>(table) +
           uint64_t{offset} * static_cast<uint32_t>(map.table_unit);
  }

  int entries_[kPacks];
  Pack<Table, N> cos_[kPacks], sin_[kPacks] = {};
};

}  // namespace torch_ops::cuda
