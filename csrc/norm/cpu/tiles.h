// Cuts a norm's tensors into tiles with contiguous rows, which is the only layout that the CPU
// kernels handle. If a tensor's rows are not contiguous, each tile of it is copied to or from a
// buffer that is small enough to stay in the cache.
#pragma once

#include <memory>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// The tensors that a step reads and those that it writes, as masks with one bit for each tensor.
struct TensorUse {
  unsigned read, written;
};

template <class Args>
class TileIterator {
 public:
  static constexpr int64_t kMaxRows = NormTile<Args>::kMaxRows;

  TileIterator(const Args& args, const NormLayout<Args>& layout, TensorUse use)
      : args_(args), layout_(layout), use_(use) {}

  // Calls `visit(tile, first_row)` for tiles of the given columns, which together cover `rows`.
  template <class Visit>
  void for_each(Range rows, Range columns, Visit visit) {
    constexpr int64_t kBufferElements = 1 << 16;
    // If the columns of a tensor are contiguous, a tile with fewer rows than this would use only a
    // small part of each cache line.
    constexpr int64_t kLeastRows = 8;
    const int64_t most_rows =
        std::min(rows.size(), std::clamp(kBufferElements / columns.size(), kLeastRows, kMaxRows));
    const auto& row_strides = layout_.rows.strides(0);
    for (int64_t row = rows.begin; row < rows.end;) {
      const auto run = layout_.rows.run_at(row);
      NormTile<Args> tile{std::min({run.length, rows.end - row, most_rows}), columns.begin,
                          columns.size(), run.offsets[layout_.kMoments],
                          row_strides[layout_.kMoments]};
      for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
        if (!is_in(use_.read | use_.written, tensor)) continue;
        const int bytes = element_bytes(args_.tensors[tensor].dtype);
        if (is_buffered(tensor)) {
          // The pitch is an odd number of cache lines, so that the rows do not all fall into one
          // cache set.
          const int64_t pitch = round_up(columns.size() * bytes, 2 * kLineBytes) + kLineBytes;
          tile.tensors[tensor] = {buffer(tensor, most_rows * pitch), pitch};
          if (is_in(use_.read, tensor)) move<true>(tile, tensor, run.offsets[tensor]);
        } else {
          char* data = args_.tensors[tensor].template as<char>();
          tile.tensors[tensor] = {data + (run.offsets[tensor] + columns.begin) * bytes,
                                  row_strides[tensor] * bytes};
        }
      }
      if (args_.tables) locate_tables(tile, run.offsets);
      if (args_.is_fused()) {
        const int bytes = element_bytes(compute_dtype(args_.tensors[Args::kInput].dtype));
        tile.scratch = buffer(kScratch, kScratchTiles * most_rows * columns.size() * bytes);
      }
      visit(tile, row);
      for (int tensor = Args::kFirstWritten; tensor < Args::kTensors; ++tensor) {
        if (is_in(use_.written, tensor) && is_buffered(tensor))
          move<false>(tile, tensor, run.offsets[tensor]);
      }
      row += tile.rows;
    }
  }

 private:
  static constexpr int64_t kLineBytes = 64;
  static constexpr int kScratch = Args::kTensors, kScratchTiles = 3;

  bool is_in(unsigned tensors, int tensor) const {
    return args_.tensors[tensor] && tensors >> tensor & 1;
  }
  bool is_buffered(int tensor) const { return !layout_.columns.has_step(tensor, 1); }

  // Points the tile's entries for the rotary tables at the table rows that its rows use.
  void locate_tables(NormTile<Args>& tile, const Offsets<Args::kTensors + 1>& offsets) const {
    const int bytes = element_bytes(args_.tables->dtype);
    for (int entry : {Args::kCos, Args::kSin}) {
      const void* data = (entry == Args::kCos ? args_.tables->cos : args_.tables->sin).data;
      tile.tensors[entry] = {static_cast<char*>(const_cast<void*>(data)) + offsets[entry] * bytes,
                             layout_.rows.strides(0)[entry] * bytes};
    }
  }

  char* buffer(int tensor, int64_t bytes) {
    if (capacities_[tensor] < bytes) {
      buffers_[tensor].reset(new char[bytes]);
      capacities_[tensor] = bytes;
    }
    return buffers_[tensor].get();
  }

  // Copies a tile from the tensor to its buffer if kGathers is true, and otherwise back.
  template <bool kGathers>
  void move(const NormTile<Args>& tile, int tensor, int64_t offset) const {
    dispatch_floating(args_.tensors[tensor].dtype, [&](auto type) {
      using T = decltype(type);
      const int64_t row_stride = layout_.rows.strides(0)[tensor];
      const int64_t column_stride = layout_.columns.strides(0)[tensor];
      // Copy 16 columns of every row at a time, which is one cache line of floats. That uses the
      // cache well whether the tensor is contiguous along its rows or along its columns.
      for (int64_t column = 0; column < tile.columns;) {
        const auto run = layout_.columns.run_at(tile.first_column + column);
        const int64_t count =
            std::min<int64_t>({run.length, tile.columns - column, kLineBytes / 4});
        T* strided = args_.tensors[tensor].template as<T>() + offset + run.offsets[tensor];
        for (int64_t row = 0; row < tile.rows; ++row, strided += row_stride) {
          T* buffered = tile.template row<T>(tensor, row) + column;
          for (int64_t i = 0; i < count; ++i) {
            kGathers ? buffered[i] = strided[i * column_stride]
                     : strided[i * column_stride] = buffered[i];
          }
        }
        column += count;
      }
    });
  }

  const Args& args_;
  const NormLayout<Args>& layout_;
  TensorUse use_;
  std::unique_ptr<char[]> buffers_[kScratch + 1];
  int64_t capacities_[kScratch + 1] = {};
};

}  // namespace torch_ops::cpu
