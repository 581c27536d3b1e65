// Tries the dynamic schemes' kernels, the fastest first.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {

bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
            Stream stream) {
  if (launch_resident(pass, scheme, layout, stream)) return true;
  if (scheme.after_float8) return false;
  if (!launch_crosswise(pass, scheme, layout, stream) &&
      !launch_tiles(pass, scheme, layout, stream)) {
    launch_streaming(pass, scheme, layout, stream);
  }
  return true;
}

}  // namespace torch_ops::cuda
