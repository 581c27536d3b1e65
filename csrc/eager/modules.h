// Checks the modules that `accelerate` has patched, and serves the call of a norm among them from
// the module's own attributes.
#pragma once

#include <torch/csrc/DynamicTypes.h>

#include "norm.h"

namespace torch_ops::eager::module_norm {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.module_norm", input, residual, shortcut);
TORCH_OPS_RECORD(kShortcut, "torch_ops._core.eager_interface:Shortcut", get_module, own_forward,
                 module_class, class_forward, centered, disabling_flag, eps_name, weight_offset,
                 is_handwritten);
TORCH_OPS_RECORD(kBlock, "torch_ops._core.eager_interface:BlockShortcut", own_forward, module_class,
                 class_forward, originals, run);

// Reads a module's attributes as Python would.
class Module {
 public:
  explicit Module(PyObject* module)
      : type_(Py_TYPE(module)),
        state_(pybind11::reinterpret_steal<pybind11::object>(
            PyObject_GenericGetDict(module, nullptr))) {
    if (!state_) throw pybind11::error_already_set();
  }

  static PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }

  // Whether a call of the module only runs its `forward`. That is so if it has no hooks, has not
  // been compiled, and its class does not override how it is called.
  bool is_plain_call() const {
    static PyObject* compiled_name = name("_compiled_call_impl");
    static PyObject* const hooks[][2] = {
        {name("_forward_hooks"), name("_global_forward_hooks")},
        {name("_forward_pre_hooks"), name("_global_forward_pre_hooks")},
        {name("_backward_hooks"), name("_global_backward_hooks")},
        {name("_backward_pre_hooks"), name("_global_backward_pre_hooks")}};
    // Torch keeps the global hooks in the globals of its methods. A method that overrides torch's
    // has other globals, in which the lookups below fail.
    PyObject *globals = globals_of_call(), *compiled = own(compiled_name);
    return globals && (!compiled || compiled == Py_None) &&
           std::all_of(std::begin(hooks), std::end(hooks), [&](const auto& names) {
             return is_empty(own(names[0])) && is_empty(PyDict_GetItem(globals, names[1]));
           });
  }

  // Whether the class leaves the reading of attributes to torch, as `operator[]` assumes.
  bool has_plain_attributes() const {
    static PyObject *getattr = name("__getattr__"), *getattribute = name("__getattribute__");
    return globals_of(getattr) == globals_of_call() &&
           _PyType_Lookup(type_, getattribute) == _PyType_Lookup(&PyBaseObject_Type, getattribute);
  }

  // Whether the module's class, that class's `forward` and the instance's `forward` are these.
  bool is_still(PyObject* type, PyObject* class_forward, PyObject* own_forward) const {
    static PyObject* forward = name("forward");
    return reinterpret_cast<PyObject*>(type_) == type &&
           _PyType_Lookup(type_, forward) == class_forward && own(forward) == own_forward;
  }

  // Returns an attribute of the instance, or a parameter. It declines a name that the class has.
  PyObject* operator[](PyObject* key) const {
    static PyObject* parameters_name = name("_parameters");
    PyObject* found = own(key);
    if (!found) {
      PyObject* parameters = own(parameters_name);
      require(parameters && PyDict_CheckExact(parameters));
      found = PyDict_GetItem(parameters, key);
    }
    require(found && !_PyType_Lookup(type_, key));
    return found;
  }

 private:
  static bool is_empty(PyObject* hooks) {
    return hooks && PyDict_Check(hooks) && PyDict_GET_SIZE(hooks) == 0;
  }

  PyObject* own(PyObject* key) const { return PyDict_GetItem(state_.ptr(), key); }

  PyObject* globals_of(PyObject* method) const {
    PyObject* function = _PyType_Lookup(type_, method);
    return function && PyFunction_Check(function) ? PyFunction_GET_GLOBALS(function) : nullptr;
  }

  PyObject* globals_of_call() const {
    static PyObject* call = name("_call_impl");
    return globals_of(call);
  }

  PyTypeObject* type_;
  pybind11::object state_;
};

// Whether the guard of a block may call its rewritten `forward` directly. Many blocks have hooks,
// so this does not answer by an exception, which takes microseconds.
inline PyObject* is_bare_block(PyObject* object, PyObject* tuple) {
  require(PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == kBlock.layout.size);
  if (object == Py_None || !is_usual_mode()) Py_RETURN_FALSE;
  const Arguments block = PySequence_Fast_ITEMS(tuple);
  require(PyDict_CheckExact(block[kBlock.originals]));
  PyObject *function, *code;
  for (Py_ssize_t i = 0; PyDict_Next(block[kBlock.originals], &i, &function, &code);) {
    if (!PyFunction_Check(function) || PyFunction_GET_CODE(function) != code) Py_RETURN_FALSE;
  }
  const Module module(object);
  return PyBool_FromLong(module.is_plain_call() &&
                         module.is_still(block[kBlock.module_class], block[kBlock.class_forward],
                                         block[kBlock.own_forward]));
}

// What a module's `forward` would read. The pointers are borrowed from `owner` and its shortcut.
struct Attributes {
  pybind11::object owner;
  PyObject *centered, *weight, *bias, *eps, *weight_offset;
  PyObject* shape;  // null for a handwritten norm
};

inline Attributes attributes_of(PyObject* tuple) {
  static PyObject *shape_name = Module::name("normalized_shape"),
                  *weight_name = Module::name("weight"), *bias_name = Module::name("bias");
  require(PyTuple_Check(tuple) && PyTuple_GET_SIZE(tuple) == kShortcut.layout.size);
  const Arguments shortcut = PySequence_Fast_ITEMS(tuple);
  const pybind11::object owner = pybind11::handle(shortcut[kShortcut.get_module])();
  require(!owner.is_none());
  const Module module(owner.ptr());
  PyObject *flag = shortcut[kShortcut.disabling_flag], *centered = shortcut[kShortcut.centered];
  require(module.is_plain_call() && module.has_plain_attributes() &&
          module.is_still(shortcut[kShortcut.module_class], shortcut[kShortcut.class_forward],
                          shortcut[kShortcut.own_forward]) &&
          (flag == Py_None || module[flag] == Py_False));
  return {owner,
          centered,
          module[weight_name],
          centered == Py_True ? module[bias_name] : Py_None,
          module[shortcut[kShortcut.eps_name]],
          shortcut[kShortcut.weight_offset],
          shortcut[kShortcut.is_handwritten] == Py_True ? nullptr : module[shape_name]};
}

// Whether `weight` has one element for each column of `input`, and the same dtype.
inline bool fits(PyObject* weight, const Tensor& input) {
  if (!THPVariable_CheckExact(weight)) return false;
  const Tensor& gain = THPVariable_Unpack(weight);
  return is_usual(gain) && gain.dim() == 1 && input.dim() > 0 && gain.size(0) == input.size(-1) &&
         gain.dtype() == input.dtype();
}

inline Tensors serve(Arguments arguments) {
  static PyObject* last_dim = PyLong_FromLong(-1);
  const Attributes module = attributes_of(arguments[kCall.shortcut]);
  PyObject* call[kMostFields];
  std::fill_n(call, norm::kCall.layout.size, Py_None);
  call[norm::kCall.input] = arguments[kCall.input];
  call[norm::kCall.residual] = arguments[kCall.residual];
  call[norm::kCall.normalized_shape] = module.shape;
  call[norm::kCall.weight] = module.weight;
  call[norm::kCall.bias] = module.bias;
  call[norm::kCall.eps] = module.eps;
  call[norm::kCall.weight_offset] = module.weight_offset;
  call[norm::kCall.save_output] = Py_False;
  call[norm::kCall.centered] = module.centered;
  pybind11::object width;
  if (!module.shape) {
    const Tensor& input = THPVariable_Unpack(arguments[kCall.input]);
    require(fits(module.weight, input));
    width = pybind11::int_(input.size(-1));
    call[norm::kCall.normalized_shape] = width.ptr();
    call[norm::kCall.dim] = last_dim;
    call[norm::kCall.out_dtype] =
        reinterpret_cast<PyObject*>(torch::getTHPDtype(input.scalar_type()));
  }
  return norm::serve(call);
}

// Returns the weight and the eps of an RMS norm whose output has the input's dtype and strides.
inline PyObject* rms_operands(PyObject* input_object, PyObject* shortcut) {
  require(takes(input_object));
  const Tensor& input = THPVariable_Unpack(input_object);
  const Attributes module = attributes_of(shortcut);
  require(module.centered == Py_False && fits(module.weight, input));
  require(!module.shape || (input.is_contiguous() && !autocasts(DispatchKey::AutocastCUDA)));
  return PyTuple_Pack(2, module.weight, module.eps);
}

}  // namespace torch_ops::eager::module_norm
