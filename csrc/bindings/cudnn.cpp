// The C interface of our cuDNN library, which torch_ops/_core/cudnn_library.py calls through
// ctypes. It takes only plain data and no tensors, so it does not depend on torch.
#include "cudnn/rnn.h"
#include "cudnn/tensor_descriptor.h"

using namespace torch_ops::cudnn;

namespace {

enum Outcome { kDone, kBadArgument, kFailed };

thread_local std::string last_error;

// Runs `body`, and turns an exception into an Outcome. Python then gets the message from
// `torch_ops_last_error`.
template <class Body>
int guarded(Body body) {
  try {
    body();
    return kDone;
  } catch (const std::invalid_argument& error) {
    last_error = error.what();
    return kBadArgument;
  } catch (const std::exception& error) {
    last_error = error.what();
    return kFailed;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* torch_ops_last_error() {
  return last_error.c_str();
}

int torch_ops_open_cudnn(const char* path, size_t* loaded_version) {
  return guarded([&] {
    open_library(path);
    *loaded_version = version();
  });
}

int torch_ops_create_descriptor(const char* dtype, const char* format, const Geometry* geometry,
                                cudnnTensorDescriptor_t* descriptor) {
  return guarded([&] { *descriptor = create_tensor_descriptor(dtype, format, *geometry); });
}

int torch_ops_read_descriptor(cudnnTensorDescriptor_t descriptor, Geometry* geometry) {
  return guarded([&] { *geometry = read_geometry(descriptor); });
}

int torch_ops_destroy_descriptor(cudnnTensorDescriptor_t descriptor) {
  return guarded([&] { TORCH_OPS_CALL_CUDNN(cudnnDestroyTensorDescriptor, descriptor); });
}

// Creates a handle for the current GPU.
int torch_ops_create_handle(cudnnHandle_t* handle) {
  return guarded([&] { TORCH_OPS_CALL_CUDNN(cudnnCreate, handle); });
}

int torch_ops_check_limits(const RnnSpec* spec, int64_t seq_len, int64_t batch_size) {
  return guarded([&] {
    check_limits(*spec);
    check_batch(seq_len, batch_size);
  });
}

int torch_ops_weight_bytes(cudnnHandle_t handle, const RnnSpec* spec, size_t* bytes) {
  return guarded([&] { *bytes = weight_bytes(handle, *spec); });
}

int torch_ops_temp_bytes(cudnnHandle_t handle, const RnnSpec* spec, int64_t seq_len,
                         int64_t batch_size, int64_t training, TempBytes* bytes) {
  return guarded([&] { *bytes = temp_bytes(handle, *spec, seq_len, batch_size, training); });
}

int torch_ops_gate_places(cudnnHandle_t handle, const RnnSpec* spec, int64_t pseudo_layer,
                          int64_t gate, GatePlaces* places) {
  return guarded([&] { *places = gate_places(handle, *spec, pseudo_layer, gate); });
}
}
#pragma GCC visibility pop
