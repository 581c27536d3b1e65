// The backward pass of the spread path, for very wide rows of aligned packs. kernel.cuh has the
// kernel itself.
#include "norm/cuda/backward_stage.cuh"
#include "norm/cuda/parameter_grads.cuh"
#include "norm/cuda/spread/kernel.cuh"

namespace torch_ops::cuda {
namespace {

// The Work class (see kernel.cuh) of the backward pass. Like the resident kernel, it starts with
// the last row, which is the most likely to be in the L2 cache.
template <class In, class Grad>
class SpreadBackward {
  using Real = Compute<In>;

 public:
  using Total = Real;
  static constexpr int N = kPackSize<In, Grad>, kColumns = 64 / sizeof(Real), kPacks = kColumns / N;

  struct Call {
    NormBackward args;
    RowConstants<Real> constants;
    ParameterGrads grads;
    NormCall<NormBackward>::RowMap rows;
  };

  using Stage = BackwardStage<In, Grad, kPacks>;

  TORCH_OPS_DEVICE SpreadBackward(const Call& call, const SpreadPlan& plan)
      : call_(call), columns_(call.args.width, plan) {}

  TORCH_OPS_DEVICE void load_parameters() {
    load_affine<In, N, kPacks>(
        call_.args, call_.constants, parameters_.weight, nullptr,
        [&](auto* data, int pack) { return columns_.load_parameter(data, pack); });
  }

  TORCH_OPS_DEVICE void fetch(int64_t from_last, Stage& stage) const {
    const NormBackward& args = call_.args;
    const int64_t row = args.rows - 1 - from_last;
    const auto offsets = call_.rows.offsets_at(row);
    const auto start = [&](auto type, int tensor) {
      return args.tensors[tensor].as<decltype(type)>() + offsets[tensor];
    };
    columns_.copy(start(In{}, NormBackward::kInput), stage.input);
    columns_.copy(start(Grad{}, NormBackward::kGradOutput), stage.grad);
    stage.fetch_moments(args, row, true, lane());
    if (adds()) columns_.copy(start(In{}, NormBackward::kGradSummed), stage.grad_summed);
  }

  TORCH_OPS_DEVICE Sums<Real, 2> measure(const Stage& stage) {
    Sums<Real, 2> sums{};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      for_each_element(stage, pack, [&](int own, Real grad, Real normal) {
        add_gradient_terms(sums, parameters_(own, grad), normal);
        parameters_.accumulate(own, grad, normal);
      });
    }
    return sums;
  }

  TORCH_OPS_DEVICE void apply(int64_t from_last, const Stage& stage, Sums<Real, 2> totals) const {
    const NormBackward& args = call_.args;
    const Real rstd = call_.constants.rstd(stage.variance[lane()]);
    const RowGradient<Real> row_gradient = call_.constants.gradient(totals).times(rstd);
    const int64_t start = (args.rows - 1 - from_last) * static_cast<unsigned>(args.width);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Pack<In, N> grad_summed = adds() ? stage.grad_summed[pack][lane()] : Pack<In, N>{};
      Real gradient[N];
      for_each_element(stage, pack, [&](int own, Real grad, Real normal) {
        const Real g = rounded_product(parameters_(own, grad), rstd);
        gradient[own % N] = row_gradient(g + grad_summed[own % N], normal);
      });
      for_each_input_gradient<In>(args, [&](auto type, int tensor) {
        columns_.write(args.tensors[tensor].as<decltype(type)>() + start, pack, gradient);
      });
    }
  }

  TORCH_OPS_DEVICE void finish() const {
    constexpr int kGroup = kPackSize<Real>;
    pdl_launch_dependents();
#pragma unroll
    for (int kind = 0; kind < kParameterKinds; ++kind) {
#pragma unroll
      for (int own = 0; own < kColumns; own += kGroup) {
        if (!call_.grads.total(kind) || !columns_.has(own / N)) continue;
        Sums<Real, kGroup> group;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) group[i] = parameters_.sums[kind][own + i];
        call_.grads.write(blockIdx.x, kind, columns_.column + own / N * columns_.distance + own % N,
                          group);
      }
    }
  }

 private:
  TORCH_OPS_DEVICE static unsigned lane() { return threadIdx.x % kWarpSize; }
  TORCH_OPS_DEVICE bool adds() const { return bool(call_.args.tensors[NormBackward::kGradSummed]); }

  // Calls `use(own, grad, normal)` for each element of one of the thread's packs.
  template <class Use>
  TORCH_OPS_DEVICE void for_each_element(const Stage& stage, int pack, Use use) const {
    const Real mean = stage.mean[lane()], rstd = call_.constants.rstd(stage.variance[lane()]);
    const Pack<In, N> x = stage.input[pack][lane()];
    const Pack<Grad, N> grad = stage.grad[pack][lane()];
#pragma unroll
    for (int i = 0; i < N; ++i) use(pack * N + i, grad[i], renormalize(x[i], mean, rstd));
  }

  const Call& call_;
  const SpreadColumns<N, kPacks> columns_;
  AffineBackward<Real, kColumns> parameters_;
};

}  // namespace

bool try_spread(const NormCall<NormBackward>& call, AllReduceBuffer buffer) {
  return dispatch_norm(call.args, NormBackward::kGradOutput, [&](auto in, auto grad) {
    using Work = SpreadBackward<decltype(in), decltype(grad)>;
    const NormBackward& args = call.args;
    const auto rows = call.direct_rows(Work::N);
    auto plan = plan_spread_for<Work>(args, Work::Stage::bytes(args), call.device);
    if (!rows || !plan) return false;
    plan->splits = ParameterGrads::affordable_splits(call, plan->splits);
    const ParameterGrads grads(call, plan->splits);
    const typename Work::Call work{args, RowConstants<typename Work::Total>(args), grads, *rows};
    if (!launch_spread<Work>(call, work, *plan, buffer)) return false;
    grads.add_partials(call.stream);
    return true;
  });
}

}  // namespace torch_ops::cuda
