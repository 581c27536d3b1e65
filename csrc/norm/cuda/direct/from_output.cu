// The backward pass of a norm that saved its output instead of its input. It is a prologue of the
// direct backward kernel, and norm/kept_columns.h explains the method.
#include "norm/cuda/direct/pipeline.cuh"

namespace torch_ops::cuda {
namespace {

// Recovers the normalized row as (output - bias) / weight, and takes the kept columns from
// `args.kept`. No registers are left to hold the bias, so both parameters are read again for each
// row.
template <class Pipeline>
class FromOutput : public AffineBackward<float, Pipeline::kColumns> {
  using Out = typename Pipeline::In;
  static constexpr int N = Pipeline::N, kColumns = Pipeline::kColumns;

 public:
  TORCH_OPS_DEVICE FromOutput(const NormBackward& args, const RowConstants<float>& constants,
                              const Pipeline& pipeline)
      : constants_(constants) {
#pragma unroll 1
    for (int own = 0; own < kColumns; ++own)
      kept_ |= unsigned{slot(args, pipeline, own) >= 0} << own;
  }

  template <class Visit>
  TORCH_OPS_DEVICE void normalize(const NormBackward& args, const Visit& visit,
                                  const typename Pipeline::Row& row, float, float* normal) {
    // The bias is loaded into `normal`, where the loop below replaces it.
    load_affine<Out, N, Pipeline::kPacks>(
        args, constants_, this->weight, normal,
        [&](auto* data, int pack) { return visit.pipeline.load_weight(data, pack); });
#pragma unroll
    for (int own = 0; own < kColumns; ++own) {
      normal[own] = __fdividef(row.x[own / N][own % N] - normal[own], this->weight[own]);
    }
    if (kept_ == 0) return;
#pragma unroll
    for (int own = 0; own < kColumns; ++own) {
      if (kept_ >> own & 1)
        normal[own] =
            row.exists ? args.kept.at<Out>(visit.index, slot(args, visit.pipeline, own)) : 0;
    }
  }

 private:
  TORCH_OPS_DEVICE static int32_t slot(const NormBackward& args, const Pipeline& pipeline,
                                       unsigned own) {
    return args.kept.slots[pipeline.weight_column(own / N) + own % N];
  }

  RowConstants<float> constants_;  // a copy, because nvcc 13.0 hangs if this is a reference
  unsigned kept_ = 0;              // has a bit set for each of the thread's kept columns
};

}  // namespace

bool try_from_output(const NormCall<NormBackward>& call) {
  const NormTensor* tensors = call.args.tensors;
  const int written =
      tensors[NormBackward::kGradInput] ? NormBackward::kGradInput : NormBackward::kInput;
  bool launched = false;
  dispatch_norm(call.args, written, [&](auto out, auto in) {
    using Out = decltype(out);
    if constexpr (sizeof(Out) <= sizeof(in) && sizeof(Out) < 8) {
      launched =
          try_direct_backward<Out, Out, decltype(in), false, FromOutput, AddResidualBackward>(call);
    }
  });
  return launched;
}

}  // namespace torch_ops::cuda
