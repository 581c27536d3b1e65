// What cuDNN says about an RNN's memory. The queries need a handle, and so a GPU.
#pragma once

#include "cudnn/library.h"

namespace torch_ops::cudnn {

// torch_ops.rnn.RNNSpec.
struct RnnSpec {
  const char *cell, *bias_mode, *dtype;
  int64_t input_size, hidden_size, num_layers, bidirectional, proj_size;
};

// These throw std::invalid_argument for what is beyond cuDNN's limits, and call nothing.
void check_limits(const RnnSpec& spec);
void check_batch(int64_t seq_len, int64_t batch_size);

size_t weight_bytes(cudnnHandle_t handle, const RnnSpec& spec);

struct TempBytes {
  size_t workspace, reserve;
};

TempBytes temp_bytes(cudnnHandle_t handle, const RnnSpec& spec, int64_t seq_len, int64_t batch_size,
                     bool training);

// A matrix or a bias vector in the weight buffer. One that does not exist has no elements.
struct Place {
  int64_t first_byte, elements;
};

struct GatePlaces {
  Place matrix, bias;
};

// `pseudo_layer` counts layers and directions. `gate` counts the input's gates, then the recurrent
// ones, then the projection.
GatePlaces gate_places(cudnnHandle_t handle, const RnnSpec& spec, int64_t pseudo_layer,
                       int64_t gate);

}  // namespace torch_ops::cudnn
