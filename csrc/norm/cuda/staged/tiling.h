// Host code that lays out a block's tile of each tensor in shared memory, for the staged path.
// tensor.cuh has the device code that moves the tiles.
//
// A tile has one row for each team, and spans the block's columns. It is copied as lines, which are
// the stretches of it that are contiguous in global memory. In shared memory, each line starts at
// the same offset within a 16-byte pack as it does in global memory. So the copy can move whole
// aligned packs whatever the width and the alignment are. An element's address in shared memory is
// still a linear function of its row.
#pragma once

#include <algorithm>

#include "norm/cuda/paths.h"
#include "norm/cuda/plan.h"

namespace torch_ops::cuda {

// Says what the lines of a tensor's tile are.
enum class Lines {
  kNone,     // the tensor is absent, or is written straight from registers
  kWhole,    // the tile is a single line, because its rows follow each other without a gap
  kRows,     // each row is a line: its elements are adjacent, or have a stride of 0
  kColumns,  // each column is a line: its elements are adjacent
};

// Divides a block into `count` groups of `size` threads. A thread finds its group without a
// division, as `thread * reciprocal >> kShift`.
struct ThreadGroups {
  static constexpr int kShift = 20;
  int size, count, reciprocal;

  static ThreadGroups of(int size, int threads) {
    size = std::min(size, threads);
    return {size, threads / size, static_cast<int>(ceil_div(1 << kShift, size))};
  }
};

// Describes how one tensor is staged. Strides apply to global memory, and the offset and the
// pitches apply to shared memory. All are in bytes.
struct Staging {
  char *data, *end;
  int64_t row_stride, column_stride, block_stride;
  Lines lines;
  int element_bytes;
  int offset;  // where the tile starts
  // The distances between two rows, between two columns within a pack, and between two packs.
  int row_pitch, column_pitch, pack_pitch;
  ThreadGroups groups;  // each group of threads copies one line at a time
};

// Describes all the `count` tiles of a call. The kernel receives it as an argument.
template <class Args>
struct Tiling {
  // `tiles` has two entries after those of the tensors. One is the offset of a tile's moments. The
  // other is the index of its first row within the innermost dimension of the rows. That dimension
  // has `inner_rows` rows, and a tile never crosses its end.
  static constexpr int kMoments = Args::kTensors, kInnerRow = Args::kTensors + 1;
  static constexpr int kMaxDims = 4;

  int64_t count, inner_rows, moments_stride;
  int block_width;
  // The shared memory for the tiles that are read, and for those that are written. A tensor's
  // `Staging::offset` counts from the start of its own part.
  int read_bytes, written_bytes;
  // Maps a tile's number to its offsets. Those of the tensors are in bytes.
  Layout<Args::kTensors + 2, kMaxDims> tiles;
  Staging tensors[Args::kTensors];
};

// Builds a Tiling in two steps: `needs` informs the planner, and `tile` applies the chosen plan.
template <class Args>
class Tiler {
 public:
  Tiler(const NormCall<Args>& call, int pack_size) : call_(call), pack_size_(pack_size) {}

  // Returns nullopt if the call cannot be staged, for example because some tensor is contiguous
  // neither along its rows nor along its columns.
  std::optional<StagingNeeds> needs() const {
    const auto& rows = call_.layout.rows;
    if (call_.layout.columns.rank() > 1 || rows.rank() > Tiling<Args>::kMaxDims)
      return std::nullopt;
    if (!call_.has_aligned_parameters()) return std::nullopt;
    StagingNeeds needs{0, 0, 0, false, rows.size(0)};
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      if (!is_staged(tensor)) continue;
      const int bytes = element_bytes(call_.args.tensors[tensor].dtype);
      (is_written(tensor) ? needs.written_bytes : needs.read_bytes) += bytes;
      if (column_stride(tensor) <= 1) continue;
      if (rows.strides(0)[tensor] != 1) return std::nullopt;
      const int least = needs.column_element_bytes;
      needs.column_element_bytes = least ? std::min(least, bytes) : bytes;
      needs.writes_columns |= is_written(tensor);
    }
    return needs;
  }

  // Lays out the tiles. The blocks of a cluster start `block_width` columns apart, and `columns` is
  // the largest number of columns that any of them takes.
  Tiling<Args> tile(BlockShape block, int block_width, int columns) const {
    const auto& rows = call_.layout.rows;
    Tiling<Args> tiling;
    tiling.inner_rows = rows.size(0);
    const int64_t inner_tiles = ceil_div(tiling.inner_rows, block.teams);
    tiling.count = call_.args.rows / tiling.inner_rows * inner_tiles;
    tiling.moments_stride = rows.strides(0)[tiling.kMoments];
    tiling.block_width = block_width;
    for (int dim = 0; dim < rows.rank(); ++dim) {
      const int step = dim == 0 ? block.teams : 1;
      Offsets<Args::kTensors + 2> strides;
      for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
        strides[tensor] =
            step * rows.strides(dim)[tensor] * element_bytes(call_.args.tensors[tensor].dtype);
      }
      strides[tiling.kMoments] = step * rows.strides(dim)[tiling.kMoments];
      strides[tiling.kInnerRow] = dim == 0 ? step : 0;
      tiling.tiles.add_outer(dim == 0 ? inner_tiles : rows.size(dim), strides);
    }

    const auto last_row = rows.offsets_at(call_.args.rows - 1);
    tiling.read_bytes = tiling.written_bytes = 0;
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      const NormTensor& source = call_.args.tensors[tensor];
      const int bytes = element_bytes(source.dtype);
      Staging& staging = tiling.tensors[tensor];
      staging = {
          source.template as<char>(),
          source.template as<char>() +
              (last_row[tensor] + (call_.args.width - 1) * column_stride(tensor) + 1) * bytes,
          rows.strides(0)[tensor] * bytes,
          column_stride(tensor) * bytes,
          column_stride(tensor) * bytes * block_width,
          Lines::kNone,
          bytes};
      if (!is_staged(tensor)) continue;
      int& used = is_written(tensor) ? tiling.written_bytes : tiling.read_bytes;
      staging.offset = used;
      const int extent = column_stride(tensor) > 1
                             ? lay_out_columns(staging, tensor, block, columns)
                             : lay_out_rows(staging, block, columns);
      used += round_up(extent + kSlackBytes, kBankBytes);
    }
    return tiling;
  }

 private:
  static constexpr int kBankBytes = 128;  // one word in each of the 32 banks of shared memory
  // Extra room after a tile. Its first line may start in the middle of a pack, and reads may go
  // past the end of its last line.
  static constexpr int kSlackBytes = 3 * kPackBytes;

  static bool is_written(int tensor) { return tensor >= Args::kFirstWritten; }

  bool is_staged(int tensor) const {
    return call_.args.tensors[tensor] &&
           !(is_written(tensor) && call_.is_packed(tensor, pack_size_));
  }

  int64_t column_stride(int tensor) const { return call_.layout.columns.strides(0)[tensor]; }

  // Returns the smallest pitch that is at least `least` and equals `stride` modulo `unit`.
  static int pitch_like(int64_t stride, int least, int unit = kPackBytes) {
    return least + ((stride - least) & (unit - 1));
  }

  // These two functions fill in the lines and the pitches, and return the size of the tile in
  // bytes.
  int lay_out_rows(Staging& staging, BlockShape block, int columns) const {
    staging.column_pitch = staging.column_stride;
    staging.pack_pitch = pack_size_ * staging.column_pitch;
    const int line_bytes = (columns - 1) * staging.column_pitch + staging.element_bytes;
    if (columns >= call_.args.width &&
        staging.row_stride == call_.args.width * staging.column_pitch &&
        staging.column_pitch != 0) {
      staging.lines = Lines::kWhole;
      staging.row_pitch = staging.row_stride;
    } else {
      staging.lines = Lines::kRows;
      staging.row_pitch = pitch_like(staging.row_stride, line_bytes + kPackBytes - 1);
      staging.groups =
          ThreadGroups::of(std::max(block.lanes, kBankBytes / kPackBytes), block.threads());
    }
    return block.teams * staging.row_pitch;
  }

  int lay_out_columns(Staging& staging, int tensor, BlockShape block, int columns) const {
    const int line_bytes = block.teams * staging.element_bytes;
    const bool aligned =
        is_pack_aligned(staging.data) && line_bytes % kPackBytes == 0 &&
        staging.column_stride % kPackBytes == 0 &&
        call_.layout.rows.has_multiples_of(tensor, kPackBytes / staging.element_bytes, 1);
    staging.lines = Lines::kColumns;
    staging.row_pitch = staging.element_bytes;
    staging.column_pitch =
        aligned ? line_bytes : pitch_like(staging.column_stride, line_bytes + kPackBytes - 1);
    staging.groups = ThreadGroups::of(ceil_div(line_bytes, kPackBytes) + !aligned, block.threads());

    // The lanes of a warp read the same column of neighbouring packs. The packs are therefore
    // padded to start in different banks.
    const int pack_bytes = pack_size_ * staging.column_pitch;
    const int warp_rows = std::max(1, kWarpSize / block.lanes);
    const int spread = std::clamp(warp_rows * staging.element_bytes, kPackBytes, kBankBytes);
    staging.pack_pitch = pitch_like(spread + pack_bytes % kPackBytes, pack_bytes, 2 * spread);
    return ceil_div(columns, pack_size_) * staging.pack_pitch;
  }

  const NormCall<Args>& call_;
  int pack_size_;
};

}  // namespace torch_ops::cuda
