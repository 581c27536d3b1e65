// The fused add with a gate, written as prologues and an epilogue for the direct kernels. It
// normalizes summed = input + addend * gate, where the gate broadcasts as a weight does.
#include "norm/cuda/direct/pipeline.cuh"
#include "norm/cuda/direct/row.cuh"

namespace torch_ops::cuda {
namespace {

// Calls `body(gate)` with a typed pointer to one set of the gate, which has the addend's type or is
// float32.
template <class Addend, class Body>
TORCH_OPS_DEVICE void with_gate(const NormProblem& args, int64_t set, Body body) {
  const auto typed = [&](auto type) {
    body(static_cast<const decltype(type)*>(args.addend_gate.data) + set * args.addend_gate.pitch);
  };
  sizeof(Addend) == 4 || args.addend_gate.dtype == DType::kFloat32 ? typed(float{})
                                                                   : typed(Addend{});
}

// The forward prologue. It replaces the row by the sum, rounded to the input's type, and also
// writes that sum to `kSummed`.
template <class Row, class Addend>
struct AddGatedResidual : AddResidual<Row, Addend> {
  using AddResidual<Row, Addend>::AddResidual;

  TORCH_OPS_DEVICE void apply(const NormForward& args, Row& row) const {
    with_gate<Addend>(args, row.parameter_set(),
                      [&](const auto* gate) { add(row, in_registers(gate + row.column)); });
    const auto write = row.template writer<typename Row::In>(NormForward::kSummed);
#pragma unroll
    for (int pack = 0; pack < Row::kPacks; ++pack) write(pack, row.x[pack], row.has(pack));
  }

 private:
  template <class Gate>
  TORCH_OPS_DEVICE void add(Row& row, const Gate* gate) const {
    constexpr int N = Row::N, kPacks = Row::kPacks;
    // This many packs of the gate are loaded together. More would not fit into the registers.
    constexpr int kBatch = sizeof(Pack<Gate, N>) > kPackBytes && kPacks > 3 ? 2 : kPacks;
#pragma unroll
    for (int first = 0; first < kPacks; first += kBatch) {
      Pack<Gate, N> gates[kBatch] = {};
#pragma unroll
      for (int pack = first; pack < first + kBatch; ++pack) {
        if (row.has(pack)) gates[pack - first] = load_cached<N>(gate + pack_distance<N>(pack));
      }
#pragma unroll
      for (int pack = first; pack < first + kBatch; ++pack) {
        float sums[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
          sums[i] = fma(this->addend[pack][i], gates[pack - first][i], row.x[pack][i]);
        }
        row.x[pack] = Pack<typename Row::In, N>::of(sums);
      }
    }
  }
};

// The backward prologue. Beside the weight, it holds the gate and the sums for the gate's gradient.
template <class Pipeline>
struct FromGatedSum : FromInputOf<Pipeline, kAddendGate + 1> {
  float gate[Pipeline::kColumns];

  TORCH_OPS_DEVICE FromGatedSum(const NormBackward& args, const RowConstants<float>& constants,
                                const Pipeline& pipeline)
      : FromInputOf<Pipeline, kAddendGate + 1>(args, constants, pipeline) {
    with_gate<typename Pipeline::Addend>(args, blockIdx.z, [&](const auto* data) {
#pragma unroll
      for (int pack = 0; pack < Pipeline::kPacks; ++pack) {
        const auto loaded = pipeline.load_weight(data, pack);
#pragma unroll
        for (int i = 0; i < Pipeline::N; ++i) gate[pack * Pipeline::N + i] = loaded[i];
      }
    });
  }
};

// The backward epilogue. The sum's gradient is that of the input. Multiplied by the gate, it is the
// addend's gradient, and multiplied by the addend, it is a term of the gate's gradient.
template <class Pipeline>
class AddGatedResidualBackward : public AddResidualBackward<Pipeline> {
  using Addend = typename Pipeline::Addend;
  static constexpr int N = Pipeline::N, kPacks = Pipeline::kPacks;

 public:
  // If the gate's gradient is not wanted, the addend is never fetched, and the sums are never used.
  template <class Visit>
  TORCH_OPS_DEVICE void read(const NormBackward& args, const Visit& visit,
                             const typename Pipeline::Row& row, float* g) {
    AddResidualBackward<Pipeline>::read(args, visit, row, g);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) addend_[pack] = visit.addend(pack);
  }

  template <class Visit>
  TORCH_OPS_DEVICE void write(const NormBackward&, const Visit& visit,
                              FromGatedSum<Pipeline>& prologue, RowGradient<float> row_gradient,
                              float, float* g, const float* normal) {
#pragma unroll
    for (int own = 0; own < Pipeline::kColumns; ++own) g[own] = row_gradient(g[own], normal[own]);
    visit.template write<typename Pipeline::In>(NormBackward::kGradInput, g);
#pragma unroll
    for (int own = 0; own < Pipeline::kColumns; ++own) {
      float& sum = prologue.sums[kAddendGate][own];
      sum = fma(g[own], addend_[own / N][own % N], sum);
      g[own] *= prologue.gate[own];
    }
    visit.template write<Addend>(NormBackward::kGradAddend, g);
  }

 private:
  Pack<Addend, N> addend_[kPacks];
};

// Only the types that models use have kernels. There is no float64, and the output has the addend's
// type or is float32.
template <class Addend, class Out>
constexpr bool kIsBuilt =
    sizeof(Addend) < 8 && (std::is_same_v<Out, Addend> || std::is_same_v<Out, float>);

}  // namespace

bool try_gated_add(const NormCall<NormForward>& call) {
  bool launched = false;
  dispatch_norm_with_parameter(call.args, NormForward::kOutput, [&](auto in, auto out, auto param) {
    using In = decltype(in);
    using Out = decltype(out);
    using Parameter = decltype(param);
    dispatch_addend<In>(call.args.tensors[NormForward::kAddend].dtype, [&](auto type) {
      using Addend = decltype(type);
      if constexpr (kIsBuilt<Addend, Out> && kIsBuilt<Out, Parameter>) {
        launched = try_fused_forward<In, Out, Parameter, AddGatedResidual, Addend>(call);
      }
    });
  });
  return launched;
}

bool try_gated_add(const NormCall<NormBackward>& call) {
  bool launched = false;
  dispatch_norm(call.args, NormBackward::kGradOutput, [&](auto in, auto grad) {
    using In = decltype(in);
    using Grad = decltype(grad);
    dispatch_addend<In>(call.args.tensors[NormBackward::kGradAddend].dtype, [&](auto type) {
      using Addend = decltype(type);
      if constexpr (kIsBuilt<Addend, Grad>) {
        if (!is_pack_aligned(call.args.addend) || call.args.addend_pitch % kPackSize<In, Grad> != 0)
          return;
        launched = try_direct_backward<In, Grad, In, false, FromGatedSum, AddGatedResidualBackward,
                                       Addend>(call);
      }
    });
  });
  return launched;
}

}  // namespace torch_ops::cuda
