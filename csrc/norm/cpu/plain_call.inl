// The CPU's fusions wrap the plain kernels of kernels.inl. They keep a tile in scratch memory,
// which stays in the cache, and hand that to the plain kernel in place of one of its tensors.

// A copy of the arguments for a plain kernel, in which tensors can be left out or replaced.
template <class Args, class Real>
struct PlainCall {
  Args args;
  NormTile<Args> tile;

  void leave_out(int tensor) { args.tensors[tensor] = {}; }

  char* scratch_tile(int index) const {
    return tile.scratch + index * tile.rows * tile.columns * sizeof(Real);
  }

  // Replaces a tensor by the tile of scratch memory that has this index.
  void use_scratch(int tensor, int index) {
    tile.tensors[tensor] = {scratch_tile(index), tile.columns * int64_t{sizeof(Real)}};
    args.tensors[tensor] = {tile.scratch, sizeof(Real) == 8 ? DType::kFloat64 : DType::kFloat32};
  }

  Real* scratch(int tensor, int64_t row) const { return tile.template row<Real>(tensor, row); }
};
