// Serves the call of an accelerated norm module, from the module's own attributes.
#pragma once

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

// (input, module, and the fields of `PlainNorm` in torch_ops/integrations/formula.py)
inline Tensors module_norm(PyObject* const* arguments) {
  static PyObject *shape = PlainModule::name("normalized_shape"), *eps = PlainModule::name("eps"),
                  *weight = PlainModule::name("weight"), *bias = PlainModule::name("bias"),
                  *no_offset = PyFloat_FromDouble(0);
  const PlainModule module(arguments[1]);
  PyObject *centered = arguments[2], *unless = arguments[3];
  require(unless == Py_None || module[unless] == Py_False);
  PyObject* const call[] = {arguments[0],
                            Py_None,
                            module[shape],
                            module[weight],
                            centered == Py_True ? module[bias] : Py_None,
                            module[eps],
                            Py_None,
                            Py_None,
                            no_offset,
                            centered};
  return norm(call);
}

}  // namespace torch_ops::eager
