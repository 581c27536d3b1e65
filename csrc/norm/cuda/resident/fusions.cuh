// What the resident kernels do before and after the normalization itself.
//
// Forward, a prologue changes the row before its statistics are taken, and an epilogue turns
// normalized packs into the output. Backward, a prologue turns the incoming gradient into that of
// the normalized row, and an epilogue turns the row's gradient into those of the op's inputs.
#pragma once

#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {

// The constructor starts a prologue's loads, and `apply` may then change `row.x`.
template <class Row>
struct NoPrologue {
  static constexpr bool kMeasures = false;  // whether it finds the row's `moments` itself

  TORCH_OPS_DEVICE explicit NoPrologue(const Row&) {}
  TORCH_OPS_DEVICE void apply(const NormForward&, Row&) const {}

  // The element that the moments are applied to.
  TORCH_OPS_DEVICE auto at(const Row& row, int pack, int i) const { return row.x[pack][i]; }
};

// Normalizes input + addend, rounded to the input's type, and writes that sum too.
template <class Row, class Addend>
struct AddResidual : NoPrologue<Row> {
  Pack<Addend, Row::N> addend[Row::kPacks] = {};

  TORCH_OPS_DEVICE explicit AddResidual(const Row& row) : NoPrologue<Row>(row) {
    row.read(NormForward::kAddend, addend);
  }

  TORCH_OPS_DEVICE void apply(const NormForward&, Row& row) const {
    const auto write = row.template writer<typename Row::In>(NormForward::kSummed);
#pragma unroll
    for (int pack = 0; pack < Row::kPacks; ++pack) {
      if (!row.has(pack)) break;
      row.x[pack] = row.x[pack] + addend[pack];
      write(pack, row.x[pack], true);
    }
  }
};

// The epilogue normal * weight + bias. The kernel calls `load` for a pack ahead of `apply`.
template <class Row>
struct Affine {
  using Real = typename Row::Real;
  using Parameter = typename Row::Parameter;
  static constexpr int N = Row::N;

  struct Loaded {
    typename Row::LoadedParameter weight = Row::LoadedParameter::filled(1), bias = {};
  };

  const NormForward& args;
  const RowConstants<Real>& constants;
  const Row& row;
  int64_t set = row.parameter_set();
  const Parameter* weight = in_registers(static_cast<const Parameter*>(args.weight) +
                                         set * args.sets.weight_pitch + row.column);
  const Parameter* bias = in_registers(static_cast<const Parameter*>(args.bias) +
                                       set * args.sets.bias_pitch + row.column);

  TORCH_OPS_DEVICE void prefetch(int pack) const {
    if (args.weight) cuda::prefetch(weight + pack_distance<N>(pack));
    if (args.bias) cuda::prefetch(bias + pack_distance<N>(pack));
  }

  TORCH_OPS_DEVICE void load(Loaded& to, int pack, bool present) const {
    if (present && args.weight) to.weight = row.load_parameter(weight + pack_distance<N>(pack));
    if (present && args.bias) to.bias = row.load_parameter(bias + pack_distance<N>(pack));
  }

  // For element `i` of the loaded pack.
  TORCH_OPS_DEVICE Real apply(const Loaded& from, int i, Real normal) const {
    const Real stored = row.parameter(from.weight)[i];
    return affine(normal, constants.weight(stored), row.parameter(from.bias)[i]);
  }

  // For an element outside the packs, which only peeled and staged rows have.
  TORCH_OPS_DEVICE Real apply_at(int column, Real normal) const {
    const auto at = [&](const void* parameter, Real absent) -> Real {
      return parameter ? widen(static_cast<const Parameter*>(parameter)[column]) : absent;
    };
    return affine(normal, constants.weight(at(args.weight, 1)), at(args.bias, 0));
  }
};

// The backward prologue. The blocks along z take a set of parameters each.
template <class Pipeline>
struct FromInput : AffineBackward<typename Pipeline::Real, Pipeline::kColumns> {
  using Real = typename Pipeline::Real;
  static constexpr int N = Pipeline::N;

  TORCH_OPS_DEVICE FromInput(const NormBackward& args, const RowConstants<Real>& constants,
                             const Pipeline& pipeline) {
    load_affine<typename Pipeline::In, N, Pipeline::kPacks>(
        args, constants, this->weight, nullptr, [&](auto* data, int pack) {
          return pipeline.load_weight(data + blockIdx.z * args.sets.weight_pitch, pack);
        });
  }

  // Finds what the forward pass multiplied by the weight.
  template <class Visit>
  TORCH_OPS_DEVICE void normalize(const NormBackward&, const Visit&,
                                  const typename Pipeline::Row& row, Real rstd,
                                  Real* normal) const {
#pragma unroll
    for (int own = 0; own < Pipeline::kColumns; ++own) {
      normal[own] = renormalize(row.x[own / N][own % N], row.mean, rstd);
    }
  }
};

// The backward pass of AddResidual. It branches at run time, so it serves plain norms as well.
template <class Pipeline>
struct AddResidualBackward {
  using Real = typename Pipeline::Real;
  static constexpr int N = Pipeline::N;

  // Comes while the row is still in shared memory. `g` is rstd times the prologue's result.
  template <class Visit>
  TORCH_OPS_DEVICE void read(const NormBackward& args, const Visit& visit,
                             const typename Pipeline::Row&, Real* g) {
    if (!args.tensors[NormBackward::kGradSummed]) return;
    visit.read_grad_summed([&](int pack, auto grad_summed) {
#pragma unroll
      for (int i = 0; i < N; ++i) g[pack * N + i] += grad_summed[i];
    });
  }

  // `row_gradient` has been multiplied by `rstd` too.
  template <class Visit>
  TORCH_OPS_DEVICE void write(const NormBackward& args, const Visit& visit,
                              RowGradient<Real> row_gradient, Real, Real* g, const Real* normal) {
#pragma unroll
    for (int own = 0; own < Pipeline::kColumns; ++own) g[own] = row_gradient(g[own], normal[own]);
    for_each_input_gradient<typename Pipeline::Written>(
        args, [&](auto type, int tensor) { visit.template write<decltype(type)>(tensor, g); });
  }
};

}  // namespace torch_ops::cuda
