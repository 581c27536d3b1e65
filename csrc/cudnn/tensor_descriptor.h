// Creates cuDNN's tensor descriptors and reads them back. Neither needs a GPU.
#pragma once

#include "cudnn/library.h"

namespace torch_ops::cudnn {

TORCH_OPS_CUDNN_OWNER(TensorDescriptor);

struct Geometry {
  int64_t rank;
  int64_t sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
};

// Returns a new descriptor, which the caller must destroy. A `format` of "nchw" or "nhwc" uses
// cuDNN's function for dense tensors of rank 4. A `format` of "nd" uses the one that takes strides.
inline cudnnTensorDescriptor_t create_tensor_descriptor(std::string_view dtype,
                                                        std::string_view format,
                                                        const Geometry& geometry) {
  const cudnnDataType_t type = data_type(dtype);
  const int rank = within("the tensor's rank", geometry.rank, 2, CUDNN_DIM_MAX);
  const auto of_dim = [](const char* what, int dim) {
    return std::string("the ") + what + " of the tensor's dimension " + std::to_string(dim);
  };
  int sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
  for (int dim = 0; dim < rank; ++dim) {
    sizes[dim] = within(of_dim("size", dim), geometry.sizes[dim], 1);
  }
  int64_t span = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    strides[dim] = within(of_dim("stride", dim), geometry.strides[dim], sizes[dim] > 1);
    span = within("the tensor's span in elements", span + (sizes[dim] - 1L) * strides[dim], 1);
  }

  TensorDescriptor descriptor;
  if (format == "nd") {
    TORCH_OPS_CALL_CUDNN(cudnnSetTensorNdDescriptor, descriptor, type, rank, sizes, strides);
  } else {
    const auto layout = choose<cudnnTensorFormat_t>(
        "format", format, {{"nchw", CUDNN_TENSOR_NCHW}, {"nhwc", CUDNN_TENSOR_NHWC}});
    within("the tensor's rank", rank, 4, 4);
    int64_t elements = 1;
    for (int dim = 0; dim < rank; ++dim) {
      elements = within("the tensor's span in elements", elements * sizes[dim], 1);
    }
    TORCH_OPS_CALL_CUDNN(cudnnSetTensor4dDescriptor, descriptor, layout, type, sizes[0], sizes[1],
                         sizes[2], sizes[3]);
  }
  return descriptor.release();
}

inline Geometry read_geometry(cudnnTensorDescriptor_t descriptor) {
  cudnnDataType_t type;
  int rank, sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
  TORCH_OPS_CALL_CUDNN(cudnnGetTensorNdDescriptor, descriptor, CUDNN_DIM_MAX, &type, &rank, sizes,
                       strides);
  Geometry geometry{rank, {}, {}};
  for (int dim = 0; dim < rank; ++dim) {
    geometry.sizes[dim] = sizes[dim];
    geometry.strides[dim] = strides[dim];
  }
  return geometry;
}

}  // namespace torch_ops::cudnn
