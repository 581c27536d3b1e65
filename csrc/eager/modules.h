// Serves the call of an accelerated norm module, from the module's own attributes.
#pragma once

#include <torch/csrc/DynamicTypes.h>

#include "norm.h"

namespace torch_ops::eager {

// Reads a module as Python would. It declines one whose class or whose hooks have a say in a call.
class PlainModule {
 public:
  explicit PlainModule(PyObject* module)
      : type_(Py_TYPE(module)),
        state_(pybind11::reinterpret_steal<pybind11::object>(
            PyObject_GenericGetDict(module, nullptr))) {
    static PyObject *call = name("_call_impl"), *getattr = name("__getattr__"),
                    *getattribute = name("__getattribute__"), *parameters = name("_parameters");
    static PyObject* const hooks[][2] = {
        {name("_forward_hooks"), name("_global_forward_hooks")},
        {name("_forward_pre_hooks"), name("_global_forward_pre_hooks")},
        {name("_backward_hooks"), name("_global_backward_hooks")},
        {name("_backward_pre_hooks"), name("_global_backward_pre_hooks")}};
    if (!state_) throw pybind11::error_already_set();
    // A method that is not torch's own has other globals, without the global hooks.
    PyObject* globals = globals_of(call);
    require(globals_of(getattr) == globals && _PyType_Lookup(type_, getattribute) ==
                                                  _PyType_Lookup(&PyBaseObject_Type, getattribute));
    for (const auto& [own, global] : hooks) {
      require(is_empty(PyDict_GetItem(state_.ptr(), own)) &&
              is_empty(PyDict_GetItem(globals, global)));
    }
    parameters_ = PyDict_GetItem(state_.ptr(), parameters);
    require(parameters_ && PyDict_CheckExact(parameters_));
  }

  static PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }

  // Whether its class, that class's `forward` and its own are still these.
  bool is_still(PyObject* type, PyObject* of_class, PyObject* own) const {
    static PyObject* forward = name("forward");
    return reinterpret_cast<PyObject*>(type_) == type &&
           _PyType_Lookup(type_, forward) == of_class &&
           PyDict_GetItem(state_.ptr(), forward) == own;
  }

  // A plain attribute or a parameter.
  PyObject* operator[](PyObject* key) const {
    PyObject* found = PyDict_GetItem(state_.ptr(), key);
    if (!found) found = PyDict_GetItem(parameters_, key);
    require(found && !_PyType_Lookup(type_, key));
    return found;
  }

 private:
  static bool is_empty(PyObject* hooks) {
    return hooks && PyDict_Check(hooks) && PyDict_GET_SIZE(hooks) == 0;
  }

  PyObject* globals_of(PyObject* method) const {
    PyObject* function = _PyType_Lookup(type_, method);
    require(function && PyFunction_Check(function));
    return PyFunction_GET_GLOBALS(function);
  }

  PyTypeObject* type_;
  pybind11::object state_;
  PyObject* parameters_;
};

// `Takeover.shortcut` in torch_ops/_accelerate/patch.py. It ends with a `PlainNorm`.
struct Shortcut {
  PyObject *get_module, *forward, *type, *stock;
  PyObject *centered, *unless, *eps, *weight_offset, *is_handwritten;
};

// (input, shortcut)
inline Tensors module_norm(PyObject* const* arguments) {
  static PyObject *shape_name = PlainModule::name("normalized_shape"),
                  *weight_name = PlainModule::name("weight"),
                  *bias_name = PlainModule::name("bias"), *last = PyLong_FromLong(-1);
  Shortcut known;
  require(PyTuple_CheckExact(arguments[1]) &&
          PyTuple_GET_SIZE(arguments[1]) * sizeof(PyObject*) == sizeof known);
  std::memcpy(&known, PySequence_Fast_ITEMS(arguments[1]), sizeof known);
  const pybind11::object owner = pybind11::handle(known.get_module)();
  require(!owner.is_none());
  const PlainModule module(owner.ptr());
  require(module.is_still(known.type, known.stock, known.forward) &&
          (known.unless == Py_None || module[known.unless] == Py_False));

  PyObject *weight = module[weight_name], *dim = Py_None, *out_dtype = Py_None;
  PyObject* bias = known.centered == Py_True ? module[bias_name] : Py_None;
  pybind11::object shape;
  if (known.is_handwritten == Py_True) {
    require(THPVariable_CheckExact(weight));
    const Tensor &input = THPVariable_Unpack(arguments[0]), &gain = THPVariable_Unpack(weight);
    require(is_usual(gain) && gain.dim() == 1 && gain.dtype() == input.dtype());
    shape = pybind11::int_(gain.size(0));
    dim = last;
    out_dtype = reinterpret_cast<PyObject*>(torch::getTHPDtype(input.scalar_type()));
  } else {
    shape = pybind11::reinterpret_borrow<pybind11::object>(module[shape_name]);
  }
  PyObject* const call[] = {
      arguments[0], Py_None,   shape.ptr(),         weight,   bias,          module[known.eps],
      dim,          out_dtype, known.weight_offset, Py_False, known.centered};
  return norm(call);
}

}  // namespace torch_ops::eager
