// Hands tiles of strided tensors to the elementwise kernels, which need the elements of a row to be
// adjacent. Any other tensor is copied through a buffer.
#pragma once

#include <vector>

#include "core/cpu/kernels.h"

namespace torch_ops::cpu {

// The strides of a matrix, in elements.
struct MatrixStrides {
  int64_t row, column;
};

template <class To, class From>
void copy_matrix(void* to, MatrixStrides to_strides, const void* from, MatrixStrides from_strides,
                 int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    To* to_row = static_cast<To*>(to) + row * to_strides.row;
    const From* from_row = static_cast<const From*>(from) + row * from_strides.row;
    for (int64_t column = 0; column < columns; ++column) {
      to_row[column * to_strides.column] = from_row[column * from_strides.column];
    }
  }
}

// Each thread needs its own object, which holds the buffers.
template <class Args>
class ElementwiseTiles {
 public:
  using Strides = typename Args::Strides;

  ElementwiseTiles(const Args& args, const Strides& row_strides, const Strides& column_strides)
      : args_(args), row_strides_(row_strides), column_strides_(column_strides) {}

  // Calls `kernel(tile)` on the tile whose first elements are at `offsets`. `widths` has the number
  // of columns of each tensor, and the first tensor's is that of the tile.
  template <class Kernel>
  void run(const Strides& offsets, int64_t rows, const Strides& widths, Kernel kernel) {
    ElementwiseTile tile{rows, widths[0], {}};
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      if (!args_.tensors[tensor]) continue;
      const int64_t pitch = row_strides_[tensor] * bytes_of(tensor);
      tile.tensors[tensor] = {address(tensor, offsets), pitch};
      if (!is_buffered(tensor)) continue;
      // A tensor that is broadcast over the rows needs only one row of buffer.
      const int64_t own_rows = pitch == 0 ? 1 : rows, width = widths[tensor];
      const int64_t row_bytes = width * (is_widened(tensor) ? sizeof(double) : bytes_of(tensor));
      std::vector<char>& buffer = buffers_[tensor];
      buffer.resize(std::max<size_t>(buffer.size(), own_rows * row_bytes));
      tile.tensors[tensor] = {buffer.data(), pitch == 0 ? 0 : row_bytes};
      if (tensor >= Args::kReads) continue;
      copier(tensor)(buffer.data(), {width, 1}, address(tensor, offsets), strides_of(tensor),
                     own_rows, width);
    }
    kernel(tile);
    for (int tensor = Args::kReads; tensor < Args::kTensors; ++tensor) {
      if (!args_.tensors[tensor] || !is_buffered(tensor)) continue;
      copier(tensor)(address(tensor, offsets), strides_of(tensor), buffers_[tensor].data(),
                     {widths[tensor], 1}, rows, widths[tensor]);
    }
  }

  // The same, where all tensors have `columns` columns.
  template <class Kernel>
  void run(const Strides& offsets, int64_t rows, int64_t columns, Kernel kernel) {
    Strides widths;
    std::fill_n(widths.values, Args::kTensors, columns);
    run(offsets, rows, widths, kernel);
  }

 private:
  int bytes_of(int tensor) const { return element_bytes(args_.tensors[tensor].dtype); }
  MatrixStrides strides_of(int tensor) const {
    return {row_strides_[tensor], column_strides_[tensor]};
  }
  char* address(int tensor, const Strides& offsets) const {
    return args_.tensors[tensor].template as<char>() + offsets[tensor] * bytes_of(tensor);
  }

  // The float64 kernels read only float64, so a float32 table or gate is converted for them.
  bool is_widened(int tensor) const {
    return args_.dtype == DType::kFloat64 && args_.tensors[tensor].dtype == DType::kFloat32;
  }
  bool is_buffered(int tensor) const { return column_strides_[tensor] != 1 || is_widened(tensor); }

  auto copier(int tensor) const {
    return is_widened(tensor)      ? copy_matrix<double, float>
           : bytes_of(tensor) == 2 ? copy_matrix<uint16_t, uint16_t>
           : bytes_of(tensor) == 4 ? copy_matrix<float, float>
                                   : copy_matrix<double, double>;
  }

  const Args& args_;
  Strides row_strides_, column_strides_;
  std::vector<char> buffers_[Args::kTensors];
};

}  // namespace torch_ops::cpu
