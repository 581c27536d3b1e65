// The CPU kernels of the RMS norm with RoPE. They run the plain norm's kernel and the kernel of the
// elementwise `rope` on each tile, with scratch memory between the two.

// Copies the table rows of some heads to `memory`, so that the entries of each row are adjacent.
// If all the heads share one row, it is copied once.
template <class T>
ElementwiseTile::Rows gather_table(ElementwiseTile::Rows table, int64_t heads, int64_t entries,
                                   int64_t stride, char* memory) {
  for (int64_t head = 0; head < (table.pitch == 0 ? 1 : heads); ++head) {
    const T* from = reinterpret_cast<const T*>(table.first + head * table.pitch);
    T* to = reinterpret_cast<T*>(memory) + head * entries;
    for (int64_t i = 0; i < entries; ++i) to[i] = from[i * stride];
  }
  return {memory, table.pitch == 0 ? 0 : entries * int64_t{sizeof(T)}};
}

// Rotates the entry `tensor` of one call's tile into that of the other. Tables with gaps between
// their entries are gathered in the second and the third tile of scratch memory.
template <class Args, class Real>
void rotate_tile(const PlainCall<Args, Real>& source, const PlainCall<Args, Real>& target,
                 int tensor, bool transposed) {
  const RotaryTables& tables = *source.args.tables;
  const NormTile<Args>& tile = source.tile;
  const DType from = source.args.tensors[tensor].dtype, to = target.args.tensors[tensor].dtype;
  Rope rotation;
  rotation.tensors[Rope::kInput].dtype = from;
  rotation.tensors[Rope::kCos].dtype = rotation.tensors[Rope::kSin].dtype = tables.dtype;
  rotation.tensors[Rope::kOutput].dtype = to;
  rotation.dtype = is_16_bit_float(from) ? from : is_16_bit_float(to) ? to : tables.dtype;
  rotation.rotated = tables.rotated;
  rotation.interleaved = tables.interleaved;
  rotation.per_pair = tables.per_pair;
  rotation.transposed = transposed;

  // Each call of `rope` takes the heads of one row, or all the rows if each is a single head.
  const bool rows_are_heads = tile.columns == tables.head_width;
  ElementwiseTile heads{rows_are_heads ? tile.rows : tile.columns / tables.head_width,
                        tables.head_width};
  for (int64_t row = 0; row < (rows_are_heads ? 1 : tile.rows); ++row) {
    const auto rows_of = [&](const NormTile<Args>& of, int entry, DType dtype,
                             int64_t head_stride) {
      return ElementwiseTile::Rows{
          of.template row<char>(entry, row),
          rows_are_heads ? of.tensors[entry].pitch : head_stride * element_bytes(dtype)};
    };
    const auto table_rows = [&](const RotaryTables::Table& table, int entry, int scratch_index) {
      const ElementwiseTile::Rows rows = rows_of(tile, entry, tables.dtype, table.head_stride);
      if (table.stride == 1) return rows;
      return dispatch_beside<Real>(tables.dtype, [&](auto type) {
        return gather_table<decltype(type)>(rows, heads.rows, rotation.table_width(), table.stride,
                                            source.scratch_tile(scratch_index));
      });
    };
    heads.tensors[Rope::kInput] = rows_of(tile, tensor, from, tables.head_width);
    heads.tensors[Rope::kCos] = table_rows(tables.cos, Args::kCos, 1);
    heads.tensors[Rope::kSin] = table_rows(tables.sin, Args::kSin, 2);
    heads.tensors[Rope::kOutput] = rows_of(target.tile, tensor, to, tables.head_width);
    rope(rotation, heads);
  }
}

template <class Real>
void rotated_forward(const NormForward& args, const NormTile<NormForward>& tile, NormSteps steps,
                     void* moments) {
  PlainCall<NormForward, Real> call{args, tile};
  call.use_scratch(NormForward::kOutput, 0);
  plain_forward(call.args, call.tile, steps, moments);
  rotate_tile(call, {args, tile}, NormForward::kOutput, false);
}

template <class Real>
void rotated_backward(const NormBackward& args, const NormTile<NormBackward>& tile, NormSteps steps,
                      GradientSums* row_sums, ParameterSums sums) {
  PlainCall<NormBackward, Real> call{args, tile};
  call.use_scratch(NormBackward::kGradOutput, 0);
  rotate_tile({args, tile}, call, NormBackward::kGradOutput, true);
  plain_backward(call.args, call.tile, steps, row_sums, sums);
}
