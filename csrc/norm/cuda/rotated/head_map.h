// The host's side of the rotated path, which runs an RMS norm with RoPE. It
// decides whether the path can take a call, and describes the call's heads and tables.
//
// A thread holds its packs in couples. If the pairs of the rotation lie half a head apart, the two
// packs of a couple hold the two members of the same pairs, so no thread needs another's elements.
// The rows are visited in the order of the result's memory, in which the heads of a token are
// usually neighbours. Most loads from the tables therefore find their entries in the L1 cache.
#pragma once

#include "core/cuda/pack.cuh"
#include "elementwise/cuda/pack_layout.h"
#include "norm/cuda/paths.h"
#include "norm/rotary_tables.h"

namespace torch_ops::cuda {

// How the entries for the columns of a pack lie in a table.
enum class EntryOrder {
  kByColumn,  // each column has an entry, and these are adjacent
  kByPair,    // each pair of neighbouring columns has an entry, and these are adjacent
  kSpaced,    // each such pair has an entry, and these lie two elements apart
};

// Everything that the kernels need to know about the heads and the tables of a call.
struct HeadMap {
  // `rows` maps a row's number to these offsets. The first two count packs, and the last counts
  // units of `table_unit` entries. A row can be as short as one head, so the map has to be cheap.
  enum { kInput, kGradOutput, kMoments, kTables, kOffsets };
  using Rows = PackLayout<kOffsets, 3>;

  Rows rows;
  int table_unit;
  SmallDivider couples;  // the couples of packs in a head
  int head_width, rotated;
  int half;          // the distance between the members of a pair, or 0 if they are neighbours
  int second_entry;  // the distance between their table entries, unless they are neighbours
  int head_stride;   // in the tables
  EntryOrder order;
  // With kSpaced, a table may start one element after an aligned pack. Its pointer here is then
  // that of the pack, and its flag is set.
  const void *cos, *sin;
  bool cos_is_odd, sin_is_odd;
  // The bytes of a table from its first entry to its last, for all rows and for a single one.
  int64_t table_bytes, row_table_bytes;
  int entry_bytes;
  int64_t grad_gap;  // the elements between the heads of a row of the output's gradient

  // Returns the bytes of a table that so many consecutive rows read, or 0 if they lie too far apart
  // to be worth a prefetch.
  int table_bytes_for(uint32_t count) const {
    constexpr int kMostBytes = 32 << 10;
    const int64_t bytes = bytes_before(std::min(count, rows.count()) - 1) + row_table_bytes;
    return bytes <= kMostBytes ? bytes : 0;
  }

  // Returns nullopt unless the call consists of whole, aligned couples of packs of `size` elements,
  // and its result is dense. The two tables must have the same strides.
  template <class Args>
  static std::optional<HeadMap> of(const NormCall<Args>& call, int size) {
    const RotaryTables& tables = *call.args.tables;
    const int64_t half = tables.interleaved ? 0 : tables.rotated / 2, stride = tables.cos.stride;
    const bool is_shared_by_neighbours = tables.per_pair && tables.interleaved;
    const std::optional<int64_t> gap = gap_of_packed(call, size);
    if (!gap || call.args.width > INT16_MAX ||
        !call.layout.rows.has_step(Args::kFirstWritten, call.args.width) ||
        tables.head_width % (2 * size) != 0 || tables.rotated % size != 0 || half % size != 0)
      return std::nullopt;
    if (stride != tables.sin.stride || tables.cos.head_stride != tables.sin.head_stride ||
        tables.cos.head_stride > INT32_MAX / call.args.width ||
        (stride != 1 && (stride != 2 || !is_shared_by_neighbours)))
      return std::nullopt;

    const EntryOrder order = !is_shared_by_neighbours ? EntryOrder::kByColumn
                             : stride == 1            ? EntryOrder::kByPair
                                                      : EntryOrder::kSpaced;
    const int bytes = element_bytes(tables.dtype);
    const int unit = std::min(order == EntryOrder::kByPair ? size / 2 : size, kPackBytes / bytes);
    const std::optional<Rows> rows = rows_of(call, size, unit);
    if (!rows || tables.cos.head_stride % unit != 0) return std::nullopt;

    HeadMap map{*rows, unit, SmallDivider(tables.head_width / (2 * size))};
    map.head_width = tables.head_width;
    map.rotated = tables.rotated;
    map.half = half;
    map.second_entry = tables.per_pair ? 0 : half;
    map.head_stride = tables.cos.head_stride;
    map.order = order;
    map.grad_gap = *gap;
    map.entry_bytes = bytes;
    const int64_t heads = call.args.width / tables.head_width;
    const int64_t entries = tables.per_pair ? tables.rotated / 2 : tables.rotated;
    map.row_table_bytes = ((heads - 1) * map.head_stride + entries * stride) * bytes;
    map.table_bytes = map.bytes_before(rows->count() - 1) + map.row_table_bytes;
    const auto place = [&](const void* data, const void*& start, bool& is_odd) {
      is_odd = order == EntryOrder::kSpaced && reinterpret_cast<uintptr_t>(data) / bytes % 2 != 0;
      start = static_cast<const char*>(data) - is_odd * bytes;
      return reinterpret_cast<uintptr_t>(start) % (unit * bytes) == 0;
    };
    if (!place(tables.cos.data, map.cos, map.cos_is_odd) ||
        !place(tables.sin.data, map.sin, map.sin_is_odd))
      return std::nullopt;
    return map;
  }

 private:
  int64_t bytes_before(uint32_t row) const {
    return int64_t{rows.offsets_at(row)[kTables]} * table_unit * entry_bytes;
  }

  // Returns `grad_gap`, or nullopt unless all tensors consist of whole, aligned packs. Attention
  // may hand back a gradient in which each head has its own block of memory, so that one may have
  // gaps.
  template <class Args>
  static std::optional<int64_t> gap_of_packed(const NormCall<Args>& call, int size) {
    if (call.are_all_packed(size)) return 0;
    if constexpr (std::is_same_v<Args, NormBackward>) {
      constexpr int kGrad = Args::kGradOutput;
      const auto& columns = call.layout.columns;
      if (call.is_packed(Args::kInput, size) && call.is_packed(Args::kGradInput, size) &&
          call.has_aligned_parameters() && is_pack_aligned(call.args.tensors[kGrad].data) &&
          call.layout.rows.has_multiples_of(kGrad, size) && columns.rank() == 2 &&
          columns.strides(0)[kGrad] == 1 && columns.has_multiples_of(kGrad, size, 1))
        return columns.strides(1)[kGrad] - columns.size(0);
    }
    return std::nullopt;
  }

  template <class Args>
  static std::optional<Rows> rows_of(const NormCall<Args>& call, int size, int table_unit) {
    Rows rows({size, size, 1, table_unit});
    for (int dim = 0; dim < call.layout.rows.rank(); ++dim) {
      const auto& strides = call.layout.rows.strides(dim);
      if (strides[Args::kCos] != strides[Args::kSin]) return std::nullopt;
      const int64_t of_grad =
          std::is_same_v<Args, NormBackward> ? strides[NormBackward::kGradOutput] : 0;
      rows.add_outer(
          call.layout.rows.size(dim),
          {strides[Args::kInput], of_grad, strides[call.layout.kMoments], strides[Args::kCos]});
    }
    return rows.fits() ? std::optional(rows) : std::nullopt;
  }
};

// Finds the kernel for a call, and returns `launch(In{}, Other{}, Table{}, size, map)`, or false if
// there is none. `other` names the output or its gradient, and `size` is the constant size of a
// pack.
//
// Only the types that models use have kernels. There is no float64, and neither `other` nor the
// tables may be narrower than the tensors before them. Heads that do not consist of whole couples
// of 16-byte packs get packs of half that size.
template <class Args, class Launcher>
bool dispatch_rotated(const NormCall<Args>& call, int other, Launcher launch) {
  return dispatch_norm(call.args, other, [&](auto in, auto type) {
    using In = decltype(in);
    using Other = decltype(type);
    if constexpr (sizeof(In) <= sizeof(Other) && sizeof(In) < 8) {
      const auto with_table = [&](auto table) {
        const auto with_size = [&](auto size) {
          const auto map = HeadMap::of(call, size.value);
          return map && launch(in, type, table, size, *map);
        };
        if constexpr (kPackSize<Other> == 8) {
          if (with_size(std::integral_constant<int, 8>{})) return true;
        }
        return with_size(std::integral_constant<int, 4>{});
      };
      if (call.args.tables->dtype == DType::kFloat32) return with_table(float{});
      if constexpr (sizeof(Other) == 2) return with_table(In{});
    }
    return false;
  });
}

}  // namespace torch_ops::cuda
