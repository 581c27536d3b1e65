// The gated RMS norm, written as prologues and an epilogue for the direct kernels.
//
// Whether the gate is applied before or after the norm, the output is x * activation(gate) * rstd *
// weight. The only difference is that with `gate_first`, rstd is computed from x *
// activation(gate), and otherwise from x.
#include "norm/cuda/direct/pipeline.cuh"
#include "norm/cuda/direct/row.cuh"

namespace torch_ops::cuda {
namespace {

// The forward prologue. It multiplies the row by the activated gate, and computes the mean square.
template <class Row>
class Gate {
 public:
  static constexpr bool kMeasures = true;

  TORCH_OPS_DEVICE explicit Gate(const Row& row) { row.read(NormForward::kGate, gate_); }

  TORCH_OPS_DEVICE void apply(const NormForward& args, const Row& row) {
#pragma unroll
    for (int pack = 0; pack < Row::kPacks; ++pack) {
#pragma unroll
      for (int i = 0; i < Row::N; ++i) {
        const float x = row.x[pack][i];
        product_[pack][i] = x * activate(args.activation, gate_[pack][i]).value;
        const float measured = args.gate_first ? product_[pack][i] : x;
        squares_[0] = fma(measured, measured, squares_[0]);
      }
    }
  }

  template <class RowTeam>
  TORCH_OPS_DEVICE Moments<float> moments(RowTeam& team, const RowConstants<float>& row) const {
    return {0, 0, row.average(team.sum(squares_)[0])};
  }

  TORCH_OPS_DEVICE float at(const Row&, int pack, int i) const { return product_[pack][i]; }

 private:
  Pack<typename Row::In, Row::N> gate_[Row::kPacks] = {};
  float product_[Row::kPacks][Row::N];
  Sums<float, 1> squares_{};
};

// The backward prologue. The gate uses the entry of `kGradSummed`, so `read_grad_summed` reads it.
template <class Pipeline>
struct FromGated : FromUnbiased<Pipeline> {
  using FromUnbiased<Pipeline>::FromUnbiased;

  template <class Visit>
  TORCH_OPS_DEVICE void normalize(const NormBackward& args, const Visit& visit,
                                  const typename Pipeline::Row& row, float rstd,
                                  float* normal) const {
    visit.read_grad_summed([&](int pack, auto gate) {
#pragma unroll
      for (int i = 0; i < Pipeline::N; ++i) {
        normal[pack * Pipeline::N + i] =
            row.x[pack][i] * rstd * activate(args.activation, gate[i]).value;
      }
    });
  }
};

// The backward epilogue, which writes the gradients of x and of the gate. To save registers, it
// holds both as packs, and computes the activation a second time.
template <class Pipeline>
class GateBackward {
  using In = typename Pipeline::In;
  static constexpr int N = Pipeline::N, kPacks = Pipeline::kPacks;

 public:
  template <class Visit>
  TORCH_OPS_DEVICE void read(const NormBackward&, const Visit& visit,
                             const typename Pipeline::Row& row, float*) {
    visit.read_grad_summed([&](int pack, auto gate) {
      x_[pack] = row.x[pack];
      gate_[pack] = gate;
    });
  }

  template <class Visit, class Prologue>
  TORCH_OPS_DEVICE void write(const NormBackward& args, const Visit& visit, Prologue&,
                              RowGradient<float> row_gradient, float rstd, float* g, const float*) {
    // `pull` scales the part of the gradient that flows through rstd. That part goes to whichever
    // value rstd was computed from: the product x * activation(gate), or x alone.
    const float pull = row_gradient.mean_g_normal * rstd;
    const float on_product = args.gate_first ? pull : 0, on_x = args.gate_first ? 0 : pull;
    float of_gate[Pipeline::kColumns];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      x_[pack].template forget_widened<false>();
      gate_[pack].template forget_widened<false>();
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int own = pack * N + i;
        const float x = x_[pack][i];
        const Activated<float> gate = activate(args.activation, gate_[pack][i]);
        const float of_product = fma(-x * gate.value, on_product, g[own]);
        g[own] = fma(of_product, gate.value, -x * on_x);
        of_gate[own] = of_product * x * gate.slope;
      }
    }
    visit.template write<In>(NormBackward::kGradInput, g);
    visit.template write<In>(NormBackward::kGradGate, of_gate);
  }

 private:
  Pack<In, N> x_[kPacks], gate_[kPacks];
};

// Only the types that models use have kernels: no float64, and no output narrower than the input.
template <class In, class Out>
constexpr bool kIsBuilt = sizeof(In) <= sizeof(Out) && sizeof(In) < 8;

}  // namespace

bool try_gated(const NormCall<NormForward>& call) {
  bool launched = false;
  dispatch_norm_with_parameter(call.args, NormForward::kOutput, [&](auto in, auto out, auto param) {
    if constexpr (kIsBuilt<decltype(in), decltype(out)> && sizeof(param) >= sizeof(out)) {
      launched = try_fused_forward<decltype(in), decltype(out), decltype(param), Gate>(call);
    }
  });
  return launched;
}

bool try_gated(const NormCall<NormBackward>& call) {
  bool launched = false;
  dispatch_norm(call.args, NormBackward::kGradOutput, [&](auto in, auto grad) {
    using In = decltype(in);
    if constexpr (kIsBuilt<In, decltype(grad)>) {
      launched = try_direct_backward<In, decltype(grad), In, false, FromGated, GateBackward>(call);
    }
  });
  return launched;
}

}  // namespace torch_ops::cuda
