// The CUDA entry point of the dynamic schemes. It tries the kernels from the fastest to the most
// general, and launches the first that takes the call.
#include "quant/dynamic/cuda/passes.cuh"

namespace torch_ops::cuda {

bool launch(const SchemePass& pass, const Scheme& scheme, const GroupLayout& layout,
            Stream stream) {
  if (scheme.searches) {
    launch_search(pass, scheme, layout, stream);
    return true;
  }
  if (launch_resident(pass, scheme, layout, stream)) return true;
  // Only the resident kernel runs both stages at once. Otherwise the caller launches each by
  // itself.
  if (scheme.after_float8) return false;
  if (!launch_crosswise(pass, scheme, layout, stream) &&
      !launch_tiles(pass, scheme, layout, stream)) {
    launch_streaming(pass, scheme, layout, stream);
  }
  return true;
}

}  // namespace torch_ops::cuda
