// The CUDA kernels of the backward pass that works from the mask. They compute the straight-through
// gradient, which is the incoming gradient with zeros where an element was clipped.
#include "core/cuda/runtime.cuh"
#include "quant/static/cuda/elementwise.cuh"
#include "quant/static/cuda/plan.h"

namespace torch_ops::cuda {
namespace {

// Returns the mask's bits from the element at `index` to the end of its byte.
TORCH_OPS_DEVICE uint32_t mask_bits(const uint8_t* mask, int64_t index) {
  return mask[index >> 3] >> (index & 7);
}

template <class T, template <class> class Tensor>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_backward(const __grid_constant__ Tensor<T> grad, const DenseTensor<T> grad_input,
                           int64_t count, const uint8_t* mask) {
  pdl_wait();
  with_own_pack<kPackSize<T>>(count, [&](int64_t index, int available) {
    const uint32_t bits = available > 0 ? mask_bits(mask, index) : 0;
    grad_input.store(index, available, keep_elements(grad.load(index, available), bits));
  });
}

// The layout of an incoming gradient that is contiguous along another dimension than the result.
// Both tensors are cut into `count` squares, each side of which is a pack long.
struct Crossing {
  // Maps a square's number to the offsets of its first element in the gradient and in the result.
  Layout<2, kMaxQuantDims + 2> squares;
  int64_t count;
  // The distance between a square's packs in each tensor.
  int64_t grad_pitch, result_pitch;
};

// A thread loads a square of N by N elements, and transposes it in registers.
template <class T>
__global__ void __launch_bounds__(kQuantThreads)
    fake_quantize_backward_crosswise(const T* grad, T* grad_input, const uint8_t* mask,
                                     const __grid_constant__ Crossing crossing) {
  constexpr int N = kPackSize<T>;
  pdl_wait();
  const int64_t number = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (number >= crossing.count) return;
  const Offsets<2> corner = crossing.squares.run_within(number).offsets;
  Pack<T, N> square[N];
  uint32_t bits[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    square[i] = load_once<N>(grad + corner[0] + i * crossing.grad_pitch);
    bits[i] = mask_bits(mask, corner[1] + i * crossing.result_pitch);
  }
#pragma unroll
  for (int row = 0; row < N; ++row) {
    T elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = square[i].element(row);
    store(grad_input + corner[1] + row * crossing.result_pitch,
          keep_elements(Pack<T, N>::of_elements(elements), bits[row]));
  }
}

// Returns nothing unless the gradient is transposed, and both tensors consist of aligned squares of
// `side` by `side` elements.
std::optional<Crossing> find_crossing(const QuantPass& pass, int side) {
  const QuantLayout& layout = pass.source_layout;
  int64_t result_strides[kMaxQuantDims] = {1};
  int along = 0;  // the gradient's contiguous dimension
  for (int dim = 1; dim < layout.rank(); ++dim) {
    result_strides[dim] = result_strides[dim - 1] * layout.size(dim - 1);
    if (layout.strides(dim)[0] == 1) along = dim;
  }
  if (along == 0 || layout.size(0) % side || layout.size(along) % side) return std::nullopt;
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (dim != along && layout.strides(dim)[0] % side) return std::nullopt;
  }
  if (!is_pack_aligned(pass.source)) return std::nullopt;

  Crossing crossing{{}, pass.count / (side * side), layout.strides(0)[0], result_strides[along]};
  const auto add = [&](int dim, int64_t size, int64_t step) {
    crossing.squares.add_outer(size, {layout.strides(dim)[0] * step, result_strides[dim] * step});
  };
  const int64_t columns = layout.size(0) / side, rows = layout.size(along) / side;
  const int64_t tile_columns = tile_side(columns), tile_rows = tile_side(rows);
  add(0, tile_columns, side);
  add(along, tile_rows, side);
  add(0, columns / tile_columns, side * tile_columns);
  add(along, rows / tile_rows, side * tile_rows);
  for (int dim = 1; dim < layout.rank(); ++dim) {
    if (dim != along) add(dim, layout.size(dim), 1);
  }
  return crossing;
}

template <class T>
void launch_on(const QuantBackward& args, Stream stream) {
  constexpr int N = kPackSize<T>;
  const QuantPass& pass = args.pass;
  const auto run = [&](int64_t threads, auto kernel, const auto&... arguments) {
    Launch(ceil_div(threads, kQuantThreads), kQuantThreads, stream).run(kernel, arguments...);
  };
  const auto grad_input = DenseTensor<T>::of(pass.destination, pass.destination_layout);
  const auto run_packs = [&](auto kernel, const auto& grad) {
    run(ceil_div(pass.count, N), kernel, grad, grad_input, pass.count, args.mask);
  };
  if (DenseTensor<T>::fits(pass.source, pass.source_layout)) {
    run_packs(fake_quantize_backward<T, DenseTensor>,
              DenseTensor<T>::of(pass.source, pass.source_layout));
  } else if (SlicedTensor<T>::fits(pass.source, pass.source_layout)) {
    run_packs(fake_quantize_backward<T, SlicedTensor>,
              SlicedTensor<T>::of(pass.source, pass.source_layout));
  } else if (const std::optional<Crossing> crossing = find_crossing(pass, N)) {
    run(crossing->count, fake_quantize_backward_crosswise<T>, static_cast<const T*>(pass.source),
        grad_input.data, args.mask, *crossing);
  } else {
    run_packs(fake_quantize_backward<T, StridedTensor>,
              StridedTensor<T>::of(pass.source, pass.source_layout));
  }
}

}  // namespace

void launch(const QuantBackward& args, Stream stream) {
  dispatch_floating(args.pass.dtype, [&](auto element) {
    // The kernels only copy or zero elements, so those for float16 serve bfloat16 too.
    using T = decltype(element);
    launch_on<std::conditional_t<sizeof(T) == 2, Half, T>>(args, stream);
  });
}

}  // namespace torch_ops::cuda
