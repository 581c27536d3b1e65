#include "cudnn/library.h"

#include <dlfcn.h>

namespace torch_ops::cudnn {
namespace {

void* library = nullptr;

void* open(const std::string& path) {
  void* opened = dlopen(path.c_str(), RTLD_LAZY);
  if (!opened) throw std::runtime_error(std::string("cuDNN 9 cannot be loaded: ") + dlerror());
  return opened;
}

}  // namespace

void open_library(const char* path) {
  void* opened = open(path);
  Dl_info found;
  if (!dladdr(dlsym(opened, "cudnnGetVersion"), &found)) {
    throw std::runtime_error(std::string(path) + " is not cuDNN");
  }
  // libcudnn loads its parts on first use, and aborts the process if one is missing.
  const std::string file = found.dli_fname, folder = file.substr(0, file.rfind('/') + 1);
  for (const char* part : {"graph", "ops", "adv"}) open(folder + "libcudnn_" + part + ".so.9");
  library = opened;
}

size_t version() {
  return TORCH_OPS_CUDNN_SYMBOL(cudnnGetVersion)();
}

void* find_symbol(const char* name) {
  if (!library) throw std::runtime_error("cuDNN has not been loaded");
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("this cuDNN has no ") + name);
  return symbol;
}

void check(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  TORCH_OPS_CUDNN_SYMBOL(cudnnGetLastErrorString)(detail, sizeof(detail));
  throw std::runtime_error(std::string(function) + " failed with " +
                           TORCH_OPS_CUDNN_SYMBOL(cudnnGetErrorString)(status) +
                           (*detail ? ": " : "") + detail);
}

int within(const std::string& name, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return value;
  const std::string problem = value < low ? " is below cuDNN's limit of " + std::to_string(low)
                                          : " is above cuDNN's limit of " + std::to_string(high);
  throw std::invalid_argument(name + " (" + std::to_string(value) + ")" + problem);
}

cudnnDataType_t data_type(std::string_view dtype) {
  return choose<cudnnDataType_t>("dtype", dtype,
                                 {{"float16", CUDNN_DATA_HALF},
                                  {"bfloat16", CUDNN_DATA_BFLOAT16},
                                  {"float32", CUDNN_DATA_FLOAT},
                                  {"float64", CUDNN_DATA_DOUBLE},
                                  {"int8", CUDNN_DATA_INT8},
                                  {"uint8", CUDNN_DATA_UINT8},
                                  {"int32", CUDNN_DATA_INT32}});
}

}  // namespace torch_ops::cudnn
