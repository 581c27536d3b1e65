// Gives the C++ code the positions of operands, options and saved tensors that Python has declared.
//
// Python states the fields of each record once: in a NamedTuple, in a function's signature, or in a
// tuple of names. The C++ code names the record by its import path, and the fields that it uses:
//
//   TORCH_OPS_RECORD(kOptions, "torch_ops._ops.norm.group.reference:Options",
//                    num_groups, eps, silu);
//
// When the layer is loaded, `bind_to_python` looks these names up. From then on `kOptions.eps` is
// the position of that field, so a call pays for no lookup. The layer refuses to load if Python
// lacks one of the names, or has a field that is not named here.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

namespace torch_ops::eager {

using Position = uint8_t;
constexpr size_t kMostFields = 24;

// What the C++ code knows about a record as a whole.
struct Layout {
  struct Type {
    // The first letter of the field's type in a schema.
    enum Kind : char { kTensor = 'T', kInteger = 'i', kReal = 'f', kBool = 'b' } kind;
    bool may_be_none;
  };
  Type types[kMostFields];
  uint8_t size;     // the number of fields
  uint8_t tensors;  // the number of tensors that the record starts with
};

// Everything that the C++ code takes from Python by name. It is filled in by static initializers.
struct Requests {
  struct Record {
    const char *path, *names;
    bool names_all;
    Layout* layout;  // A position for each name follows it in memory.
  };
  struct Constant {
    const char* path;
    int64_t* value;
  };
  std::vector<Record> records;
  std::vector<Constant> constants;
  std::vector<const char*> gradients;
};

inline Requests& requests() {
  static Requests all;
  return all;
}

inline bool request(Requests::Record record) {
  requests().records.push_back(record);
  return true;
}

#define TORCH_OPS_DECLARE_RECORD(variable, path, names_all, ...) \
  inline struct variable##Positions {                            \
    Layout layout;                                               \
    Position __VA_ARGS__;                                        \
  } variable;                                                    \
  inline const bool variable##IsRequested =                      \
      request({path, #__VA_ARGS__, names_all, &variable.layout})

// Declares a record whose fields the C++ code handles one by one. The order of the names is free.
#define TORCH_OPS_RECORD(variable, path, ...) \
  TORCH_OPS_DECLARE_RECORD(variable, path, true, __VA_ARGS__)

// Declares some fields of a record that the C++ code otherwise only passes on to a native op.
#define TORCH_OPS_PART_OF_RECORD(variable, path, ...) \
  TORCH_OPS_DECLARE_RECORD(variable, path, false, __VA_ARGS__)

// An integer that is defined in Python, and read when the layer is loaded.
class Constant {
 public:
  explicit Constant(const char* path) { requests().constants.push_back({path, &value_}); }
  Constant(const Constant&) = delete;

  int64_t operator*() const { return value_; }

 private:
  int64_t value_ = 0;
};

inline void bind_record(const Requests::Record& record, pybind11::handle locate_fields) {
  pybind11::list names;
  std::istringstream listed(record.names);
  for (std::string name; std::getline(listed >> std::ws, name, ',');) names.append(name);
  const auto [positions, types, tensors] =
      locate_fields(record.path, names, record.names_all)
          .cast<std::tuple<std::vector<Position>, std::vector<std::string>, uint8_t>>();
  TORCH_CHECK(types.size() <= kMostFields, record.path, " has more fields than kMostFields");
  Layout& layout = *record.layout;
  for (size_t i = 0; i < types.size(); ++i) {
    layout.types[i] = {Layout::Type::Kind(types[i][0]), types[i].find('?') != std::string::npos};
  }
  layout.size = types.size();
  layout.tensors = tensors;
  static_assert(alignof(Layout) == 1 && sizeof(Position) == 1, "a record must have no padding");
  std::memcpy(reinterpret_cast<std::byte*>(&layout) + sizeof layout, positions.data(),
              positions.size());
}

// Answers every request, with the functions that torch_ops/_core/eager.py hands over. Those raise
// an error if the two languages do not match.
inline void bind_to_python(const pybind11::dict& python, int most_inputs) {
  for (const auto& record : requests().records) bind_record(record, python["locate_fields"]);
  for (const auto& [path, value] : requests().constants) {
    *value = python["resolve"](path).cast<int64_t>();
  }
  for (const char* path : requests().gradients) python["find_gradient"](path, most_inputs);
}

}  // namespace torch_ops::eager
