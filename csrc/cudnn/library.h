// cuDNN 9, found at run time, and checked calls of it.
#pragma once

#include <cudnn.h>
#include <dlfcn.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

static_assert(CUDNN_MAJOR == 9, "the helper is written for cuDNN 9");

namespace torch_ops::cudnn {

#define TORCH_OPS_CUDNN_SYMBOL(function) \
  reinterpret_cast<decltype(&function)>(torch_ops::cudnn::find_symbol(#function))

#define TORCH_OPS_CALL_CUDNN(function, ...) \
  torch_ops::cudnn::check(TORCH_OPS_CUDNN_SYMBOL(function)(__VA_ARGS__), #function)

// Defines the class `Name`, which owns a new cudnn<Name>_t.
#define TORCH_OPS_CUDNN_OWNER(Name)                                                      \
  class Name {                                                                           \
   public:                                                                               \
    Name() { TORCH_OPS_CALL_CUDNN(cudnnCreate##Name, &raw_); }                           \
    Name(const Name&) = delete;                                                          \
    ~Name() {                                                                            \
      if (raw_) destroy_(raw_);                                                          \
    }                                                                                    \
    operator cudnn##Name##_t() const { return raw_; }                                    \
    cudnn##Name##_t release() { return std::exchange(raw_, {}); }                        \
                                                                                         \
   private:                                                                              \
    decltype(&cudnnDestroy##Name) destroy_ = TORCH_OPS_CUDNN_SYMBOL(cudnnDestroy##Name); \
    cudnn##Name##_t raw_ = nullptr;                                                      \
  }

// cuDNN takes 32-bit sizes, and some of its functions do not notice an overflow.
constexpr int64_t kIntLimit = INT32_MAX;

// Throws std::invalid_argument for a `key` that is not among the `choices`.
template <class Value>
Value choose(const char* name, std::string_view key,
             std::initializer_list<std::pair<std::string_view, Value>> choices) {
  std::string known;
  for (const auto& [choice, value] : choices) {
    if (choice == key) return value;
    known.append(known.empty() ? "" : ", ").append(choice);
  }
  throw std::invalid_argument(std::string(name) + " must be one of " + known + ", got " +
                              std::string(key));
}

inline void* library = nullptr;

inline void* open(const std::string& path) {
  void* opened = dlopen(path.c_str(), RTLD_LAZY);
  if (!opened) throw std::runtime_error(std::string("cuDNN 9 cannot be loaded: ") + dlerror());
  return opened;
}

// Comes before any call. `path` is that of libcudnn.so.9, or its bare name.
inline void open_library(const char* path) {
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

inline void* find_symbol(const char* name) {
  if (!library) throw std::runtime_error("cuDNN has not been loaded");
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("this cuDNN has no ") + name);
  return symbol;
}

inline size_t version() {
  return TORCH_OPS_CUDNN_SYMBOL(cudnnGetVersion)();
}

// Throws, with cuDNN's own text, unless `status` is success.
inline void check(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  TORCH_OPS_CUDNN_SYMBOL(cudnnGetLastErrorString)(detail, sizeof(detail));
  throw std::runtime_error(std::string(function) + " failed with " +
                           TORCH_OPS_CUDNN_SYMBOL(cudnnGetErrorString)(status) +
                           (*detail ? ": " : "") + detail);
}

// Throws std::invalid_argument unless `value` lies in [low, high].
inline int within(const std::string& name, int64_t value, int64_t low, int64_t high = kIntLimit) {
  if (value >= low && value <= high) return value;
  const std::string problem = value < low ? " is below cuDNN's limit of " + std::to_string(low)
                                          : " is above cuDNN's limit of " + std::to_string(high);
  throw std::invalid_argument(name + " (" + std::to_string(value) + ")" + problem);
}

// From torch's name for it.
inline cudnnDataType_t data_type(std::string_view dtype) {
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
