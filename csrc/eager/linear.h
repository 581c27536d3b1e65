// A linear layer with a rounded weight and no adapters, as in torch_ops/qat/matmul.py.
#pragma once

#include <ATen/ops/linear.h>

#include "dynamic.h"
#include "norm.h"

namespace torch_ops::eager {

struct RoundedLinear {
  enum Slot { kInput, kWeight, kBias };

  static Tensor round(const Tensor& weight, const Tensor& amax, Spec spec) {
    static const NativeOp scheme_into("_scheme_into", OnRefusal::kDecline);
    const Tensor rounded = empty_like(weight, weight.scalar_type()), none;
    scheme_into(weight, spec.find_range(weight, amax), amax, none, none, spec.native(), rounded,
                none, none, none);
    return rounded;
  }

  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    const Tensor &grad = grads[0], &input = saved.tensors[0], &weight = saved.tensors[1];
    const Tensor rows = grad.reshape({-1, grad.size(-1)});
    Slots found;
    if (needs[kInput]) {
      const Spec spec{saved.values[0].toTupleRef().elements()};
      at::DimVector sizes(grad.sizes());
      sizes.back() = weight.size(1);
      found[kInput] = rows.mm(round(weight, saved.tensors[2], spec)).view(sizes);
    }
    if (needs[kWeight]) found[kWeight] = rows.t().mm(input.reshape({-1, input.size(-1)}));
    if (needs[kBias]) found[kBias] = rows.sum(0);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsRoundedLinearBackward", "rounded_linear", backward};
};

// (input, weight, bias, spec, amax)
inline Tensors rounded_linear(PyObject* const* arguments) {
  const Slots in{tensor_of(arguments[0]), tensor_of(arguments[1]), tensor_of(arguments[2])};
  const Tensor &input = in[0], &weight = in[1], amax = tensor_of(arguments[4]);
  const Values fields = fields_of(arguments[3], Spec::kTypes);
  require(weight.defined() && weight.dim() == 2 && weight.device() == input.device() &&
          weight.scalar_type() == input.scalar_type() && Spec{fields}.passes_every_gradient());

  const pybind11::gil_scoped_release released;
  Tensor output;
  {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    output = at::linear(input, RoundedLinear::round(weight, amax, {fields}), in[2]);
  }
  if (records_grad(in)) {
    Node::attach(RoundedLinear::kGradient, in, output,
                 {{weight.requires_grad() ? input : Tensor(), weight, amax}, {tuple_of(fields)}});
  }
  return {output};
}

}  // namespace torch_ops::eager
