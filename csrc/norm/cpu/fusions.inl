// The entry points of the CPU norm kernels, which choose among the fusions. This file also has the
// kernels of the gated norm, and of the backward pass from a saved output.

#include "norm/cpu/plain_call.inl"
// These two use PlainCall.
#include "norm/cpu/gated_add.inl"
#include "norm/cpu/rotated.inl"

// Replaces the call's `tensor`, of type T, by its product with the activated gate.
template <class T, class In, class Args>
__attribute__((flatten)) void multiply_by_gate(PlainCall<Args, Compute<In>>& call, int tensor) {
  const NormTile<Args> tile = call.tile;
  const Activation activation = call.args.activation;
  call.use_scratch(tensor, 0);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* from = tile.template row<T>(tensor, row);
    const In* gate = tile.template row<In>(Args::kGate, row);
    Compute<In>* to = call.scratch(tensor, row);
    for_each_vector<In>(tile.columns, [&](int64_t i, auto count) {
      store(to + i, load(from + i, count) * activate(activation, load(gate + i, count)).value,
            count);
    });
  }
}

// Whether the gate comes before or after the norm, the kernel normalizes the product of the input
// and the activated gate. The order only decides whether it measures that product or the input.
template <class In>
void gated_forward(const NormForward& args, const NormTile<NormForward>& tile, NormSteps steps,
                   void* moments) {
  PlainCall<NormForward, Compute<In>> call{args, tile};
  call.leave_out(NormForward::kGate);
  if (steps.measure && !args.gate_first) plain_forward(call.args, tile, {true, false}, moments);
  steps.measure &= args.gate_first;
  if (!steps.measure && !steps.apply) return;
  multiply_by_gate<In, In>(call, NormForward::kInput);
  plain_forward(call.args, call.tile, steps, moments);
}

template <class In, class Grad, class Parameter>
__attribute__((flatten)) void gated_backward(const NormBackward& args,
                                             const NormTile<NormBackward>& tile, NormSteps steps,
                                             GradientSums* row_sums, ParameterSums sums) {
  using A = NormBackward;
  using Real = Compute<In>;
  PlainCall<A, Real> call{args, tile};
  call.leave_out(A::kGate);
  call.leave_out(A::kGradGate);
  if (args.gate_first) {
    multiply_by_gate<In, In>(call, A::kInput);
    call.use_scratch(A::kGradInput, 1);
  } else {
    multiply_by_gate<Grad, In>(call, A::kGradOutput);
  }
  plain_backward(call.args, call.tile, steps, row_sums, sums);
  for (int64_t row = 0; steps.apply && row < tile.rows; ++row) {
    const In *input = tile.row<In>(A::kInput, row), *gate = tile.row<In>(A::kGate, row);
    const Grad* grad = tile.row<Grad>(A::kGradOutput, row);
    In *grad_input = tile.row<In>(A::kGradInput, row), *grad_gate = tile.row<In>(A::kGradGate, row);
    const auto weight = weight_of<Parameter>(args, tile, row);
    const Real rstd =
        rstd_of(saved_moments<Real>(args, tile.moments_offset(row)).variance, args.eps);
    for_each_vector<Real>(tile.columns, [&](int64_t i, auto count) {
      const auto activated = activate(args.activation, load(gate + i, count));
      const Lanes<Real> of_product = args.gate_first
                                         ? load(call.scratch(A::kGradInput, row) + i, count)
                                         : load(grad + i, count) * weight.at(i, count) * rstd;
      if (args.gate_first) store(grad_input + i, of_product * activated.value, count);
      store(grad_gate + i, of_product * load(input + i, count) * activated.slope, count);
    });
  }
}

// Rebuilds an input from the saved output (see norm/kept_columns.h), and runs the plain backward
// pass on it. The rebuilt input has a mean of zero, which does not change any gradient.
template <class Out, class Parameter>
__attribute__((flatten)) void backward_from_output(const NormBackward& args,
                                                   const NormTile<NormBackward>& tile,
                                                   NormSteps steps, GradientSums* row_sums,
                                                   ParameterSums sums) {
  using A = NormBackward;
  using Real = Compute<Out>;
  PlainCall<A, Real> call{args, tile};
  call.args.mean = nullptr;
  call.use_scratch(A::kInput, 0);
  // The rebuilt input is float32, so the plain kernel writes a float32 gradient. A 16-bit result is
  // therefore passed as `kGradAddend`, which receives a 16-bit copy of that gradient.
  if (is_16_bit_float(args.tensors[A::kGradInput].dtype) && args.tensors[A::kGradInput]) {
    call.args.tensors[A::kGradAddend] = args.tensors[A::kGradInput];
    call.tile.tensors[A::kGradAddend] = tile.tensors[A::kGradInput];
    call.use_scratch(A::kGradInput, 1);
  }
  const TileParameter<Parameter> weight = weight_of<Parameter>(args, tile, 0),
                                 bias(args.bias, tile.first_column, 0);
  Real deviations[NormTile<A>::kMaxRows];
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Real variance = saved_moments<Real>(args, tile.moments_offset(row)).variance;
    const Real deviation = deviations[row] = 1 / rstd_of(variance, args.eps);
    const Out* output = tile.row<Out>(A::kInput, row);
    Real* input = call.scratch(A::kInput, row);
    for_each_vector<Real>(tile.columns, [&](int64_t i, auto count) {
      const Lanes<Real> scaled = load(output + i, count) - bias.at(i, count);
      store(input + i, scaled / weight.at(i, count) * deviation, count);
    });
  }
  for (int64_t column = 0; column < tile.columns; ++column) {
    const int32_t slot = args.kept.slots[tile.first_column + column];
    for (int64_t row = 0; slot >= 0 && row < tile.rows; ++row) {
      call.scratch(A::kInput, row)[column] =
          args.kept.at<Out>(tile.moments_offset(row), slot) * deviations[row];
    }
  }
  plain_backward(call.args, call.tile, steps, row_sums, sums);
}

void norm_forward(const NormForward& args, const NormTile<NormForward>& tile, NormSteps steps,
                  void* moments) {
  if (args.addend_gate) {
    dispatch_gated_add(args, NormForward::kAddend, [&](auto... types) {
      gated_add_forward<decltype(types)...>(args, tile, steps, moments);
    });
  } else if (args.tables) {
    dispatch_floating(args.tensors[NormForward::kOutput].dtype, [&](auto out) {
      rotated_forward<Compute<decltype(out)>>(args, tile, steps, moments);
    });
  } else if (args.is_gated()) {
    dispatch_floating(args.tensors[NormForward::kInput].dtype,
                      [&](auto in) { gated_forward<decltype(in)>(args, tile, steps, moments); });
  } else {
    plain_forward(args, tile, steps, moments);
  }
}

void norm_backward(const NormBackward& args, const NormTile<NormBackward>& tile, NormSteps steps,
                   GradientSums* row_sums, ParameterSums sums) {
  if (args.addend_gate) {
    return dispatch_gated_add(args, NormBackward::kGradAddend, [&](auto... types) {
      gated_add_backward<decltype(types)...>(args, tile, steps, row_sums, sums);
    });
  }
  if (args.tables) {
    return dispatch_floating(args.tensors[NormBackward::kGradOutput].dtype, [&](auto grad) {
      rotated_backward<Compute<decltype(grad)>>(args, tile, steps, row_sums, sums);
    });
  }
  if (!args.is_gated() && !args.is_from_output())
    return plain_backward(args, tile, steps, row_sums, sums);
  dispatch_norm_with_parameter(args, NormBackward::kGradOutput, [&](auto in, auto grad, auto type) {
    using Parameter = decltype(type);
    args.is_gated()
        ? gated_backward<decltype(in), decltype(grad), Parameter>(args, tile, steps, row_sums, sums)
        : backward_from_output<decltype(in), Parameter>(args, tile, steps, row_sums, sums);
  });
}
