// Tensor descriptors. They need no GPU.
#pragma once

#include "cudnn/library.h"

namespace torch_ops::cudnn {

TORCH_OPS_CUDNN_OWNER(TensorDescriptor);

struct Geometry {
  int64_t rank;
  int64_t sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
};

// With a `format` of "nchw" or "nhwc", through cuDNN's call for dense tensors of rank 4. With "nd",
// through the one that takes strides. The caller owns the result.
cudnnTensorDescriptor_t create_tensor_descriptor(std::string_view dtype, std::string_view format,
                                                 const Geometry& geometry);

Geometry read_geometry(cudnnTensorDescriptor_t descriptor);

}  // namespace torch_ops::cudnn
