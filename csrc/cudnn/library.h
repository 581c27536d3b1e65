// Loads cuDNN 9 at run time, and calls its functions with their status checked. Nothing links
// against cuDNN, so the process can use the copy that torch has loaded.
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

// Looks up a cuDNN function by its name, and gives it the type that cudnn.h declares.
#define TORCH_OPS_CUDNN_SYMBOL(function) \
  reinterpret_cast<decltype(&function)>(torch_ops::cudnn::find_symbol(#function))

// Calls a cuDNN function, and throws if it fails.
#define TORCH_OPS_CALL_CUDNN(function, ...) \
  torch_ops::cudnn::check(TORCH_OPS_CUDNN_SYMBOL(function)(__VA_ARGS__), #function)

// Defines the class `Name`, which creates a cudnn<Name>_t and destroys it again.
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

// Returns the value that `choices` lists for `key`. Throws std::invalid_argument if there is none.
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

// Loads cuDNN, and must be called before any cuDNN function. `path` is the path of libcudnn.so.9,
// or just that file name.
inline void open_library(const char* path) {
  void* opened = open(path);
  Dl_info found;
  if (!dladdr(dlsym(opened, "cudnnGetVersion"), &found)) {
    throw std::runtime_error(std::string(path) + " is not cuDNN");
  }
  // libcudnn loads its sublibraries on first use, and aborts the process if one is missing. Loading
  // them here turns that into an exception.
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

// Throws std::runtime_error with cuDNN's own message, unless `status` is success.
inline void check(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[512] = "";
  TORCH_OPS_CUDNN_SYMBOL(cudnnGetLastErrorString)(detail, sizeof(detail));
  throw std::runtime_error(std::string(function) + " failed with " +
                           TORCH_OPS_CUDNN_SYMBOL(cudnnGetErrorString)(status) +
                           (*detail ? ": " : "") + detail);
}

// Returns `value` as an int. Throws std::invalid_argument unless it lies in [low, high].
inline int within(const std::string& name, int64_t value, int64_t low, int64_t high = kIntLimit) {
  if (value >= low && value <= high) return value;
  const std::string problem = value < low ? " is below cuDNN's limit of " + std::to_string(low)
                                          : " is above cuDNN's limit of " + std::to_string(high);
  throw std::invalid_argument(name + " (" + std::to_string(value) + ")" + problem);
}

// Returns cuDNN's data type for the name of a torch dtype.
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
