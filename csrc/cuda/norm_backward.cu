#include "cuda/norm_backward_resident.cuh"
#include "cuda/norm_backward_streaming.cuh"

namespace torch_ops::cuda {

void launch(const NormBackward& args, Queue queue) {
  dispatch_norm(args.shape, [&](auto in, auto grad, auto parameter) {
    using In = decltype(in);
    using Grad = decltype(grad);
    if (!try_backward_resident<In, Grad>(args, queue))
      run_backward_streaming<In, Grad, decltype(parameter)>(args, queue);
  });
}

}  // namespace torch_ops::cuda
