// Checks the operands of a norm, and builds the kernel's arguments from them.
#pragma once

#include <cfloat>
#include <vector>

#include "bindings/elementwise_checks.h"
#include "norm/layout.h"
#include "norm/rotary_tables.h"

namespace torch_ops::bindings {

inline void check_eps(const Operand& input, double eps) {
  if (!(eps >= 0)) fail(input.op(), "eps must be zero or positive, got ", eps);
  // The CUDA kernels treat an infinite variance + eps as an overflow, and would return NaN.
  if (eps > (input.dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX)) {
    fail(input.op(), "eps must be finite in ", describe(compute_dtype(input.dtype)), ", got ", eps);
  }
}

// Checks that kernels exist for an output, or an output's gradient, of this dtype together with an
// input of dtype `input`.
inline void check_beside(const Operand& operand, DType input) {
  if (!has_norm_kernel(input, operand.dtype)) {
    operand.reject("cannot be ", describe(operand.dtype), " beside an input of ", describe(input));
  }
}

inline void check_parameter_dtype(const Operand& parameter, DType input) {
  if (parameter.dtype != input && parameter.dtype != compute_dtype(input)) {
    parameter.reject("must have the input's dtype, ", describe(input),
                     is_16_bit_float(input) ? ", or torch.float32" : "", ", got ",
                     describe(parameter.dtype));
  }
}

// Builds the arguments of a norm kernel. Each `add_...` method checks one operand against those
// that were added before it, and `run` launches the kernel.
template <class Args>
class CheckedNorm {
 public:
  Args args{};

  // The norm is taken over `dims` dimensions of `input`, starting at `dim`. A negative `dim` counts
  // from the end.
  CheckedNorm(const Operand& input, int64_t dim, int64_t dims, double eps, bool centered)
      : input_(input), narrowest_(input.floating().dtype) {
    const int64_t rank = input.sizes.size(), first = dim < 0 ? dim + rank : dim;
    if (dims < 1 || dims > rank || first < 0 || first > rank - dims) {
      input.reject("of shape ", describe(input.sizes), " has no ", dims, " dims from dim ", dim);
    }
    check_eps(input, eps);
    shape_ = {input.sizes.data(), static_cast<int>(rank), static_cast<int>(first),
              static_cast<int>(dims)};
    args.rows = args.width = 1;
    for (int i = 0; i < rank; ++i)
      (shape_.is_normalized(i) ? args.width : args.rows) *= input.sizes[i];
    args.sets.run = Divider(std::max<int64_t>(args.rows, 1));
    args.eps = eps;
    args.centered = centered;
    args.parameter = input.dtype;
    add_tensor(Args::kInput, input);
  }

  // Adds a tensor that has the input's shape and dtype. `tensor` is its index in `Args::tensors`.
  void add_like_input(int tensor, const Operand& operand) {
    add_tensor(tensor, operand.has_dtype(input_.dtype));
  }

  // Adds a tensor that has the input's shape, and either its dtype or, if the input is float32, a
  // 16-bit one. Outputs and parameters that are added later are checked against this tensor's
  // dtype.
  void add_narrower(int tensor, const Operand& operand) {
    if (!operand) return;
    if (!is_16_bit_float(operand.dtype) || input_.dtype != DType::kFloat32)
      operand.has_dtype(input_.dtype);
    narrowest_ = operand.dtype;
    add_tensor(tensor, operand);
  }

  // Adds the output or its gradient. It has the input's shape, and a dtype that `check_beside`
  // accepts.
  void add_beside(int tensor, const Operand& operand) {
    check_beside(operand, narrowest_);
    add_tensor(tensor, operand);
  }

  // If the input is float32, allows the parameters to have the first 16-bit dtype among `operands`.
  void allow_narrow_parameters(std::initializer_list<const Operand*> operands) {
    for (const Operand* operand : operands) {
      if (narrowest_ == DType::kFloat32 && is_16_bit_float(operand->dtype))
        narrowest_ = operand->dtype;
    }
  }

  // Allows the parameters that are added later to have the input's rank, and to broadcast over its
  // rows. Different rows can then have different weights, each of which is called a *set*.
  void allow_sets() { allows_sets_ = true; }

  // Adds a weight, a bias or the gradient of one, and returns its data. All of them must have the
  // same dtype and shape. If `pitch` is given, it receives the stride from one set to the next.
  // Without it, the parameter must be contiguous.
  void* add_parameter(const Operand& parameter, int64_t* pitch = nullptr) {
    if (!parameter) return nullptr;
    if (first_parameter_) parameter.has_shape(first_parameter_->sizes);
    if (may_have_sets(parameter)) {
      affine_has_sets_ = add_sets(pitch ? parameter : parameter.contiguous(), pitch);
    } else {
      parameter.has_shape(normalized_sizes()).contiguous();
    }
    check_parameter_dtype(parameter, narrowest_);
    if (first_parameter_) parameter.has_dtype(args.parameter);
    args.parameter = parameter.dtype;
    first_parameter_ = &parameter;
    return parameter.data;
  }

  void add_weight(const Operand& weight, double offset) {
    if (!std::isfinite(offset)) fail(input_.op(), "weight_offset must be finite, got ", offset);
    args.weight = add_parameter(weight, &args.sets.weight_pitch);
    args.weight_offset = weight ? offset : 0;
  }

  void add_bias(const Operand& bias) { args.bias = add_parameter(bias, &args.sets.bias_pitch); }

  void add_gate(const Operand& gate, int64_t activation, bool gate_first) {
    add_like_input(Args::kGate, gate);
    args.activation = enumerator(input_.op(), "activation", activation,
                                 {Activation::kSilu, Activation::kSigmoid});
    args.gate_first = gate_first;
  }

  // Adds the gate of a fused add. Call this after adding the addend and the other parameters.
  void add_addend_gate(const Operand& gate, const Operand& addend) {
    check_parameter_dtype(gate, addend.dtype);
    AddendGate& added = args.addend_gate = {gate.data, gate.dtype};
    bool has_sets = false;
    if (may_have_sets(gate)) {
      has_sets = add_sets(gate, &added.pitch);
    } else {
      gate.has_shape(normalized_sizes());
      is_supported_ &= has_adjacent_columns(gate);
    }
    added.is_shared = args.sets.are_many() && !has_sets;
    added.affine_is_shared = args.sets.are_many() && !affine_has_sets_;
  }

  // Adds the gradient of a fused add's gate, and the addend that it is computed from.
  void add_grad_addend_gate(const Operand& grad_gate, const Operand& gate, const Operand& addend) {
    addend.has_shape(input_.sizes);
    grad_gate.has_shape(gate.sizes).has_dtype(gate.dtype).contiguous();
    if (!grad_gate || input_.numel == 0) return;
    Layout<1, 1> rows;
    for (int dim = shape_.first - 1; dim >= 0; --dim) {
      is_supported_ &= rows.add_outer(addend.sizes[dim], {addend.strides[dim]});
    }
    is_supported_ &= has_adjacent_columns(addend);
    args.grad_addend_gate = grad_gate.data;
    args.addend = addend.data;
    args.addend_pitch = rows.strides(0)[0];
  }

  // Adds the tables of a rotated norm, which is taken over the last dimension or the last two. The
  // rows are then visited in the order of the result's memory.
  void add_tables(const Operand& cos, const Operand& sin, bool interleaved, bool per_pair) {
    if (shape_.count > 2) fail(input_.op(), "dims must be 1 or 2, got ", shape_.count);
    tables_.rotated = check_tables(input_, cos, sin, per_pair);
    if (cos.dtype != DType::kFloat32) cos.has_dtype(input_.dtype);
    is_supported_ &= compute_dtype(cos.dtype) == compute_dtype(input_.dtype) && cos.numel > 0 &&
                     shape_.rank <= kMaxRotatedRank;
    if (!is_supported_) return;
    const auto add = [&](int entry, const Operand& table, int64_t* strides) -> RotaryTables::Table {
      for (int dim = 0; dim < shape_.first; ++dim) {
        strides[dim] = broadcast_stride(table, shape_.rank, dim);
      }
      std::fill_n(strides + shape_.first, shape_.count, 0);
      strides_[entry] = strides;
      return {table.data,
              shape_.count == 2 ? broadcast_stride(table, shape_.rank, shape_.first) : 0,
              table.strides.back()};
    };
    tables_.cos = add(Args::kCos, cos, table_strides_[0]);
    tables_.sin = add(Args::kSin, sin, table_strides_[1]);
    tables_.dtype = cos.dtype;
    tables_.head_width = input_.sizes.back();
    tables_.interleaved = interleaved;
    tables_.per_pair = per_pair;
    args.tables = &tables_;
  }

  // Adds the columns that a backward pass from the output needs (see norm/kept_columns.h).
  void add_kept(const Operand& slots, const Operand& kept) {
    slots.has_dtype(DType::kInt32).has_shape({args.width}).contiguous();
    if (kept.sizes.size() != 2) kept.reject("must have 2 dimensions, got ", describe(kept.sizes));
    kept.has_shape({args.rows, kept.sizes[1]}).contiguous();
    if (args.width > INT32_MAX / 2) input_.reject("has too many columns for 32-bit indices");
    args.kept = {static_cast<int32_t*>(slots.data), kept.data, kept.sizes[1]};
  }

  // Adds the moments as one tensor. It has a row of means if the norm is centered, and then a row
  // of variances.
  void add_moments(const Operand& moments) {
    const DType dtype = compute_dtype(input_.dtype);
    moments.has_dtype(dtype).has_shape({args.centered ? 2 : 1, args.rows}).contiguous();
    args.variance = moments.data;
    if (!args.centered || !moments.data) return;
    args.mean = moments.data;
    args.variance = static_cast<char*>(moments.data) + args.rows * element_bytes(dtype);
  }

  // Adds the moments as two tensors. Each has the input's shape, except that its last dimension is
  // 1.
  void add_moments(const Operand& mean, const Operand& variance) {
    std::vector<int64_t> sizes(input_.sizes.begin(), input_.sizes.end());
    sizes.back() = 1;
    for (const Operand* moment : {&mean, &variance}) {
      moment->has_dtype(compute_dtype(input_.dtype)).has_shape(sizes).contiguous();
    }
    args.mean = mean.data;
    args.variance = variance.data;
  }

  template <class Backend>
  int64_t run(const Operand& workspace) const {
    workspace.has_dtype(compute_dtype(input_.dtype)).contiguous().pack_aligned();
    if (input_.numel == 0) return 0;
    if (!is_supported_) return kNotFused;
    NormLayout<Args> layout;
    if (!collapse(shape_, strides_, layout, args.tables ? Args::kFirstWritten : Args::kTensors)) {
      input_.reject("has more than ", layout.kMaxDims, " dimensions that cannot be merged");
    }
    return Backend::run(input_.device_index, args, layout,
                        Workspace{workspace.data, workspace.numel});
  }

 private:
  static constexpr int kMaxRotatedRank = 8;

  Sizes normalized_sizes() const { return Sizes(shape_.sizes + shape_.first, shape_.count); }

  bool may_have_sets(const Operand& parameter) const {
    return allows_sets_ && shape_.rank > shape_.count &&
           parameter.sizes.size() == size_t(shape_.rank);
  }

  // Returns whether the operand is contiguous in its last dimensions, which are the normalized
  // ones.
  bool has_adjacent_columns(const Operand& operand) const {
    int64_t step = 1;
    for (size_t dim = operand.sizes.size(), left = shape_.count; left > 0; --left) {
      if (operand.sizes[--dim] > 1 && operand.strides[dim] != step) return false;
      step *= operand.sizes[dim];
    }
    return true;
  }

  // Works out which rows use which set. The kernels need sets that vary over neighbouring row
  // dimensions, lie one fixed stride apart, and have contiguous columns. For any other broadcast,
  // `run` returns kNotFused. This function returns whether the parameter has several sets.
  bool add_sets(const Operand& parameter, int64_t* pitch) {
    int64_t run = 1, count = 1, inner_rows = 1;
    Layout<1, 1> columns, sets;
    for (int dim = shape_.rank - 1; dim >= 0; --dim) {
      const int64_t size = parameter.sizes[dim], stride = parameter.strides[dim];
      if (size != shape_.sizes[dim] && (size != 1 || shape_.is_normalized(dim))) {
        parameter.reject("of shape ", describe(parameter.sizes),
                         " does not broadcast over the rows of ", describe(input_.sizes));
      }
      if (input_.numel == 0) continue;
      is_supported_ &= (shape_.is_normalized(dim) ? columns : sets).add_outer(size, {stride});
      if (shape_.is_normalized(dim)) continue;
      if (size > 1 && count == 1) run = inner_rows;
      is_supported_ &= size == 1 || run * count == inner_rows;
      count *= size;
      inner_rows *= shape_.sizes[dim];
    }
    is_supported_ &= columns.has_step(0, 1);
    if (count == 1) return false;
    if (args.sets.are_many()) {
      is_supported_ &= run == args.sets.run.divisor() && count == args.sets.count.divisor();
    }
    args.sets.run = Divider(run);
    args.sets.count = Divider(count);
    if (pitch) *pitch = sets.strides(0)[0];
    return true;
  }

  void add_tensor(int tensor, const Operand& operand) {
    if (!operand) return;
    operand.has_shape(input_.sizes);
    if (tensor >= Args::kFirstWritten) operand.without_shared_elements();
    args.tensors[tensor] = {operand.data, operand.dtype};
    strides_[tensor] = operand.strides.data();
  }

  const Operand& input_;
  DType narrowest_;  // the dtype that outputs and parameters are checked against
  NormShape shape_;
  const int64_t* strides_[Args::kTensors] = {};
  const Operand* first_parameter_ = nullptr;
  bool allows_sets_ = false, affine_has_sets_ = false;
  bool is_supported_ = true;  // false if the operands are valid, but no kernel takes them
  RotaryTables tables_;
  int64_t table_strides_[2][kMaxRotatedRank];
};

}  // namespace torch_ops::bindings
