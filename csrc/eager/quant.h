// Fake quantization with a given or an observed scale and zero point. The Python twins of this file
// are in torch_ops/_ops/quant/static/.
#pragma once

#include <ATen/ExpandUtils.h>

#include <cfloat>

#include "node.h"

namespace torch_ops::eager {

TORCH_OPS_PART_OF_RECORD(kQParams, "torch_ops._ops.quant.static.options:QParams", scale, zero_point,
                         scale_number, zero_point_number, axis, quant_min, quant_max, rounding,
                         enabled);
TORCH_OPS_RECORD(kQuantInputs, "torch_ops._ops.quant.static.passes:INPUTS", input, scale,
                 zero_point);
inline Constant kTorchRounding{"torch_ops._ops.quant.static.options:TORCH"};
inline Constant kFractionalRounding{"torch_ops._ops.quant.static.options:FRACTIONAL"};

// The straight-through gradient, which needs only a mask of the elements that were not clipped.
namespace masked {

TORCH_OPS_RECORD(kSaved, "torch_ops._ops.quant.static.passes:SavedMask", mask, strides);

inline Slots backward(const Tensors& grads, Needs, const Saved& saved) {
  static const NativeOp select_into("_fake_quantize_backward_into", OnRefusal::kThrow);
  Tensor grad_input = empty_with_strides(grads[0], saved.tuple(kSaved.strides));
  select_into(grads[0], contiguous(saved.tensor(kSaved.mask)), grad_input);
  return {std::move(grad_input)};
}

inline const Gradient kGradient{"TorchOpsFakeQuantizeBackward",
                                "torch_ops._ops.quant.static.passes:MASK_GRADIENT", backward};

inline Tensor new_mask(const Tensor& input) {
  return new_empty(input, (input.numel() + 7) / 8, at::kByte);
}

inline void attach(const Tensor& input, const Tensor& output, const Tensor& mask) {
  Saved saved(kSaved.layout);
  saved.tensor(kSaved.mask) = mask;
  saved.value(kSaved.strides) = tuple_of(output.strides());
  Node::attach(kGradient, {input}, output, std::move(saved));
}

}  // namespace masked

// LSQ's gradients for the scale and the zero point, which need the input.
namespace learned {

TORCH_OPS_RECORD(kSaved, "torch_ops._ops.quant.static.passes:LearnedSaved", input, scale,
                 zero_point, enabled, strides, grad_factor, qparams);

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  static const NativeOp grads_into("_fake_quantize_grads_into", OnRefusal::kThrow);
  const Tensor& input = saved.tensor(kSaved.input);
  const Tensor &scale = saved.tensor(kSaved.scale), &zero_point = saved.tensor(kSaved.zero_point);
  const c10::ArrayRef<IValue> numbers = saved.tuple(kSaved.qparams);
  Fields qparams(numbers.begin(), numbers.end());
  qparams[kQParams.scale] = optional(scale);
  qparams[kQParams.zero_point] = optional(zero_point);
  qparams[kQParams.enabled] = optional(saved.tensor(kSaved.enabled));
  // The kernel writes a sum for each pair of a scale and a zero point. Where one of the two
  // broadcasts, autograd adds the sums up to its shape.
  const auto shape = at::infer_size_dimvector((scale.defined() ? scale : zero_point).sizes(),
                                              (zero_point.defined() ? zero_point : scale).sizes());
  Slots result;
  if (needs[kQuantInputs.input]) {
    result[kQuantInputs.input] = empty_with_strides(input, saved.tuple(kSaved.strides));
  }
  for (Position slot : {kQuantInputs.scale, kQuantInputs.zero_point}) {
    if (needs[slot]) result[slot] = new_empty(input, shape, compute_dtype(input.scalar_type()));
  }
  grads_into.with_workspace(input, reduction_workspace(input, 0), grads[0], input, qparams,
                            saved.value(kSaved.grad_factor), result[kQuantInputs.input],
                            result[kQuantInputs.scale], result[kQuantInputs.zero_point]);
  return result;
}

inline const Gradient kGradient{"TorchOpsLearnedFakeQuantizeBackward",
                                "torch_ops._ops.quant.static.passes:LEARNED_GRADIENT", backward};

inline void attach(const Tensor& input, const Tensor& output, Fields qparams, double grad_factor) {
  const auto take = [&](Position field) { return tensor_in(std::exchange(qparams[field], {})); };
  Slots inputs;
  Saved saved(kSaved.layout);
  saved.tensor(kSaved.input) = inputs[kQuantInputs.input] = input;
  saved.tensor(kSaved.scale) = inputs[kQuantInputs.scale] = take(kQParams.scale);
  saved.tensor(kSaved.zero_point) = inputs[kQuantInputs.zero_point] = take(kQParams.zero_point);
  saved.tensor(kSaved.enabled) = take(kQParams.enabled);
  saved.value(kSaved.strides) = tuple_of(output.strides());
  saved.value(kSaved.grad_factor) = grad_factor;
  saved.value(kSaved.qparams) = tuple_of(qparams);
  Node::attach(kGradient, inputs, output, std::move(saved));
}

}  // namespace learned

// Returns the fields of a `QParams` that has no scale, zero point or axis yet.
inline Fields new_qparams(int64_t quant_min, int64_t quant_max, int64_t rounding) {
  Fields qparams(kQParams.layout.size);
  qparams[kQParams.scale_number] = qparams[kQParams.zero_point_number] = 0.0;
  qparams[kQParams.quant_min] = quant_min;
  qparams[kQParams.quant_max] = quant_max;
  qparams[kQParams.rounding] = rounding;
  return qparams;
}

// Rounds to `qparams`. Without a `grad_factor`, the scale and the zero point get no gradient.
inline Tensors fake_quantize_with(const Tensor& input, const Fields& qparams,
                                  std::optional<double> grad_factor = {}) {
  static const NativeOp quantize_into("_fake_quantize_into", OnRefusal::kDecline);
  const pybind11::gil_scoped_release released;
  const bool learns = grad_factor && records_grad({tensor_in(qparams[kQParams.scale]),
                                                   tensor_in(qparams[kQParams.zero_point])});
  const Tensor output = empty_like(input, input.scalar_type());
  const Tensor mask = !learns && records_grad({input}) ? masked::new_mask(input) : Tensor();
  quantize_into(input, qparams, output, mask);
  if (mask.defined()) masked::attach(input, output, mask);
  if (learns) learned::attach(input, output, qparams, *grad_factor);
  return {output};
}

namespace fake_quantize {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.fake_quantize", input, qparams, grad_factor);

inline Tensors serve(Arguments arguments) {
  std::optional<double> grad_factor;
  if (arguments[kCall.grad_factor] != Py_None) grad_factor = real_of(arguments[kCall.grad_factor]);
  return fake_quantize_with(tensor_of(arguments[kCall.input]),
                            fields_of(arguments[kCall.qparams], kQParams.layout), grad_factor);
}

}  // namespace fake_quantize

namespace per_tensor {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.per_tensor", input, scale, zero_point,
                 quant_min, quant_max);

// Reads a scale or a zero point, which is a tensor of one element or a number within the limits.
inline void read(PyObject* object, IValue& as_tensor, IValue& as_number, double low, double high) {
  if (THPVariable_CheckExact(object)) {
    as_tensor = tensor_of(object);
    require(as_tensor.toTensor().numel() == 1);
  } else {
    const double number = real_of(object);
    require(low <= number && number <= high);
    as_number = number;
  }
}

inline Tensors serve(Arguments arguments) {
  const Tensor input = tensor_of(arguments[kCall.input]);
  const int64_t quant_min = integer_of(arguments[kCall.quant_min]);
  const int64_t quant_max = integer_of(arguments[kCall.quant_max]);
  Fields qparams = new_qparams(quant_min, quant_max, *kTorchRounding);
  read(arguments[kCall.scale], qparams[kQParams.scale], qparams[kQParams.scale_number], FLT_MIN,
       FLT_MAX);
  read(arguments[kCall.zero_point], qparams[kQParams.zero_point],
       qparams[kQParams.zero_point_number], quant_min, quant_max);
  // CPU autocast may cast the input to float32, which is left to Python.
  require(!input.is_cpu() || !autocasts(DispatchKey::AutocastCPU));
  return fake_quantize_with(input, qparams);
}

}  // namespace per_tensor

namespace per_channel {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.per_channel", input, scale, zero_point, axis,
                 quant_min, quant_max);

inline Tensors serve(Arguments arguments) {
  const Tensor input = tensor_of(arguments[kCall.input]);
  const Tensor scale = tensor_of(arguments[kCall.scale]);
  const Tensor zero_point = tensor_of(arguments[kCall.zero_point]);
  require(scale.defined() && zero_point.defined());
  const int64_t axis = integer_of(arguments[kCall.axis]);
  Fields qparams =
      new_qparams(integer_of(arguments[kCall.quant_min]), integer_of(arguments[kCall.quant_max]),
                  zero_point.is_floating_point() ? *kFractionalRounding : *kTorchRounding);
  qparams[kQParams.scale] = scale;
  qparams[kQParams.zero_point] = zero_point;
  qparams[kQParams.axis] = axis < 0 ? axis + input.dim() : axis;
  return fake_quantize_with(input, qparams);
}

}  // namespace per_channel

// Updates an observer whose state has the right size already, and then rounds the input.
namespace observed {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.observed", input, module_dict, observer_dict,
                 is_fused, numbers);
TORCH_OPS_PART_OF_RECORD(kObservation, "torch_ops._ops.quant.static.options:Observation", axis,
                         quant_min, quant_max);

// Finds a tensor in a module's dict or its buffers. `Module.__getattr__` would take a microsecond.
inline const Tensor& buffer_of(PyObject* dict, const char* name) {
  PyObject* found = PyDict_GetItemString(dict, name);
  PyObject* buffers = PyDict_GetItemString(dict, "_buffers");
  if (!found && buffers && PyDict_CheckExact(buffers)) found = PyDict_GetItemString(buffers, name);
  require(found && THPVariable_CheckExact(found) && is_usual(THPVariable_Unpack(found)));
  return THPVariable_Unpack(found);
}

// Finds a buffer that will be updated in place. If it has another owner, autograd may have saved
// it.
inline const Tensor& unshared_buffer_of(PyObject* dict, const char* name) {
  const Tensor& tensor = buffer_of(dict, name);
  require(tensor.use_count() == 1);
  return tensor;
}

inline Tensors serve(Arguments arguments) {
  static const NativeOp observe_into("_observe_into", OnRefusal::kDecline);
  PyObject *module = arguments[kCall.module_dict], *observer = arguments[kCall.observer_dict];
  // During a backward pass the call may be a recomputation, which must not update the observer.
  require(PyDict_Check(module) && PyDict_Check(observer) &&
          torch::autograd::get_current_graph_task_id() < 0);
  const Tensor input = tensor_of(arguments[kCall.input]), eps = buffer_of(observer, "eps");
  const Tensor state[] = {
      unshared_buffer_of(observer, "min_val"), unshared_buffer_of(observer, "max_val"),
      unshared_buffer_of(module, "scale"), unshared_buffer_of(module, "zero_point")};
  const auto& [min_val, max_val, scale, zero_point] = state;
  const Tensor observing = buffer_of(module, "observer_enabled");
  const Tensor enabled = buffer_of(module, "fake_quant_enabled");
  const Tensor& deriving = arguments[kCall.is_fused] == Py_True ? enabled : observing;
  const size_t first_number = kObservation.layout.tensors;
  const Fields numbers = fields_of(arguments[kCall.numbers], kObservation.layout, first_number);
  const auto number = [&](Position field) -> const IValue& {
    return numbers[field - first_number];
  };
  // The native op would refuse other dtypes too, but a refusal is slow.
  require(scale.scalar_type() == at::kFloat && min_val.scalar_type() == at::kFloat);
  {
    const pybind11::gil_scoped_release released;
    for (const Tensor& tensor : state) tensor.mutable_data_ptr();  // This ends copy-on-write.
    observe_into.with_workspace(input, reduction_workspace(input, scale.numel()), input, observing,
                                deriving, eps, min_val, max_val, scale, zero_point, numbers);
  }
  for (const Tensor& tensor : state) {
    if (!tensor.is_inference()) torch::autograd::impl::bump_version(tensor);
  }

  const bool is_fractional = !number(kObservation.axis).isNone() && zero_point.is_floating_point();
  Fields qparams =
      new_qparams(number(kObservation.quant_min).toInt(), number(kObservation.quant_max).toInt(),
                  is_fractional ? *kFractionalRounding : *kTorchRounding);
  qparams[kQParams.scale] = scale;
  qparams[kQParams.zero_point] = zero_point;
  qparams[kQParams.axis] = number(kObservation.axis);
  qparams[kQParams.enabled] = enabled;
  return fake_quantize_with(input, qparams);
}

}  // namespace observed

}  // namespace torch_ops::eager
