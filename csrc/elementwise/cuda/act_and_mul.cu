// The CUDA kernels of the gated activation, activation(gate) * up.
#include "elementwise/cuda/walks.cuh"

namespace torch_ops::cuda {
namespace {

#include "elementwise/activations.inl"

template <GateActivation kActivation, class T, class Walk>
__global__ void __launch_bounds__(kElementwiseThreads, 4)
    act_and_mul_forward(Grid grid, const __grid_constant__ Walk walk) {
  using A = ActAndMul;
  const auto prefetch = [&](const auto& place) {
    for (int tensor : {A::kGate, A::kUp}) walk.template prefetch<T>(tensor, place);
  };
  with_own_place(grid, walk, prefetch, [&](const auto& place) {
    const auto gate = walk.template load<T>(A::kGate, place);
    const auto up = walk.template load<T>(A::kUp, place);
    Compute<T> output[Walk::N];
#pragma unroll
    for (int i = 0; i < Walk::N; ++i) output[i] = evaluate<kActivation, T>(gate[i]).value * up[i];
    walk.template store<T>(A::kOutput, place, output);
  });
}

template <GateActivation kActivation, class T, class Walk>
__global__ void __launch_bounds__(kElementwiseThreads, 4)
    act_and_mul_backward(Grid grid, const __grid_constant__ Walk walk) {
  using A = ActAndMulBackward;
  const auto prefetch = [&](const auto& place) {
    for (int tensor : {A::kGate, A::kUp, A::kGradOutput}) walk.template prefetch<T>(tensor, place);
  };
  with_own_place(grid, walk, prefetch, [&](const auto& place) {
    const auto gate = walk.template load<T>(A::kGate, place);
    const auto up = walk.template load<T>(A::kUp, place);
    const auto grad = walk.template load<T>(A::kGradOutput, place);
    Compute<T> grad_gate[Walk::N], grad_up[Walk::N];
#pragma unroll
    for (int i = 0; i < Walk::N; ++i) {
      const auto grads = act_and_mul_grads<kActivation, T>(grad[i], gate[i], up[i]);
      grad_gate[i] = grads.gate;
      grad_up[i] = grads.up;
    }
    walk.template store<T>(A::kGradGate, place, grad_gate);
    walk.template store<T>(A::kGradUp, place, grad_up);
  });
}

template <class T, class Args, class Walk>
void launch_on(const Args& args, const Walk& walk, Stream stream) {
  constexpr bool kIsBackward = std::is_same_v<Args, ActAndMulBackward>;
  const Grid grid(walk.places(), kIsBackward, stream);
  dispatch_activation(args.activation, [&](auto activation) {
    constexpr GateActivation kActivation = decltype(activation)::value;
    if constexpr (kIsBackward) {
      grid.run(stream, act_and_mul_backward<kActivation, T, Walk>, walk);
    } else {
      grid.run(stream, act_and_mul_forward<kActivation, T, Walk>, walk);
    }
  });
}

template <class Args>
void launch_pass(const Args& args, Stream stream) {
  dispatch_floating(args.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) < sizeof(double)) {
      const PackWalk<Args, kPackSize<T>> packs(args);
      if (packs.fits()) return launch_on<T>(args, packs, stream);
    }
    launch_on<T>(args, ElementWalk<Args, Compute<T>>(args), stream);
  });
}

}  // namespace

void launch(const ActAndMul& args, Stream stream) {
  launch_pass(args, stream);
}

void launch(const ActAndMulBackward& args, Stream stream) {
  launch_pass(args, stream);
}

}  // namespace torch_ops::cuda
