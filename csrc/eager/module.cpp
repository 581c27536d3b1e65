// The eager layer does the checks, the allocations, the launch and the autograd bookkeeping of a
// usual eager call in C++. This file makes its functions a Python module.
//
// The layer is the only native code that is tied to one version of torch, so it is compiled on the
// machine where it runs, by torch_ops/_core/eager_build.py. The signatures of its functions are in
// torch_ops/_core/eager_interface.py. Each of them returns None to leave a call to Python.
#include "act_and_mul.h"
#include "dynamic.h"
#include "gated_add.h"
#include "gated_norm.h"
#include "group_norm.h"
#include "linear.h"
#include "modules.h"
#include "quant.h"
#include "rms_norm_rope.h"
#include "rope.h"

namespace torch_ops::eager {
namespace {

template <Tensors kServe(Arguments), const auto& kCall>
PyObject* serve(PyObject*, Arguments arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const int expected = kCall.layout.size;
  TORCH_CHECK_TYPE(count == expected, "torch_ops: expected ", expected, " arguments, got ", count);
  if (!takes(arguments[kCall.input])) Py_RETURN_NONE;
  try {
    const Tensors results = kServe(arguments);
    if (results.size() == 1) return THPVariable_Wrap(results[0]);
    pybind11::tuple tuple(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      PyObject* wrapped = THPVariable_Wrap(results[i]);  // An undefined tensor becomes None.
      if (!wrapped) return nullptr;
      PyTuple_SET_ITEM(tuple.ptr(), i, wrapped);
    }
    return tuple.release().ptr();
  } catch (const Declined&) {
    Py_RETURN_NONE;
  }
  END_HANDLE_TH_ERRORS
}

PyObject* takes_input(PyObject*, PyObject* input) {
  HANDLE_TH_ERRORS
  return PyBool_FromLong(takes(input));
  END_HANDLE_TH_ERRORS
}

PyObject* are_alike(PyObject* first, PyObject* second) {
  if (!takes(first) || !THPVariable_CheckExact(second)) Py_RETURN_FALSE;
  const Tensor &a = THPVariable_Unpack(first), &b = THPVariable_Unpack(second);
  return PyBool_FromLong(is_usual(b) && a.dim() > 0 && a.sizes() == b.sizes() &&
                         a.dtype() == b.dtype() && a.device() == b.device() && a.is_contiguous() &&
                         b.is_contiguous());
}

// Wraps a function of two objects that computes nothing, and only answers a question.
template <PyObject* kAnswer(PyObject*, PyObject*)>
PyObject* answer(PyObject*, Arguments pair, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2, "torch_ops: expected 2 arguments, got ", count);
  try {
    return kAnswer(pair[0], pair[1]);
  } catch (const Declined&) {
    Py_RETURN_NONE;
  }
  END_HANDLE_TH_ERRORS
}

template <class Function>
Function function_at(pybind11::handle address) {
  return reinterpret_cast<Function>(address.cast<uintptr_t>());
}

// Takes the keyword arguments that `import_layer` in torch_ops/_core/eager.py passes.
PyObject* set_up(PyObject*, PyObject*, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const auto python = pybind11::reinterpret_borrow<pybind11::dict>(keywords);
  bind_to_python(python, kSlots);
  setup.count_sms = Py_NewRef(python["count_sms"].ptr());
  setup.differentiate = Py_NewRef(python["differentiate"].ptr());
  setup.find_cpu_op = function_at<FindOp>(python["find_cpu_op"]);
  setup.find_cuda_op = function_at<FindOp>(python["find_cuda_op"]);
  setup.norm_backward_workspace =
      function_at<decltype(setup.norm_backward_workspace)>(python["norm_backward_workspace"]);
  setup.spare_workspace = python["spare_workspace"].cast<int64_t>();
  setup.autocasts_rms_norm = python["autocasts_rms_norm"].cast<bool>();
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// Each function has a namespace of its name, with `serve` and the record `kCall` of its signature.
#define TORCH_OPS_FUNCTION(name) \
  {#name, reinterpret_cast<PyCFunction>(&serve<name::serve, name::kCall>), METH_FASTCALL}

PyMethodDef methods[] = {
    TORCH_OPS_FUNCTION(norm),
    TORCH_OPS_FUNCTION(rms_norm_rope),
    TORCH_OPS_FUNCTION(gated_norm),
    TORCH_OPS_FUNCTION(group_norm),
    TORCH_OPS_FUNCTION(rope),
    TORCH_OPS_FUNCTION(act_and_mul),
    TORCH_OPS_FUNCTION(gated_add),
    TORCH_OPS_FUNCTION(module_norm),
    TORCH_OPS_FUNCTION(fake_quantize),
    TORCH_OPS_FUNCTION(per_tensor),
    TORCH_OPS_FUNCTION(per_channel),
    TORCH_OPS_FUNCTION(observed),
    TORCH_OPS_FUNCTION(dynamic),
    TORCH_OPS_FUNCTION(amax),
    TORCH_OPS_FUNCTION(rounded_linear),
    {"takes", takes_input, METH_O},
    {"are_alike", reinterpret_cast<PyCFunction>(&answer<are_alike>), METH_FASTCALL},
    {"rms_operands", reinterpret_cast<PyCFunction>(&answer<module_norm::rms_operands>),
     METH_FASTCALL},
    {"is_bare_block", reinterpret_cast<PyCFunction>(&answer<module_norm::is_bare_block>),
     METH_FASTCALL},
    {"set_up", reinterpret_cast<PyCFunction>(set_up), METH_VARARGS | METH_KEYWORDS},
    {}};

}  // namespace
}  // namespace torch_ops::eager

PyMODINIT_FUNC PyInit_torch_ops_eager() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "torch_ops_eager", nullptr, -1,
                                torch_ops::eager::methods};
  return PyModule_Create(&definition);
}
