// The checks that the elementwise ops share, and the code that turns their operands into a layout.
#pragma once

#include "bindings/operand.h"
#include "elementwise/args.h"

namespace torch_ops::bindings {

// Returns an operand's size in dimension `dim` of a shape with `rank` dimensions. As in torch's
// broadcasting, an operand with fewer dimensions is aligned with the last ones.
inline int64_t broadcast_size(const Operand& operand, int rank, int dim) {
  const int own = dim - (rank - static_cast<int>(operand.sizes.size()));
  return own < 0 ? 1 : operand.sizes[own];
}

// Returns the stride in such a dimension, which is 0 if the operand is broadcast along it.
inline int64_t broadcast_stride(const Operand& operand, int rank, int dim) {
  if (broadcast_size(operand, rank, dim) == 1) return 0;
  return operand.strides[dim - (rank - static_cast<int>(operand.sizes.size()))];
}

// Checks that an operand broadcasts to the input's `sizes`, apart from its last `skipped`
// dimensions.
inline void check_broadcast(const Operand& operand, Sizes sizes, int skipped = 0) {
  const int rank = sizes.size();
  bool fits = operand.sizes.size() <= sizes.size();
  for (int dim = 0; fits && dim < rank - skipped; ++dim) {
    const int64_t size = broadcast_size(operand, rank, dim);
    fits = size == 1 || size == sizes[dim];
  }
  if (!fits) {
    operand.reject("of shape ", describe(operand.sizes),
                   " does not broadcast to the input's shape ", describe(sizes));
  }
}

// Checks the tables of a rotation against the input's shape and against each other. Returns the
// number of elements of a head that they rotate.
inline int64_t check_tables(const Operand& input, const Operand& cos, const Operand& sin,
                            bool per_pair) {
  for (const Operand* operand : {&input, &cos}) {
    if (operand->sizes.empty()) operand->reject("must have at least one dimension");
  }
  sin.has_shape(cos.sizes).has_dtype(cos.floating().dtype);
  check_broadcast(cos, input.sizes, 1);
  const int64_t entries = cos.sizes.back(), width = input.sizes.back();
  if (!per_pair && entries % 2 != 0) cos.reject("must have an even last dimension, got ", entries);
  if (entries > (per_pair ? width / 2 : width)) {
    cos.reject("has entries for ", per_pair ? entries : entries / 2,
               " pairs, but the input's last dimension has only ", width, " elements");
  }
  return per_pair ? 2 * entries : entries;
}

// Fills in the arguments of an elementwise kernel from its operands, which are given in the order
// of `Args::tensors`.
template <class Args>
class CheckedElementwise {
 public:
  Args args;

  // `main` has the shape of the call. Each operand must have either float32 or one other dtype,
  // which is the same for all.
  template <class... Operands>
  explicit CheckedElementwise(const Operand& main, const Operands&... operands)
      : main_(main), operands_{&operands...} {
    static_assert(sizeof...(Operands) == Args::kTensors);
    args.dtype = main.floating().dtype;
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      const Operand& operand = operands_[tensor]->floating();
      args.tensors[tensor] = {operand.data, operand.dtype};
      if (tensor >= Args::kReads) operand.has_shape(main.sizes).without_shared_elements();
      if (!operand || operand.dtype == DType::kFloat32) continue;
      if (args.dtype == DType::kFloat32 && is_16_bit_float(operand.dtype)) {
        args.dtype = operand.dtype;
      }
      operand.has_dtype(args.dtype);
    }
  }

  int rank() const { return main_.sizes.size(); }

  typename Args::Strides strides(int dim) const {
    typename Args::Strides all;
    for (int tensor = 0; tensor < Args::kTensors; ++tensor) {
      all[tensor] = broadcast_stride(*operands_[tensor], rank(), dim);
    }
    return all;
  }

  // Adds the dimensions for which `takes(dim)` holds to a layout, sorted by the strides of
  // `leader`. Returns the number of indices in them.
  template <class Takes>
  int64_t lay_out(typename Args::Dims& layout, const Operand& leader, Takes takes) const {
    for (int dim = 0; dim < rank(); ++dim) {
      if (takes(dim) && main_.sizes[dim] == 0) return 0;
    }
    const auto key = [&](int dim) { return broadcast_stride(leader, rank(), dim); };
    int dims[64], taken = 0;  // a count of 64 bits has fewer factors above 1 than this
    int64_t count = 1;
    for (int dim = rank() - 1; dim >= 0; --dim) {
      if (!takes(dim) || main_.sizes[dim] == 1) continue;
      if (__builtin_mul_overflow(count, main_.sizes[dim], &count)) main_.reject("is too large");
      int place = taken++;
      for (; place > 0 && key(dims[place - 1]) > key(dim); --place) dims[place] = dims[place - 1];
      dims[place] = dim;
    }
    for (int i = 0; i < taken; ++i) {
      if (!layout.add_outer(main_.sizes[dims[i]], strides(dims[i]))) {
        main_.reject("has more than ", Args::kMaxDims, " dimensions that cannot be merged");
      }
    }
    return count;
  }

  // Runs the kernel on all dimensions but the last `skipped`, in the memory order of `result`.
  template <class Backend>
  void run(const Operand& result, int skipped = 0) {
    if (main_.numel == 0) return;
    args.count = lay_out(args.layout, result, [&](int dim) { return dim < rank() - skipped; });
    Backend::run(main_.device_index, args);
  }

 private:
  const Operand& main_;
  const Operand* operands_[Args::kTensors];
};

}  // namespace torch_ops::bindings
