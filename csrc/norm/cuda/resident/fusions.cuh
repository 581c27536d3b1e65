// The prologues and epilogues of the resident kernels. These are template arguments that say what a
// kernel does before and after the normalization itself. This file has those of the plain norms and
// of the fused add. The files of the other fusions, in direct/ and rotated/, have their own.
//
// In the forward pass, a prologue changes the row before its moments are computed, and an epilogue
// turns the normalized elements into the output. In the backward pass, a prologue finds the
// normalized row and its gradient, and an epilogue writes the gradients of the op's inputs.
#pragma once

#include "norm/cuda/parameter_grads.cuh"

namespace torch_ops::cuda {

// The forward prologue that does nothing. In other prologues, the constructor starts any further
// loads, and `apply` may change `row.x` once the row has been loaded.
template <class Row>
struct NoPrologue {
  // A prologue that sets this computes the row's moments itself, in a method called `moments`.
  static constexpr bool kMeasures = false;

  TORCH_OPS_DEVICE explicit NoPrologue(const Row&) {}
  TORCH_OPS_DEVICE void apply(const NormForward&, Row&) const {}

  // Returns the value to normalize for element `i` of a pack.
  TORCH_OPS_DEVICE auto at(const Row& row, int pack, int i) const { return row.x[pack][i]; }
};

// The forward prologue of a fused add. It replaces the row by input + addend, rounded to the
// input's type, and also writes that sum to `kSummed`.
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

// The forward epilogue that computes normal * weight + bias. For each pack, the kernel first calls
// `load` to fetch the parameters, and later calls `apply` on each element.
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

  // Returns the output for element `i` of the pack whose parameters are in `from`.
  TORCH_OPS_DEVICE Real apply(const Loaded& from, int i, Real normal) const {
    const Real stored = row.parameter(from.weight)[i];
    return affine(normal, constants.weight(stored), row.parameter(from.bias)[i]);
  }

  // Returns the output for an element outside the whole packs. Only peeled and staged rows have
  // such elements. They never have several sets of parameters.
  TORCH_OPS_DEVICE Real apply_at(int column, Real normal) const {
    const auto at = [&](const void* parameter, Real absent) -> Real {
      return parameter ? widen(static_cast<const Parameter*>(parameter)[column]) : absent;
    };
    return affine(normal, constants.weight(at(args.weight, 1)), at(args.bias, 0));
  }
};

// The usual backward prologue, which computes the normalized row from the saved input. blockIdx.z
// selects the set of parameters, and kKinds is the number of kinds of parameters to keep sums for.
template <class Pipeline, int kKinds>
struct FromInputOf
    : AffineBackward<typename Pipeline::Real, Pipeline::kColumns, typename Pipeline::Real, kKinds> {
  using Real = typename Pipeline::Real;
  static constexpr int N = Pipeline::N;

  TORCH_OPS_DEVICE FromInputOf(const NormBackward& args, const RowConstants<Real>& constants,
                               const Pipeline& pipeline) {
    load_affine<typename Pipeline::In, N, Pipeline::kPacks>(
        args, constants, this->weight, nullptr, [&](auto* data, int pack) {
          return pipeline.load_weight(data + blockIdx.z * args.sets.weight_pitch, pack);
        });
  }

  // Fills `normal` with the values that the forward pass multiplied by the weight.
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

template <class Pipeline>
struct FromInput : FromInputOf<Pipeline, kParameterKinds> {
  using FromInputOf<Pipeline, kParameterKinds>::FromInputOf;
};

// The same prologue for a fusion that never has a bias.
template <class Pipeline>
struct FromUnbiased : FromInputOf<Pipeline, kWeight + 1> {
  using FromInputOf<Pipeline, kWeight + 1>::FromInputOf;
};

// The backward epilogue of a fused add. It tests at run time whether there is a `kGradSummed`, so
// the plain norms use it as well.
template <class Pipeline>
struct AddResidualBackward {
  using Real = typename Pipeline::Real;
  static constexpr int N = Pipeline::N;

  // The kernel calls this while the row is still in shared memory. `g` holds the gradient of the
  // normalized row, times rstd.
  template <class Visit>
  TORCH_OPS_DEVICE void read(const NormBackward& args, const Visit& visit,
                             const typename Pipeline::Row&, Real* g) {
    if (!args.tensors[NormBackward::kGradSummed]) return;
    visit.read_grad_summed([&](int pack, auto grad_summed) {
#pragma unroll
      for (int i = 0; i < N; ++i) g[pack * N + i] += grad_summed[i];
    });
  }

  // The kernel calls this after it has summed over the team. Like `g`, `row_gradient` has already
  // been multiplied by rstd.
  template <class Visit, class Prologue>
  TORCH_OPS_DEVICE void write(const NormBackward& args, const Visit& visit, Prologue&,
                              RowGradient<Real> row_gradient, Real, Real* g, const Real* normal) {
#pragma unroll
    for (int own = 0; own < Pipeline::kColumns; ++own) g[own] = row_gradient(g[own], normal[own]);
    for_each_input_gradient<typename Pipeline::Written>(
        args, [&](auto type, int tensor) { visit.template write<decltype(type)>(tensor, g); });
  }
};

}  // namespace torch_ops::cuda
