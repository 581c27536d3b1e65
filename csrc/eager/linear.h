// A linear layer whose weight is rounded by a dynamic scheme, for QAT without adapters. The
// backward pass rounds the weight again, so that no rounded copy has to be kept until then. Its
// Python twin is in torch_ops/_ops/quant/dynamic/linear.py.
#pragma once

#include <ATen/ops/linear.h>

#include "dynamic.h"

namespace torch_ops::eager::rounded_linear {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.rounded_linear", input, weight, bias, spec,
                 amax, importance);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.quant.dynamic.linear:INPUTS", input, weight, bias);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.quant.dynamic.linear:Saved", input, weight, amax,
                 importance, spec);

inline Tensor round(const Tensor& weight, const Tensor& amax, const Tensor& importance, Spec spec) {
  static const NativeOp scheme_into("_scheme_into", OnRefusal::kDecline);
  const Tensor rounded = empty_like(weight, weight.scalar_type()), none;
  scheme_into(weight, spec.find_range(weight, amax), amax, none, none, importance, spec.native(),
              rounded, none, none, none);
  return rounded;
}

inline Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const Tensor &input = saved.tensor(kSaved.input), &weight = saved.tensor(kSaved.weight);
  const Tensor &grad = grads[0], rows = grad.reshape({-1, grad.size(-1)});
  Slots result;
  if (needs[kInputs.input]) {
    const Spec spec{saved.tuple(kSaved.spec)};
    at::DimVector sizes(grad.sizes());
    sizes.back() = weight.size(1);
    const Tensor importance = contiguous(saved.tensor(kSaved.importance));
    const Tensor rounded = round(weight, saved.tensor(kSaved.amax), importance, spec);
    result[kInputs.input] = rows.mm(rounded).view(sizes);
  }
  if (needs[kInputs.weight]) {
    // A gradient in the weight's own layout saves autograd a copy.
    const Tensor inputs = input.reshape({-1, input.size(-1)});
    const bool is_transposed = weight.stride(0) < weight.stride(1);
    result[kInputs.weight] = is_transposed ? inputs.t().mm(rows).t() : rows.t().mm(inputs);
  }
  if (needs[kInputs.bias]) result[kInputs.bias] = rows.sum(0);
  return result;
}

inline const Gradient kGradient{"TorchOpsRoundedLinearBackward",
                                "torch_ops._ops.quant.dynamic.linear:GRADIENT", backward};

inline Tensors serve(Arguments arguments) {
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  const Tensor& weight = inputs[kInputs.weight] = tensor_of(arguments[kCall.weight]);
  const Tensor& bias = inputs[kInputs.bias] = tensor_of(arguments[kCall.bias]);
  const Tensor amax = tensor_of(arguments[kCall.amax]);
  const Tensor importance = tensor_of(arguments[kCall.importance]);
  const Fields fields = fields_of(arguments[kCall.spec], kSpec.layout);
  const Spec spec{fields};
  require(weight.defined() && weight.dim() == 2 && weight.device() == input.device() &&
          weight.scalar_type() == input.scalar_type() && spec.passes_every_gradient());

  const pybind11::gil_scoped_release released;
  Tensor output;
  {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    output = at::linear(input, round(weight, amax, importance, spec), bias);
  }
  if (records_grad(inputs)) {
    Saved saved(kSaved.layout);
    if (weight.requires_grad()) saved.tensor(kSaved.input) = input;
    saved.tensor(kSaved.weight) = weight;
    saved.tensor(kSaved.amax) = amax;
    saved.tensor(kSaved.importance) = importance;
    saved.value(kSaved.spec) = tuple_of(fields);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {output};
}

}  // namespace torch_ops::eager::rounded_linear
