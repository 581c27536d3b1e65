// The forward pass of the spread path, for very wide rows of aligned packs. kernel.cuh has the
// kernel itself.
#include "norm/cuda/spread/kernel.cuh"

namespace torch_ops::cuda {
namespace {

// The Work class (see kernel.cuh) of the forward pass.
//
// There is only one all-reduce for each row, so the blocks cannot first agree on an estimate of the
// mean to use as the pivot. Instead, each thread sums its offsets from a pivot of its own. It then
// converts those sums, in float64, to a pivot that all threads know: the row's first element. That
// element is within sqrt(width) standard deviations of the mean, so the variance keeps at least 30
// correct bits.
template <class In, class Out>
class SpreadForward {
 public:
  using Total = double;
  static constexpr int N = kPackSize<In, Out>, kColumns = 64 / sizeof(In), kPacks = kColumns / N;

  struct Call {
    NormForward args;
    RowConstants<float> constants;
    double inverse_width;
    NormCall<NormForward>::RowMap rows;
  };

  struct Stage {
    Pack<In, N> x[kPacks][kWarpSize];
    Pack<In, 4 / sizeof(In)> row_start[kWarpSize];
  };

  TORCH_OPS_DEVICE SpreadForward(const Call& call, const SpreadPlan& plan)
      : call_(call), columns_(call.args.width, plan) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) count_ += columns_.has(pack) ? N : 0;
  }

  TORCH_OPS_DEVICE void load_parameters() {
    load_affine<In, N, kPacks>(
        call_.args, call_.constants, weight_, bias_,
        [&](auto* data, int pack) { return columns_.load_parameter(data, pack); });
  }

  TORCH_OPS_DEVICE void fetch(int64_t row, Stage& stage) const {
    const In* input = call_.args.tensors[NormForward::kInput].template as<In>() +
                      call_.rows.offsets_at(row)[NormForward::kInput];
    columns_.copy(input, stage.x);
    copy_async<uint32_t>(shared_address(&stage.row_start[lane()]), input,
                         call_.constants.centered ? sizeof(uint32_t) : 0);
  }

  TORCH_OPS_DEVICE Sums<double, 2> measure(const Stage& stage) const {
    constexpr int kSamples = kSamplesPivot<In, Out> ? 1 : N;
    Pack<In, N> x[kPacks];
    float pivot = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      x[pack] = stage.x[pack][lane()];
#pragma unroll
      for (int i = 0; i < kSamples; ++i) pivot += x[pack][i];
    }
    pivot = call_.constants.centered ? __fdividef(pivot, fmaxf(count_ * kSamples / N, 1)) : 0;

    Sums<float, 2> sums{};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const float center = columns_.has(pack) ? pivot : 0;
#pragma unroll
      for (int i = 0; i < N; ++i) add_offset(sums, x[pack][i] - center);
    }
    const double distance = double{pivot} - stage.row_start[lane()][0];
    return move_pivot(Sums<double, 2>{sums[0], sums[1]}, double{count_}, distance);
  }

  TORCH_OPS_DEVICE void apply(int64_t row, const Stage& stage, Sums<double, 2> totals) const {
    const double offset = call_.constants.centered ? totals[0] * call_.inverse_width : 0;
    const double mean = offset + stage.row_start[lane()][0];
    const float variance = fma(totals[1], call_.inverse_width, -offset * offset), rounded = mean;
    const Moments<float> moments{rounded, static_cast<float>(mean - rounded),
                                 max_nan(variance, 0.0f)};
    if (threadIdx.x == 0 && blockIdx.y == 0) save_moments(call_.args, row, moments);

    const Normalizer<float> normalize = call_.constants.normalizer(moments);
    Out* output = call_.args.tensors[NormForward::kOutput].template as<Out>() +
                  row * static_cast<unsigned>(call_.args.width);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Pack<In, N> x = stage.x[pack][lane()];
      float y[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        y[i] = affine(normalize(x[i]), weight_[pack * N + i], bias_[pack * N + i]);
      }
      columns_.write(output, pack, y);
    }
  }

  TORCH_OPS_DEVICE void finish() const {}

 private:
  TORCH_OPS_DEVICE static unsigned lane() { return threadIdx.x % kWarpSize; }

  const Call& call_;
  const SpreadColumns<N, kPacks> columns_;
  float count_ = 0, weight_[kColumns], bias_[kColumns];
};

}  // namespace

bool try_spread(const NormCall<NormForward>& call, AllReduceBuffer buffer) {
  const NormForward& args = call.args;
  if (args.tensors[NormForward::kAddend]) return false;
  return dispatch_norm(args, NormForward::kOutput, [&](auto in, auto out) {
    if constexpr (sizeof(in) < sizeof(double)) {
      using Work = SpreadForward<decltype(in), decltype(out)>;
      const auto rows = call.direct_rows(Work::N);
      const auto plan = plan_spread_for<Work>(args, sizeof(typename Work::Stage), call.device);
      return rows && plan &&
             launch_spread<Work>(call, {args, RowConstants<float>(args), 1.0 / args.width, *rows},
                                 *plan, buffer);
    }
    return false;
  });
}

}  // namespace torch_ops::cuda
