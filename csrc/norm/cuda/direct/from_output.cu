// The backward pass from the output, as a prologue of the direct kernel. See norm/kept_columns.h.
#include "norm/cuda/direct/pipeline.cuh"

namespace torch_ops::cuda {
namespace {

// No registers are left for the bias, so it reads both parameters anew for each row.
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

  RowConstants<float> constants_;  // with a reference here, nvcc 13.0 never finishes
  unsigned kept_ = 0;              // a bit for each of the thread's columns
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
