// The rotary position embedding. The Python twins of this file are in torch_ops/_ops/rope/.
#pragma once

#include "node.h"

namespace torch_ops::eager::rope {

TORCH_OPS_RECORD(kCall, "torch_ops._core.eager:ABSENT.rope", input, cos, sin, interleaved, per_pair,
                 out_dtype);
TORCH_OPS_RECORD(kOptions, "torch_ops._ops.rope.reference:Options", interleaved, per_pair,
                 transposed);
TORCH_OPS_RECORD(kInputs, "torch_ops._ops.rope.passes:INPUTS", input, cos, sin);
TORCH_OPS_RECORD(kSaved, "torch_ops._ops.rope.passes:Saved", input, cos, sin, input_dtype, strides,
                 options);

// These are in the order of `FLOATING_DTYPES` in torch_ops/_core/checks.py.
constexpr at::ScalarType kFloatingDTypes[] = {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};

// Casts the tables, unless the kernels can read them beside this input. It declines tables that
// need a gradient, which only Python computes.
inline void settle_tables(const Tensor& input, Tensor& cos, Tensor& sin) {
  require(cos.defined() && sin.defined() && cos.dtype() == sin.dtype() &&
          is_floating(cos.scalar_type()));
  require(!c10::GradMode::is_enabled() || !(cos.requires_grad() || sin.requires_grad()));
  const auto real = compute_dtype(input.scalar_type());
  if (cos.dtype() == input.dtype() || cos.scalar_type() == real) return;
  cos = cos.to(real);
  sin = sin.to(real);
}

// Returns the output's dtype. It declines one that the kernels do not write.
inline at::ScalarType output_dtype(const Tensor& input, PyObject* out_dtype) {
  const at::ScalarType own = input.scalar_type(), dtype = dtype_of(out_dtype).value_or(own);
  require(dtype == own || dtype == compute_dtype(own));
  return dtype;
}

inline Slots backward(const Tensors& grads, Needs, const Saved& saved) {
  static const NativeOp rope_into("_rope_into", OnRefusal::kThrow);
  const auto forward_options = saved.tuple(kSaved.options);
  Fields options(forward_options.begin(), forward_options.end());
  options[kOptions.transposed] = true;
  const auto dtype = kFloatingDTypes[saved.value(kSaved.input_dtype).toInt()];
  Slots result;
  result[kInputs.input] = empty_with_strides(grads[0], saved.tuple(kSaved.strides), dtype);
  rope_into(grads[0], saved.tensor(kSaved.cos), saved.tensor(kSaved.sin), options,
            result[kInputs.input]);
  return result;
}

inline const Gradient kGradient{"TorchOpsRopeBackward", "torch_ops._ops.rope.passes:GRADIENT",
                                backward};

inline Tensors serve(Arguments arguments) {
  static const NativeOp rope_into("_rope_into", OnRefusal::kDecline);
  Slots inputs;
  const Tensor& input = inputs[kInputs.input] = tensor_of(arguments[kCall.input]);
  Tensor cos = tensor_of(arguments[kCall.cos]), sin = tensor_of(arguments[kCall.sin]);
  Fields options(kOptions.layout.size);
  options[kOptions.interleaved] = bool_of(arguments[kCall.interleaved]);
  options[kOptions.per_pair] = bool_of(arguments[kCall.per_pair]);
  options[kOptions.transposed] = false;
  const auto dtype = output_dtype(input, arguments[kCall.out_dtype]);

  const pybind11::gil_scoped_release released;
  settle_tables(input, cos, sin);
  const Tensor output = empty_like(input, dtype);
  rope_into(input, cos, sin, options, output);
  if (records_grad(inputs)) {
    const auto* own =
        std::find(std::begin(kFloatingDTypes), std::end(kFloatingDTypes), input.scalar_type());
    Saved saved(kSaved.layout);
    saved.tensor(kSaved.cos) = cos;
    saved.tensor(kSaved.sin) = sin;
    saved.value(kSaved.input_dtype) = int64_t(own - kFloatingDTypes);
    saved.value(kSaved.strides) = tuple_of(output.strides());
    saved.value(kSaved.options) = tuple_of(options);
    Node::attach(kGradient, inputs, output, std::move(saved));
  }
  return {output};
}

}  // namespace torch_ops::eager::rope
