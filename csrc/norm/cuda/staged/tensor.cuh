// The device code that moves a tile between global memory, shared memory and registers. tiling.h
// describes how a tile is laid out, and what its lines are.
#pragma once

#include "core/cuda/async_copy.cuh"
#include "norm/cuda/row.cuh"
#include "norm/cuda/staged/tiling.h"

namespace torch_ops::cuda {

// Writes a pack of 16-bit elements to an address in shared memory that need not be aligned to a
// word. It uses 32-bit stores wherever it can.
template <class T, int N>
TORCH_OPS_DEVICE void write_unaligned(uint32_t address, const Pack<T, N>& pack) {
  constexpr int kWords = Pack<T, N>::kWords;
  const uint32_t odd_bytes = address % 4;
  if (odd_bytes) {
    in_shared<T>(address) = pack.element(0);
    in_shared<T>(address + 2 * (N - 1)) = pack.element(N - 1);
  } else {
    in_shared<uint32_t>(address) = pack.words[0];
  }
#pragma unroll
  for (int i = 1; i < kWords; ++i) {
    in_shared<uint32_t>(address - odd_bytes + 4 * i) =
        __funnelshift_l(pack.words[i - 1], pack.words[i], odd_bytes * 8);
  }
}

// The block's tile of one tensor. `fetch` and `flush` move it between global and shared memory, and
// all threads of the block take part. The reads and writes then move a thread's own packs, of N
// columns each, in its team's row. The caller must put a barrier between `fetch` and the reads, and
// another between the writes and `flush`.
template <int N>
class StagedTensor {
 public:
  TORCH_OPS_DEVICE StagedTensor(const Staging& staging, int64_t offset, int rows,
                                BlockColumns columns, uint32_t memory)
      : staging_(staging),
        global_(staging.data + offset + blockIdx.y * staging.block_stride),
        shared_(memory + staging.offset + phase(global_)),
        rows_(rows),
        columns_(columns.count) {}

  // Starts to copy the tile to shared memory. The tensor's `lines` must not be Lines::kNone. The
  // copy moves whole aligned packs, so it may include bytes just before and after each line.
  TORCH_OPS_DEVICE void fetch() const {
    for_each_line([&](uint32_t shared, char* global, int bytes, int rank, int ranks) {
      // The tensor may end inside the line's last pack.
      const int safe_bytes = min(staging_.end - global - (kPackBytes - 1), int64_t{bytes});
      int at = rank * kPackBytes - phase(global);
#pragma unroll 1
      for (; at < safe_bytes; at += ranks * kPackBytes) copy_async<uint4>(shared + at, global + at);
      if (at < bytes) copy_now<uint4>(shared + at, global + at, bytes - at);
    });
  }

  // Copies the tile to global memory. The aligned middle of each line moves as packs, and its two
  // ends move 16 bits at a time.
  TORCH_OPS_DEVICE void flush() const {
    for_each_line([](uint32_t shared, char* global, int bytes, int rank, int ranks) {
      const int head = min(bytes, -phase(global) & (kPackBytes - 1));
      const int body = (bytes - head) & -kPackBytes;
#pragma unroll 1
      for (int at = head + rank * kPackBytes; at < head + body; at += ranks * kPackBytes) {
        const uint4 words = in_shared<uint4>(shared + at);
        store<Caching::kPastL1>(reinterpret_cast<float*>(global + at),
                                Pack<float, 4>{words.x, words.y, words.z, words.w});
      }
#pragma unroll 1
      for (int edge = rank * 2; edge < bytes - body; edge += ranks * 2) {
        const int at = edge < head ? edge : edge + body;
        *reinterpret_cast<uint16_t*>(global + at) = in_shared<uint16_t>(shared + at);
      }
    });
  }

  // Reads this thread's packs from shared memory, and calls `use(pack, elements)` on each. It stops
  // at the first pack that starts `left` or more columns after the thread's first column.
  template <class T, int kPacks, class Use>
  TORCH_OPS_DEVICE void read(int left, Use use) const {
    const uint32_t first = own_address(), step = blockDim.x * staging_.pack_pitch;
    const auto read_each = [&](auto read_pack) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (pack_distance<N>(pack) >= left) break;
        use(pack, read_pack(pack * step));
      }
    };
    if (staging_.column_pitch == sizeof(T)) {
      const uint32_t skipped = first % sizeof(uint2);
      return read_each([&](uint32_t distance) {
        return PackWindow<T, N>::at(&in_shared<uint2>(first - skipped + distance)).pack(skipped);
      });
    }
    read_each([&](uint32_t distance) {
      T elements[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        elements[i] = in_shared<T>(first + distance + i * staging_.column_pitch);
      }
      return Pack<T, N>::of_elements(elements);
    });
  }

  struct Writer {
    const Staging& staging;
    char* global;
    uint32_t shared;

    // Writes the first `count` elements of one of this thread's packs, where count > 0. They go to
    // shared memory, or straight to global memory if the tensor is not staged.
    template <class T>
    TORCH_OPS_DEVICE void operator()(int pack, Pack<T, N> elements, int count = N) const {
      if (staging.lines == Lines::kNone) {
        return store<Caching::kPastL1>(reinterpret_cast<T*>(global) + pack_column<N>(pack),
                                       elements);
      }
      if (sizeof(T) == 2 && staging.column_pitch == sizeof(T) && count >= N) {
        return write_unaligned(shared + pack_distance<N>(pack) * sizeof(T), elements);
      }
      const uint32_t address = shared + pack * blockDim.x * staging.pack_pitch;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) in_shared<T>(address + i * staging.column_pitch) = elements.element(i);
      }
    }
  };

  TORCH_OPS_DEVICE Writer writer() const {
    // The empty asm statement makes the compiler keep this address in a register.
    uint32_t shared = own_address();
    asm("" : "+r"(shared));
    return {staging_, global_ + threadIdx.y * staging_.row_stride, shared};
  }

  // These two access element `index` of the pack that starts at `column` in this team's row.
  template <class T>
  TORCH_OPS_DEVICE T read(unsigned column, int index) const {
    return in_shared<T>(address(column / N, index));
  }

  template <class T>
  TORCH_OPS_DEVICE void write(unsigned column, int index, T element) const {
    in_shared<T>(address(column / N, index)) = element;
  }

 private:
  // Returns how many bytes past the start of an aligned pack an address lies.
  TORCH_OPS_DEVICE static int phase(const char* address) {
    return reinterpret_cast<uintptr_t>(address) % kPackBytes;
  }

  TORCH_OPS_DEVICE uint32_t address(int pack, int index) const {
    return shared_ + threadIdx.y * staging_.row_pitch + pack * staging_.pack_pitch +
           index * staging_.column_pitch;
  }

  TORCH_OPS_DEVICE uint32_t own_address() const { return address(threadIdx.x, 0); }

  // Calls `move(shared, global, bytes, rank, ranks)` for each line that this thread helps to move.
  // `ranks` threads share that line, and this thread is number `rank` among them.
  template <class Move>
  TORCH_OPS_DEVICE void for_each_line(Move move) const {
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (staging_.lines == Lines::kWhole) {
      return move(shared_, global_, rows_ * staging_.row_pitch, thread, blockDim.x * blockDim.y);
    }
    const ThreadGroups& groups = staging_.groups;
    const unsigned group = thread * groups.reciprocal >> groups.kShift;
    if (group >= groups.count) return;

    const bool by_columns = staging_.lines == Lines::kColumns;
    const int64_t stride = by_columns ? staging_.column_stride : staging_.row_stride;
    const int pitch = by_columns ? staging_.column_pitch : staging_.row_pitch;
    const int padding = staging_.pack_pitch - N * staging_.column_pitch;
    const int lines = by_columns ? columns_ : rows_;
    const int bytes = by_columns ? rows_ * staging_.element_bytes
                                 : (columns_ - 1) * staging_.column_pitch + staging_.element_bytes;
    char* global = global_ + group * stride;
#pragma unroll 1
    for (unsigned line = group; line < lines; line += groups.count) {
      move(shared_ + line * pitch + line / N * padding, global, bytes, thread - group * groups.size,
           groups.size);
      global += groups.count * stride;
    }
  }

  const Staging& staging_;
  char* global_;
  uint32_t shared_;
  int rows_, columns_;
};

// The block's tiles of all the tensors of a call.
template <class Args, int N>
class StagedTile {
 public:
  TORCH_OPS_DEVICE StagedTile(const Tiling<Args>& tiling, int64_t index, BlockColumns columns)
      : tiling_(tiling),
        offsets_(tiling.tiles.offsets_at(index)),
        rows_(min(int64_t{blockDim.y}, tiling.inner_rows - offsets_[tiling.kInnerRow])),
        columns_(columns) {}

  TORCH_OPS_DEVICE StagedTensor<N> tensor(int tensor, uint32_t memory) const {
    return {tiling_.tensors[tensor], offsets_[tensor], rows_, columns_, memory};
  }

  TORCH_OPS_DEVICE void fetch(uint32_t memory) const {
#pragma unroll
    for (int read = 0; read < Args::kFirstWritten; ++read) {
      if (tiling_.tensors[read].lines != Lines::kNone) tensor(read, memory).fetch();
    }
  }

  // Waits at a barrier for all threads' writes, and then copies the written tiles to global memory.
  TORCH_OPS_DEVICE void flush(uint32_t memory) const {
    if (tiling_.written_bytes == 0) return;
    __syncthreads();
#pragma unroll
    for (int written = Args::kFirstWritten; written < Args::kTensors; ++written) {
      if (tiling_.tensors[written].lines != Lines::kNone) tensor(written, memory).flush();
    }
  }

  // Returns whether the tile has a row for this thread's team.
  TORCH_OPS_DEVICE bool has_row() const { return threadIdx.y < rows_; }
  TORCH_OPS_DEVICE int64_t moments_offset() const {
    return offsets_[tiling_.kMoments] + threadIdx.y * tiling_.moments_stride;
  }

 private:
  const Tiling<Args>& tiling_;
  Offsets<Args::kTensors + 2> offsets_;
  int rows_;
  BlockColumns columns_;
};

}  // namespace torch_ops::cuda
