// The CPU kernels of the fused add with a gate, which normalizes input + addend * gate.

// Returns the gate of a fused add for one row of a tile.
template <class Gate, class Args>
const Gate* addend_gate_of(const Args& args, const NormTile<Args>& tile, int64_t row) {
  const int64_t set = args.sets.of_row(tile.moments_offset(row));
  return static_cast<const Gate*>(args.addend_gate.data) + set * args.addend_gate.pitch +
         tile.first_column;
}

// Calls `body(In{}, Addend{}, Gate{})` with the types of a fused add that has a gate.
template <class Args, class Body>
void dispatch_gated_add(const Args& args, int addend, Body body) {
  dispatch_floating(args.tensors[Args::kInput].dtype, [&](auto in) {
    dispatch_addend<decltype(in)>(args.tensors[addend].dtype, [&](auto type) {
      using Addend = decltype(type);
      args.addend_gate.dtype == args.tensors[addend].dtype ? body(in, type, type)
                                                           : body(in, type, Compute<Addend>{});
    });
  });
}

// Writes the sum of a fused add with a gate, and then normalizes it.
template <class In, class Addend, class Gate>
__attribute__((flatten)) void gated_add_forward(const NormForward& args,
                                                const NormTile<NormForward>& tile, NormSteps steps,
                                                void* moments) {
  using A = NormForward;
  for (int64_t row = 0; steps.measure && row < tile.rows; ++row) {
    const In* input = tile.row<In>(A::kInput, row);
    const Addend* addend = tile.row<Addend>(A::kAddend, row);
    const Gate* gate = addend_gate_of<Gate>(args, tile, row);
    In* summed = tile.row<In>(A::kSummed, row);
    for_each_vector<In>(tile.columns, [&](int64_t i, auto count) {
      store(summed + i,
            multiply_add(load(addend + i, count), load(gate + i, count), load(input + i, count)),
            count);
    });
  }
  PlainCall<A, Compute<In>> call{args, tile};
  call.leave_out(A::kAddend);
  call.tile.tensors[A::kInput] = tile.tensors[A::kSummed];
  plain_forward(call.args, call.tile, steps, moments);
}

// The plain kernel gets the sum in the compute dtype, so that it does not round the sum's gradient
// before that is multiplied by the gate.
template <class In, class Addend, class Gate>
__attribute__((flatten)) void gated_add_backward(const NormBackward& args,
                                                 const NormTile<NormBackward>& tile,
                                                 NormSteps steps, GradientSums* row_sums,
                                                 ParameterSums sums) {
  using A = NormBackward;
  using Real = Compute<In>;
  PlainCall<A, Real> call{args, tile};
  call.leave_out(A::kGradSummed);
  call.leave_out(A::kGradAddend);
  call.use_scratch(A::kGradInput, 1);
  if constexpr (sizeof(In) == 2) {
    call.use_scratch(A::kInput, 0);
    for (int64_t row = 0; row < tile.rows; ++row) {
      const In* summed = tile.row<In>(A::kInput, row);
      Real* widened = call.scratch(A::kInput, row);
      for_each_vector<In>(tile.columns, [&](int64_t i, auto count) {
        store(widened + i, load(summed + i, count), count);
      });
    }
  }
  plain_backward(call.args, call.tile, steps, row_sums, sums);
  if (!steps.apply) return;

  const bool adds = bool(args.tensors[A::kGradSummed]), sums_gate = args.grad_addend_gate;
  ColumnSums<Real> gate_sums(
      static_cast<Real*>(sums.totals) + kAddendGate * args.width + tile.first_column,
      static_cast<Real*>(sums.recent) + kAddendGate * tile.columns);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Real* through_norm = call.scratch(A::kGradInput, row);
    const In* grad_summed = tile.row<In>(A::kGradSummed, row);
    const Addend* addend = static_cast<const Addend*>(args.addend) +
                           tile.moments_offset(row) * args.addend_pitch + tile.first_column;
    const Gate* gate = addend_gate_of<Gate>(args, tile, row);
    In* grad_input = tile.row<In>(A::kGradInput, row);
    Addend* grad_addend = tile.row<Addend>(A::kGradAddend, row);
    gate_sums.start_row(row, tile.rows);
    for_each_vector<Real>(tile.columns, [&](int64_t i, auto count) {
      Lanes<Real> gradient = load(through_norm + i, count);
      if (adds) gradient += load(grad_summed + i, count);
      store(grad_input + i, gradient, count);
      store(grad_addend + i, gradient * load(gate + i, count), count);
      if (sums_gate) gate_sums.add(i, count, gradient * load(addend + i, count));
    });
  }
}
