// Converts the Python arguments of a call, and declines every call that is not a usual one.
//
// A usual call has valid arguments of the plain Python types, and tensors that are neither
// subclasses nor empty. No dispatch mode, tracer or torch.func transform is active during it.
#pragma once

#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "direct_call.h"
#include "records.h"

namespace torch_ops::eager {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using Values = std::vector<IValue>;
// The fields of a record, such as an op's options. Index them with the record's positions.
using Fields = c10::SmallVector<IValue, 16>;

// The arguments of one of the layer's functions. Index them with the record of its signature.
using Arguments = PyObject* const*;

// Throwing this leaves the call to Python, which serves it or says what is wrong with it. It may
// only be thrown while the call has not changed anything that the caller can see.
struct Declined {};

// Declines the call unless `condition` holds.
inline void require(bool condition) {
  if (!condition) throw Declined{};
}

// What torch_ops/_core/eager.py hands over when it loads the layer.
struct Setup {
  PyObject* count_sms;      // (GPU index) -> its SMs, or 0 if this build has no kernels for it
  PyObject* differentiate;  // serves the backward passes that are not usual
  FindOp find_cpu_op, find_cuda_op;
  int64_t (*norm_backward_workspace)(int64_t elements, int64_t width, int sm_count);
  int64_t spare_workspace;
  bool autocasts_rms_norm;
};
inline Setup setup;

// Returns the number of SMs of a tensor's GPU. The first call for each GPU needs the GIL.
inline int count_sms(const Tensor& on_gpu) {
  // Each entry is the count plus one, so that 0 means that Python has not been asked yet.
  static std::atomic<int> cache[std::numeric_limits<c10::DeviceIndex>::max()];
  std::atomic<int>& entry = cache[on_gpu.get_device()];
  if (entry == 0) {
    const int index = on_gpu.get_device();
    entry = pybind11::handle(setup.count_sms)(index).cast<int>() + 1;
  }
  return entry - 1;
}

inline bool has_only(c10::DispatchKeySet keys, c10::DispatchKeySet allowed) {
  return (keys.raw_repr() & ~allowed.raw_repr()) == 0;
}

// Dispatch modes, tracers, torch.func and vmap each add a dispatch key to the thread.
inline bool is_usual_mode() {
  return has_only(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set) &&
         !torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

inline bool autocasts(DispatchKey autocast_key) {
  return !c10::impl::tls_is_dispatch_key_excluded(autocast_key);
}

// Whether a tensor is undefined, or is an ordinary strided tensor that has elements in memory.
// Sparse, nested, batched and other special tensors each have a further dispatch key.
inline bool is_usual(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kUsual{DispatchKey::CPU,
                                       DispatchKey::CUDA,
                                       DispatchKey::AutogradCPU,
                                       DispatchKey::AutogradCUDA,
                                       DispatchKey::AutocastCPU,
                                       DispatchKey::AutocastCUDA,
                                       DispatchKey::ADInplaceOrView};
  return !tensor.defined() || (has_only(tensor.key_set(), kUsual) && tensor.numel() > 0 &&
                               tensor.storage().nbytes() > 0);
}

inline bool is_floating(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf ||
         dtype == at::kDouble;
}

inline at::ScalarType compute_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

// Whether a call with this input can be served here, as far as the input and the modes tell.
inline bool takes(PyObject* input) {
  if (!THPVariable_CheckExact(input) || !is_usual_mode()) return false;
  const Tensor& tensor = THPVariable_Unpack(input);
  return is_usual(tensor) && is_floating(tensor.scalar_type()) &&
         (tensor.is_cpu() || count_sms(tensor) > 0);
}

// Each of these conversions declines an object of any other type. None gives an undefined tensor.
inline Tensor tensor_of(PyObject* object) {
  if (object == Py_None) return {};
  require(THPVariable_CheckExact(object) && is_usual(THPVariable_Unpack(object)));
  return THPVariable_Unpack(object);
}

inline int64_t integer_of(PyObject* object) {
  require(PyLong_CheckExact(object));
  int overflow;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  require(!overflow);
  return value;
}

inline double real_of(PyObject* object) {
  return PyFloat_Check(object) ? PyFloat_AS_DOUBLE(object) : integer_of(object);
}

inline bool bool_of(PyObject* object) {
  require(PyBool_Check(object));
  return object == Py_True;
}

inline std::optional<at::ScalarType> dtype_of(PyObject* object) {
  if (object == Py_None) return {};
  require(THPDtype_Check(object));
  return reinterpret_cast<THPDtype*>(object)->scalar_type;
}

inline bool is_text(PyObject* object, const char* text) {
  return PyUnicode_CheckExact(object) && PyUnicode_CompareWithASCIIString(object, text) == 0;
}

inline IValue optional(const Tensor& tensor) {
  return tensor.defined() ? IValue(tensor) : IValue();
}

inline Tensor tensor_in(const IValue& field) {
  return field.isNone() ? Tensor() : field.toTensor();
}

// Converts the fields of a NamedTuple by their declared types. With `first`, the tuple holds only
// the record's fields from that position on.
inline Fields fields_of(PyObject* tuple, const Layout& layout, size_t first = 0) {
  Fields fields(layout.size - first);
  require(PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == Py_ssize_t(fields.size()));
  for (size_t i = 0; i < fields.size(); ++i) {
    PyObject* field = PyTuple_GET_ITEM(tuple, i);
    const Layout::Type type = layout.types[first + i];
    if (field == Py_None) {
      require(type.may_be_none);
    } else if (type.kind == Layout::Type::kTensor) {
      fields[i] = tensor_of(field);
    } else if (type.kind == Layout::Type::kInteger) {
      fields[i] = integer_of(field);
    } else if (type.kind == Layout::Type::kReal) {
      fields[i] = real_of(field);
    } else {
      require(type.kind == Layout::Type::kBool);
      fields[i] = bool_of(field);
    }
  }
  return fields;
}

inline pybind11::object to_python(const IValue& value) {
  if (value.isTensor()) return pybind11::cast(value.toTensor());
  if (value.isBool()) return pybind11::bool_(value.toBool());
  if (value.isInt()) return pybind11::int_(value.toInt());
  if (value.isDouble()) return pybind11::float_(value.toDouble());
  if (value.isString()) return pybind11::str(value.toStringRef());
  if (value.isNone()) return pybind11::none();
  const auto& elements = value.toTupleRef().elements();
  pybind11::tuple tuple(elements.size());
  for (size_t i = 0; i < elements.size(); ++i) tuple[i] = to_python(elements[i]);
  return std::move(tuple);
}

template <class Range>
IValue tuple_of(const Range& values) {
  return c10::ivalue::Tuple::create(Values(values.begin(), values.end()));
}

}  // namespace torch_ops::eager
