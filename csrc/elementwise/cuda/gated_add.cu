// The CUDA kernels of the gated residual add, residual + input * gate.
#include "elementwise/cuda/walks.cuh"

namespace torch_ops::cuda {
namespace {

template <class In, class Residual, class Walk>
__global__ void __launch_bounds__(kElementwiseThreads)
    gated_add_forward(Grid grid, const __grid_constant__ Walk walk) {
  using A = GatedAdd;
  const auto prefetch = [&](const auto& place) {
    walk.template prefetch<In>(A::kInput, place);
    walk.template prefetch<Residual>(A::kResidual, place);
  };
  with_own_place(grid, walk, prefetch, [&](const auto& place) {
    const auto input = walk.template load<In>(A::kInput, place);
    const auto residual = walk.template load<Residual>(A::kResidual, place);
    const auto gate = walk.template load_shared<Narrower<In, Residual>>(A::kGate, place);
    typename Walk::Real output[Walk::N];
#pragma unroll
    for (int i = 0; i < Walk::N; ++i) output[i] = multiply_add(input[i], gate[i], residual[i]);
    walk.template store<Wider<In, Residual>>(A::kOutput, place, output);
  });
}

// In the backward pass, a thread keeps one place in the gate and moves along the terms of its
// gradient. The threads along x have neighbouring places, and those along y, the *slices*, take the
// terms in turn. The blocks along y, the *splits*, each have a range of the terms. If there are
// several splits, they write partial sums to the workspace, which a second kernel adds in a fixed
// order.

// The number of terms that a thread loads before it uses the first.
constexpr int kBatch = 2;
// The terms are split until there are this many blocks for each SM, all of which can run at once.
constexpr int kBackwardBlocks = 5;
// With this many threads along x, a block reads 256 adjacent bytes of each term.
constexpr int kLeastLanes = 16;

// Tells the kernels where to write sums. The N sums of each place are numbered consecutively, and
// such a number is called a column.
template <class Real>
struct GateSums {
  ElementwiseTensor grad_gate;
  Real* partials;  // [splits, columns]
  int64_t columns;
  int splits;
  Spacing spacing;

  // Returns the element of `grad_gate` that a column stands for, or -1 if there is none.
  template <int N>
  TORCH_OPS_DEVICE int64_t element(int64_t column) const {
    const auto [outer, first] = spacing.piece.divide(column / N);
    const int64_t inner = first + column % N * spacing.piece.divisor();
    return column < columns && inner < spacing.size ? outer * spacing.size + inner : -1;
  }
};

// Adds the slices' sums, of which each thread has N. Calls `write(column, sum)` for each column of
// the block, counted from its first.
template <class Real, int N, class Write>
TORCH_OPS_DEVICE void add_slices(const Real (&sums)[N], Write write) {
  __shared__ alignas(kPackBytes) Real all[kElementwiseThreads * N];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, columns = blockDim.x * N;
#pragma unroll
  for (int i = 0; i < N; ++i) all[thread * N + i] = sums[i];
  __syncthreads();
#pragma unroll 1
  for (int column = thread; column < columns; column += kElementwiseThreads) {
    Real sum = 0;
#pragma unroll 8
    for (int slice = 0; slice < blockDim.y; ++slice) sum += all[slice * columns + column];
    write(column, sum);
  }
}

template <class In, class Grad, class Walk>
__global__ void __launch_bounds__(kElementwiseThreads, sizeof(typename Walk::Index) == 8
                                                           ? 2
                                                           : resident_blocks(kBackwardBlocks))
    gated_add_backward(const __grid_constant__ Walk walk,
                       const __grid_constant__ typename Walk::Path path, typename Walk::Index terms,
                       typename Walk::Index split_terms, GateSums<typename Walk::Real> sums) {
  using A = GatedAddBackward;
  using Real = typename Walk::Real;
  using Index = typename Walk::Index;
  constexpr int N = Walk::N;
  // The blocks start at the end of the tensors, for the reason that `Grid` gives.
  const unsigned split = gridDim.y - 1 - blockIdx.y;
  const Index first_place = Index{gridDim.x - 1 - blockIdx.x} * blockDim.x,
              index = first_place + threadIdx.x;
  const bool exists = index < walk.places();
  const typename Walk::Place own = walk.place(exists ? index : 0);
  const Index first = split * split_terms + threadIdx.y;
  const Index end = exists ? min(terms, (split + 1) * split_terms) : 0;
  pdl_wait();
  pdl_launch_dependents();

  const auto gate = walk.template load_shared<In>(A::kGate, own);
  Real own_sums[N] = {};
#pragma unroll 1
  for (Index term = first; term < end; term += kBatch * blockDim.y) {
    typename Walk::Place places[kBatch];
    typename Walk::template Loaded<Grad> grads[kBatch];
    typename Walk::template Loaded<In> inputs[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      // Past the end, the thread loads its first term again, which is cheaper than a branch.
      const Index wanted = term + k * blockDim.y;
      places[k] = path.move(own, wanted < end ? wanted : term);
      grads[k] = walk.template load<Grad>(A::kGradOutput, places[k]);
      inputs[k] = {};
      if (sums.grad_gate) inputs[k] = walk.template load<In>(A::kInput, places[k]);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const bool is_wanted = term + k * blockDim.y < end;
      Real grad_input[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (is_wanted) own_sums[i] = multiply_add(grads[k][i], inputs[k][i], own_sums[i]);
        grad_input[i] = grads[k][i] * gate[i];
      }
      walk.template store<In>(A::kGradInput, places[k], grad_input, is_wanted);
    }
  }
  if (!sums.grad_gate) return;
  add_slices(own_sums, [&](int within, Real sum) {
    const int64_t column = int64_t{first_place} * N + within;
    if (sums.splits > 1) {
      if (column < sums.columns) sums.partials[split * sums.columns + column] = sum;
    } else if (const int64_t element = sums.template element<N>(column); element >= 0) {
      store_element(sums.grad_gate, element, sum);
    }
  });
}

// The threads along x have neighbouring columns, and the slices take the splits in turn.
template <class Real, int N>
__global__ void __launch_bounds__(kElementwiseThreads) gated_add_partials(GateSums<Real> sums) {
  constexpr int kLoads = 8;
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t element = sums.template element<N>(column);
  int splits = element < 0 ? 0 : sums.splits;
  asm volatile("" : "+r"(splits));  // keeps the work above from moving past the wait
  pdl_wait();
  pdl_launch_dependents();
  Real sum[1] = {};
#pragma unroll 1
  for (int split = threadIdx.y; split < splits; split += kLoads * blockDim.y) {
    Real loaded[kLoads] = {};
#pragma unroll
    for (int k = 0; k < kLoads; ++k) {
      const int own = split + k * blockDim.y;
      if (own < splits) loaded[k] = sums.partials[own * sums.columns + column];
    }
#pragma unroll
    for (Real partial : loaded) sum[0] += partial;
  }
  // With one sum for each thread, a thread of the first slice is handed its own column.
  add_slices(sum, [&](int, Real total) {
    if (element >= 0) store_element(sums.grad_gate, element, total);
  });
}

// Returns 0, or the size of the workspace if the given one is too small.
template <class In, class Grad, class Walk>
int64_t launch_backward(const GatedAddBackward& args, const Walk& walk,
                        const typename Walk::Path& path, Workspace workspace, Stream stream) {
  using Real = typename Walk::Real;
  const int64_t terms = std::max<int64_t>(args.terms, 1);
  // A block has no more slices than there are batches of terms, and no more lanes than places.
  const int most_slices = power_of_two(ceil_div(terms, kBatch), kElementwiseThreads / kLeastLanes);
  const int lanes = power_of_two(walk.places(), kElementwiseThreads / most_slices);
  const int slices = kElementwiseThreads / lanes;
  const int64_t blocks = ceil_div(walk.places(), lanes);
  const int64_t wanted_splits =
      std::max<int64_t>(kBackwardBlocks * device_facts(stream.device).sm_count / blocks, 1);
  const int64_t split_terms = round_up(ceil_div(terms, wanted_splits), slices * kBatch);
  const GateSums<Real> sums{{args.grad_gate, args.tensors[GatedAddBackward::kGate].dtype},
                            static_cast<Real*>(workspace.data),
                            int64_t{walk.places()} * Walk::N,
                            static_cast<int>(ceil_div(terms, split_terms)),
                            walk.spacing()};
  const bool has_partials = args.grad_gate && sums.splits > 1;
  const int64_t needed = has_partials ? sums.splits * sums.columns : 0;
  if (workspace.size < needed) return needed;

  using Index = typename Walk::Index;
  Launch(dim3(blocks, sums.splits), dim3(lanes, slices), stream)
      .run(gated_add_backward<In, Grad, Walk>, walk, path, Index(args.terms), Index(split_terms),
           sums);
  if (has_partials) {
    // With many splits, a block has fewer columns and more slices, so its threads load only once.
    const int columns = sums.splits > 64 ? 8 : kWarpSize;
    Launch(ceil_div(sums.columns, columns), dim3(columns, kElementwiseThreads / columns), stream)
        .run(gated_add_partials<Real, Walk::N>, sums);
  }
  return 0;
}

}  // namespace

void launch(const GatedAdd& args, Stream stream) {
  const auto run = [&](auto in, auto residual, const auto& walk) {
    using Walk = std::decay_t<decltype(walk)>;
    Grid(walk.places(), false, stream)
        .run(stream, gated_add_forward<decltype(in), decltype(residual), Walk>, walk);
  };
  choose_kernel(
      args, GatedAdd::kInput, GatedAdd::kResidual,
      [&](auto in, auto residual) {
        const PackWalk<GatedAdd, kPackSize<decltype(in), decltype(residual)>> walk(args);
        if (walk.fits()) run(in, residual, walk);
        return walk.fits();
      },
      [&](auto real) { run(real, real, ElementWalk<GatedAdd, decltype(real)>(args)); });
}

int64_t launch(const GatedAddBackward& args, Workspace workspace, Stream stream) {
  using A = GatedAddBackward;
  int64_t needed = 0;
  choose_kernel(
      args, A::kInput, A::kGradOutput,
      [&](auto in, auto grad) {
        using In = decltype(in);
        using Grad = decltype(grad);
        if constexpr (sizeof(In) <= sizeof(Grad)) {
          using Walk = PackWalk<A, kPackSize<In, Grad>>;
          const Walk walk(args);
          const typename Walk::Path path(args.summed);
          if (walk.fits() && path.fits()) {
            needed = launch_backward<In, Grad>(args, walk, path, workspace, stream);
            return true;
          }
        }
        return false;
      },
      [&](auto real) {
        using Real = decltype(real);
        using Walk = ElementWalk<A, Real>;
        needed = launch_backward<Real, Real>(args, Walk(args), typename Walk::Path(args.summed),
                                             workspace, stream);
      });
  return needed;
}

}  // namespace torch_ops::cuda
