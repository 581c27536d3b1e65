// cuDNN 9, found at run time, and checked calls of it.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

static_assert(CUDNN_MAJOR == 9, "the helper is written for cuDNN 9");

namespace torch_ops::cudnn {

// Comes before any call. `path` is that of libcudnn.so.9, or its bare name.
void open_library(const char* path);

size_t version();

void* find_symbol(const char* name);

// Throws, with cuDNN's own text, unless `status` is success.
void check(cudnnStatus_t status, const char* function);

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

// Throws std::invalid_argument unless `value` lies in [low, high].
int within(const std::string& name, int64_t value, int64_t low, int64_t high = kIntLimit);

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

// From torch's name for it.
cudnnDataType_t data_type(std::string_view dtype);

}  // namespace torch_ops::cudnn
