// The backward pass for any width and alignment: one kernel along the rows, one down the columns.
#pragma once

#include "cuda/norm_parameter_grads.cuh"

namespace torch_ops::cuda {

template <class Real>
__device__ __forceinline__ Normalizer<Real> saved_normalizer(const NormBackward& args,
                                                             int64_t row) {
  return {
      {static_cast<const Real*>(args.mean)[row], 0, static_cast<const Real*>(args.variance)[row]},
      static_cast<Real>(args.eps)};
}

template <class In, class Grad, class Parameter>
__global__ void __launch_bounds__(kMaxBlockThreads)
    norm_backward_rows(NormBackward args, RowConstants<Compute<In>> constants) {
  using Real = Compute<In>;
  using RowTeam = Team<Real, kMaxBlockThreads>;
  __shared__ typename RowTeam::Shared shared;
  RowTeam team(shared);

  const NormShape& shape = args.shape;
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  // A team past the last row owns no column, but takes part in the block's sums.
  const int64_t width = row < shape.rows ? shape.width : 0;
  const auto normalize = saved_normalizer<Real>(args, min(row, shape.rows - 1));
  const In* input = static_cast<const In*>(args.input) + row * width;
  const Grad* grad = static_cast<const Grad*>(args.grad_output) + row * width;
  struct Element {
    Real scaled, normal;
  };
  const auto load = [&](int64_t column) {
    return Element{
        rounded_product(widen(grad[column]), parameter_at<Parameter>(args.weight, column, 1)),
        normalize(widen(input[column]))};
  };

  RowGradient<Real> gradient;
  for_each_column(team, width, load, [&](int64_t, Element e) { gradient.add(e.scaled, e.normal); });
  gradient.average(team, constants);

  In* grad_input = static_cast<In*>(args.grad_input) + row * width;
  for_each_column(team, width, load, [&](int64_t column, Element e) {
    grad_input[column] = narrow<In>(gradient.at(e.scaled, e.normal, normalize.scale));
  });
}

// Columns run along x, since y and z cannot count far enough; walkers run along y.
template <class In, class Grad>
__global__ void __launch_bounds__(kWarpSize* kColumnSlices)
    norm_backward_columns(NormBackward args) {
  using Real = Compute<In>;
  const int64_t width = args.shape.width;
  const int64_t column = int64_t{blockIdx.x} * kWarpSize + threadIdx.x;
  const int64_t rows = column < width ? args.shape.rows : 0;
  const int step = gridDim.y * kColumnSlices;

  Real sums[kParameterKinds] = {};
#pragma unroll 4
  for (int64_t row = blockIdx.y * kColumnSlices + threadIdx.y; row < rows; row += step) {
    const Real grad = widen(static_cast<const Grad*>(args.grad_output)[row * width + column]);
    const Real x = widen(static_cast<const In*>(args.input)[row * width + column]);
    sums[kWeight] = fma(grad, saved_normalizer<Real>(args, row)(x), sums[kWeight]);
    sums[kBias] += grad;
  }
#pragma unroll
  for (int kind = 0; kind < kParameterKinds; ++kind) {
    if (!parameter_grad(args, kind)) continue;
    const Real sum = sum_slices(sums[kind]);
    if (column < width && threadIdx.y == 0) {
      write_walker_sums<In, 1>(args, blockIdx.y, gridDim.y, kind, column, {sum});
    }
    __syncthreads();
  }
}

template <class In, class Grad, class Parameter>
void run_backward_streaming(const NormBackward& args, Queue queue) {
  const NormShape& shape = args.shape;
  if (args.grad_input) {
    const BlockShape block = plan_streaming(shape.width);
    Launch(ceil_div(shape.rows, block.teams), dim3(block.lanes, block.teams), queue)
        .run(norm_backward_rows<In, Grad, Parameter>, args,
             RowConstants<Compute<In>>(shape, args.eps));
  }
  if (args.wants_parameter_grads()) {
    const int64_t column_blocks = ceil_div(shape.width, kWarpSize);
    const int64_t wanted = plan_column_walkers(column_blocks, device_facts(queue.device));
    const int walkers =
        plan_walkers(ceil_div(shape.rows, kColumnSlices), affordable_walkers(args, wanted));
    Launch(dim3(column_blocks, walkers), dim3(kWarpSize, kColumnSlices), queue)
        .run(norm_backward_columns<In, Grad>, args);
    add_partials<In>(args, walkers, queue);
  }
}

}  // namespace torch_ops::cuda
