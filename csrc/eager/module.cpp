// The eager layer: a usual eager call's checks, allocations, launch and autograd node, in C++.
//
// It is the only native code that is tied to one version of torch, so torch_ops/_core/eager.py
// compiles it where it runs. Each function takes the input first, and returns None to decline.
#include "dynamic.h"
#include "gated_norm.h"
#include "group_norm.h"
#include "linear.h"
#include "modules.h"
#include "quant.h"

namespace torch_ops::eager {
namespace {

template <Tensors kServe(PyObject* const*), int kArguments>
PyObject* serve(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == kArguments, "torch_ops: expected ", kArguments, " arguments");
  if (!takes(arguments[0])) Py_RETURN_NONE;
  try {
    const Tensors results = kServe(arguments);
    if (results.size() == 1) return THPVariable_Wrap(results[0]);
    return to_python(tuple_of(results)).release().ptr();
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

PyObject* set_up(PyObject*, PyObject* arguments) {
  PyObject *count_sms, *differentiate;
  unsigned long long find_cpu_op, find_cuda_op, workspace;
  long long spare;
  int autocasts;
  if (!PyArg_ParseTuple(arguments, "OOKKKLp", &count_sms, &differentiate, &find_cpu_op,
                        &find_cuda_op, &workspace, &spare, &autocasts)) {
    return nullptr;
  }
  setup = {Py_NewRef(count_sms),
           Py_NewRef(differentiate),
           reinterpret_cast<FindOp>(find_cpu_op),
           reinterpret_cast<FindOp>(find_cuda_op),
           reinterpret_cast<decltype(setup.norm_backward_workspace)>(workspace),
           spare,
           bool(autocasts)};
  Py_RETURN_NONE;
}

template <Tensors kServe(PyObject* const*), int kArguments>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(&serve<kServe, kArguments>), METH_FASTCALL};
}

PyMethodDef methods[] = {method<norm, 11>("norm"),
                         method<gated_norm, 9>("gated_norm"),
                         method<group_norm, 7>("group_norm"),
                         method<module_norm, 2>("module_norm"),
                         method<fake_quantize, 3>("fake_quantize"),
                         method<per_tensor, 5>("per_tensor"),
                         method<per_channel, 6>("per_channel"),
                         method<observed, 5>("observed"),
                         method<dynamic, 6>("dynamic"),
                         method<amax, 4>("amax"),
                         method<rounded_linear, 5>("rounded_linear"),
                         {"takes", takes_input, METH_O},
                         {"set_up", set_up, METH_VARARGS},
                         {}};

}  // namespace
}  // namespace torch_ops::eager

PyMODINIT_FUNC PyInit_torch_ops_eager() {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "torch_ops_eager", nullptr, -1,
                                torch_ops::eager::methods};
  return PyModule_Create(&definition);
}
