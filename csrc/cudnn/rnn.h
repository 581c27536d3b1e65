// Asks cuDNN about an RNN's memory: the size of its weight buffer, the place of each weight in it,
// and the sizes of its temporary buffers. These queries need a cuDNN handle, and so a GPU.
#pragma once

#include <vector>

#include "cudnn/tensor_descriptor.h"

namespace torch_ops::cudnn {

// The fields of `torch_ops.rnn.RNNSpec`, as Python passes them through ctypes.
struct RnnSpec {
  const char *cell, *bias_mode, *dtype;
  int64_t input_size, hidden_size, num_layers, bidirectional, proj_size;
};

struct TempBytes {
  size_t workspace, reserve;
};

// The place of a matrix or a bias vector in the weight buffer. If the RNN does not have that
// tensor, `elements` is 0.
struct Place {
  int64_t first_byte, elements;
};

struct GatePlaces {
  Place matrix, bias;
};

TORCH_OPS_CUDNN_OWNER(DropoutDescriptor);
TORCH_OPS_CUDNN_OWNER(RNNDescriptor);
TORCH_OPS_CUDNN_OWNER(RNNDataDescriptor);

constexpr int64_t kMostSteps = 65535;

// `check_limits` and `check_batch` throw std::invalid_argument for sizes beyond cuDNN's limits.
// They do not call cuDNN, so they work without it.
inline void check_limits(const RnnSpec& spec) {
  within("input_size", spec.input_size, 1);
  within("hidden_size", spec.hidden_size, 1);
  within("num_layers", spec.num_layers, 1);
  within("proj_size", spec.proj_size, 0, spec.hidden_size);
}

inline void check_batch(int64_t seq_len, int64_t batch_size) {
  within("seq_len", seq_len, 1, kMostSteps);
  within("batch_size", batch_size, 1);
  if (seq_len * batch_size > kIntLimit) {
    throw std::invalid_argument("seq_len times batch_size (" +
                                std::to_string(seq_len * batch_size) + ") is above the limit of " +
                                std::to_string(kIntLimit));
  }
}

// Owns an RNN descriptor. It is set up as torch sets one up for padded batches, with the standard
// algorithm, TF32 allowed and no dropout.
class Rnn {
 public:
  Rnn(cudnnHandle_t handle, const RnnSpec& spec) {
    check_limits(spec);
    const auto cell = choose<cudnnRNNMode_t>("cell", spec.cell,
                                             {{"lstm", CUDNN_LSTM},
                                              {"gru", CUDNN_GRU},
                                              {"tanh", CUDNN_RNN_TANH},
                                              {"relu", CUDNN_RNN_RELU}});
    const auto bias = choose<cudnnRNNBiasMode_t>("bias_mode", spec.bias_mode,
                                                 {{"none", CUDNN_RNN_NO_BIAS},
                                                  {"input", CUDNN_RNN_SINGLE_INP_BIAS},
                                                  {"recurrent", CUDNN_RNN_SINGLE_REC_BIAS},
                                                  {"double", CUDNN_RNN_DOUBLE_BIAS}});
    const cudnnDataType_t type = data_type(spec.dtype);
    TORCH_OPS_CALL_CUDNN(cudnnSetDropoutDescriptor, dropout_, handle, 0, nullptr, 0, 0);
    TORCH_OPS_CALL_CUDNN(
        cudnnSetRNNDescriptor_v8, descriptor_, CUDNN_RNN_ALGO_STANDARD, cell, bias,
        spec.bidirectional ? CUDNN_BIDIRECTIONAL : CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT, type,
        type == CUDNN_DATA_DOUBLE ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT,
        type == CUDNN_DATA_HALF ? CUDNN_TENSOR_OP_MATH : CUDNN_DEFAULT_MATH, spec.input_size,
        spec.hidden_size, spec.proj_size ? spec.proj_size : spec.hidden_size, spec.num_layers,
        dropout_, CUDNN_RNN_PADDED_IO_ENABLED);
  }

  operator cudnnRNNDescriptor_t() const { return descriptor_; }

  size_t weight_bytes(cudnnHandle_t handle) const {
    size_t bytes;
    TORCH_OPS_CALL_CUDNN(cudnnGetRNNWeightSpaceSize, handle, descriptor_, &bytes);
    return bytes;
  }

 private:
  DropoutDescriptor dropout_;
  RNNDescriptor descriptor_;
};

inline size_t weight_bytes(cudnnHandle_t handle, const RnnSpec& spec) {
  return Rnn(handle, spec).weight_bytes(handle);
}

inline TempBytes temp_bytes(cudnnHandle_t handle, const RnnSpec& spec, int64_t seq_len,
                            int64_t batch_size, bool training) {
  check_batch(seq_len, batch_size);
  const Rnn rnn(handle, spec);
  const std::vector<int> lengths(batch_size, seq_len);
  RNNDataDescriptor input;
  TORCH_OPS_CALL_CUDNN(cudnnSetRNNDataDescriptor, input, data_type(spec.dtype),
                       CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_UNPACKED, seq_len, batch_size,
                       spec.input_size, lengths.data(), nullptr);
  TempBytes bytes{};
  TORCH_OPS_CALL_CUDNN(cudnnGetRNNTempSpaceSizes, handle, rnn,
                       training ? CUDNN_FWD_MODE_TRAINING : CUDNN_FWD_MODE_INFERENCE, input,
                       &bytes.workspace, &bytes.reserve);
  return bytes;
}

// Returns where one gate's matrix and bias lie in the weight buffer. `pseudo_layer` numbers each
// direction of each layer. `gate` numbers the gates of the input first, then the recurrent gates,
// and then the projection.
inline GatePlaces gate_places(cudnnHandle_t handle, const RnnSpec& spec, int64_t pseudo_layer,
                              int64_t gate) {
  const Rnn rnn(handle, spec);
  // cuDNN only adds offsets to the buffer's address and never reads it, so any aligned address will
  // do.
  constexpr uintptr_t kBuffer = 1 << 20;
  TensorDescriptor matrix, bias;
  void *matrix_address = nullptr, *bias_address = nullptr;
  TORCH_OPS_CALL_CUDNN(cudnnGetRNNWeightParams, handle, rnn,
                       within("pseudo_layer", pseudo_layer, 0), rnn.weight_bytes(handle),
                       reinterpret_cast<void*>(kBuffer), within("gate", gate, 0), matrix,
                       &matrix_address, bias, &bias_address);
  const auto place = [](cudnnTensorDescriptor_t descriptor, void* address) {
    if (!address) return Place{};
    const Geometry geometry = read_geometry(descriptor);
    Place found{static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) - kBuffer), 1};
    for (int dim = 0; dim < geometry.rank; ++dim) found.elements *= geometry.sizes[dim];
    return found;
  };
  return {place(matrix, matrix_address), place(bias, bias_address)};
}

}  // namespace torch_ops::cudnn
