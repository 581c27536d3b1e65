// Fake quantization with given or observed qparams, as in torch_ops/_ops/quant/static/passes.py.
#pragma once

#include <ATen/ExpandUtils.h>

#include <cfloat>

#include "node.h"

namespace torch_ops::eager {

// The straight-through gradient, from a mask.
struct Masked {
  static Tensor allocate(const Tensor& input) {
    return new_empty(input, (input.numel() + 7) / 8, at::kByte);
  }

  static void attach(const Tensor& input, const Tensor& output, const Tensor& mask) {
    Node::attach(kGradient, {input}, output, {{mask}, {tuple_of(output.strides())}});
  }

  static Slots backward(const Tensors& grads, Needs, const Saved& saved) {
    static const NativeOp select_into("_fake_quantize_backward_into", OnRefusal::kThrow);
    Tensor grad_input = empty_with_strides(grads[0], saved.values[0]);
    select_into(grads[0], contiguous(saved.tensors[0]), grad_input);
    return {std::move(grad_input)};
  }

  static constexpr Gradient kGradient{"TorchOpsFakeQuantizeBackward", "_fake_quantize", backward};
};

// The fields of QParams and the roundings in torch_ops/_ops/quant/static/options.py.
enum QParam { kScale, kZeroPoint, kNumbers, kEnabled = 9 };
constexpr std::string_view kQParamTypes = "TTrrIiiIiT";
constexpr int64_t kTorchRounding = 0, kFractionalRounding = 3;

inline Tensor tensor_in(const IValue& field) {
  return field.isNone() ? Tensor() : field.toTensor();
}

// LSQ's gradients, from the input.
struct Learned {
  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    static const NativeOp grads_into("_fake_quantize_grads_into", OnRefusal::kThrow);
    const Tensor &input = saved.tensors[0], &scale = saved.tensors[1],
                 &zero_point = saved.tensors[2];
    // A sum for each pair of a scale and a zero point. Autograd adds them up to each one's shape.
    const auto shape =
        at::infer_size_dimvector((scale.defined() ? scale : zero_point).sizes(),
                                 (zero_point.defined() ? zero_point : scale).sizes());
    Slots found;
    if (needs[0]) found[0] = empty_with_strides(input, saved.values[0]);
    for (int slot : {1, 2}) {
      if (needs[slot]) found[slot] = new_empty(input, shape, compute_dtype(input.scalar_type()));
    }
    const c10::ArrayRef<IValue> numbers = saved.values[2].toTupleRef().elements();
    grads_into.with_workspace(input, reduction_workspace(input, 0), grads[0], input, scale,
                              zero_point, numbers, saved.tensors[3], saved.values[1], found[0],
                              found[1], found[2]);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsLearnedFakeQuantizeBackward",
                                      "_fake_quantize_learned", backward};
};

// Without a `grad_factor`, the scale and the zero point get no gradient.
inline Tensors fake_quantize_with(const Tensor& input, const Values& qparams,
                                  std::optional<double> grad_factor = {}) {
  static const NativeOp quantize_into("_fake_quantize_into", OnRefusal::kDecline);
  const pybind11::gil_scoped_release released;
  const Tensor scale = tensor_in(qparams[kScale]), zero_point = tensor_in(qparams[kZeroPoint]);
  const bool learns = grad_factor && records_grad({scale, zero_point});
  const Tensor output = empty_like(input, input.scalar_type());
  const Tensor mask = !learns && records_grad({input}) ? Masked::allocate(input) : Tensor();
  quantize_into(input, qparams, output, mask);
  if (mask.defined()) Masked::attach(input, output, mask);
  if (!learns) return {output};
  const auto numbers = c10::ArrayRef<IValue>(qparams).slice(kNumbers, kEnabled - kNumbers);
  Saved saved{{input, scale, zero_point, tensor_in(qparams[kEnabled])},
              {tuple_of(output.strides()), *grad_factor, tuple_of(numbers)}};
  Node::attach(Learned::kGradient, {input, scale, zero_point}, output, std::move(saved));
  return {output};
}

// (input, qparams, grad_factor)
inline Tensors fake_quantize(PyObject* const* arguments) {
  std::optional<double> grad_factor;
  if (arguments[2] != Py_None) grad_factor = real_of(arguments[2]);
  return fake_quantize_with(tensor_of(arguments[0]), fields_of(arguments[1], kQParamTypes),
                            grad_factor);
}

// (input, scale, zero_point, quant_min, quant_max)
inline Tensors per_tensor(PyObject* const* arguments) {
  const Tensor input = tensor_of(arguments[0]);
  const int64_t quant_min = integer_of(arguments[3]), quant_max = integer_of(arguments[4]);
  Values qparams{{}, {}, 0.0, 0.0, {}, quant_min, quant_max, {}, kTorchRounding, {}};
  const double limits[][2] = {{FLT_MIN, FLT_MAX}, {double(quant_min), double(quant_max)}};
  for (int i : {kScale, kZeroPoint}) {
    if (THPVariable_CheckExact(arguments[1 + i])) {
      qparams[i] = tensor_of(arguments[1 + i]);
      require(qparams[i].toTensor().numel() == 1);
    } else {
      const double number = real_of(arguments[1 + i]);
      require(limits[i][0] <= number && number <= limits[i][1]);
      qparams[kNumbers + i] = number;
    }
  }
  require(!input.is_cpu() || !autocasts(DispatchKey::AutocastCPU));  // which may widen the input
  return fake_quantize_with(input, qparams);
}

// (input, scale, zero_point, axis, quant_min, quant_max)
inline Tensors per_channel(PyObject* const* arguments) {
  const Tensor input = tensor_of(arguments[0]);
  const Tensor scale = tensor_of(arguments[1]), zero_point = tensor_of(arguments[2]);
  require(scale.defined() && zero_point.defined());
  const int64_t axis = integer_of(arguments[3]);
  return fake_quantize_with(input,
                            {scale,
                             zero_point,
                             0.0,
                             0.0,
                             axis < 0 ? axis + input.dim() : axis,
                             integer_of(arguments[4]),
                             integer_of(arguments[5]),
                             {},
                             zero_point.is_floating_point() ? kFractionalRounding : kTorchRounding,
                             {}});
}

// A module's tensor, without `Module.__getattr__`, which takes a microsecond.
inline const Tensor& buffer_of(pybind11::handle state, const char* name) {
  PyObject* found = PyDict_GetItemString(state.ptr(), name);
  PyObject* buffers = PyDict_GetItemString(state.ptr(), "_buffers");
  if (!found && buffers && PyDict_CheckExact(buffers)) found = PyDict_GetItemString(buffers, name);
  require(found && THPVariable_CheckExact(found) && is_usual(THPVariable_Unpack(found)));
  return THPVariable_Unpack(found);
}

// (input, vars(module), vars(observer), is_fused, the numbers of an Observation). One step of an
// observer whose state is sized already, and then the output.
inline Tensors observed(PyObject* const* arguments) {
  static const NativeOp observe_into("_observe_into", OnRefusal::kDecline);
  enum { kAxis, kQuantMin = 3, kQuantMax };
  PyObject *module = arguments[1], *observer = arguments[2];
  // In a backward pass, the call may be a recomputation.
  require(PyDict_Check(module) && PyDict_Check(observer) &&
          torch::autograd::get_current_graph_task_id() < 0);
  const auto unsaved = [](PyObject* owner, const char* name) -> const Tensor& {
    const Tensor& tensor = buffer_of(owner, name);
    require(tensor.use_count() == 1);  // or autograd may have saved it
    return tensor;
  };
  const Tensor input = tensor_of(arguments[0]), eps = buffer_of(observer, "eps");
  const Tensor state[] = {unsaved(observer, "min_val"), unsaved(observer, "max_val"),
                          unsaved(module, "scale"), unsaved(module, "zero_point")};
  const Tensor &scale = state[2], &zero_point = state[3];
  const Tensor observing = buffer_of(module, "observer_enabled"),
               enabled = buffer_of(module, "fake_quant_enabled");
  const Values numbers = fields_of(arguments[4], "IRiiii");
  // The native op would refuse other dtypes too, but a refusal is slow.
  require(scale.scalar_type() == at::kFloat && state[0].scalar_type() == at::kFloat);
  {
    const pybind11::gil_scoped_release released;
    for (const Tensor& tensor : state) tensor.mutable_data_ptr();  // which ends copy-on-write
    observe_into.with_workspace(input, reduction_workspace(input, scale.numel()), input, observing,
                                arguments[3] == Py_True ? enabled : observing, eps, state[0],
                                state[1], scale, zero_point, numbers);
  }
  for (const Tensor& tensor : state) {
    if (!tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
  }
  const bool is_fractional = !numbers[kAxis].isNone() && zero_point.is_floating_point();
  return fake_quantize_with(input, {scale,
                                    zero_point,
                                    0.0,
                                    0.0,
                                    numbers[kAxis],
                                    numbers[kQuantMin],
                                    numbers[kQuantMax],
                                    {},
                                    is_fractional ? kFractionalRounding : kTorchRounding,
                                    enabled});
}

}  // namespace torch_ops::eager
