// The native op of the KL divergence between rows of logits.
#pragma once

#include "bindings/operand.h"
#include "divergence/args.h"

namespace torch_ops::bindings {

template <class Backend>
void divergence_into(Tensor input_tensor, Tensor target_tensor, Tensor output_tensor,
                     OptionalTensor grad_tensor) {
  constexpr const char* kOp = "divergence";
  const Operand input(kOp, "input", input_tensor), target(kOp, "target", target_tensor);
  Operand output(kOp, "output", output_tensor), grad(kOp, "grad_input", grad_tensor);
  grad.may_replace(input);
  check_placement({&input, &target}, {&output, &grad});
  if (input.sizes.size() != 2 || input.sizes[1] == 0 || input.sizes[0] > INT32_MAX) {
    input.reject("must be a matrix with at least one column and fewer than 2^31 rows, got ",
                 describe(input.sizes));
  }
  for (const Operand* matrix : std::initializer_list<const Operand*>{&input, &target, &grad}) {
    matrix->has_shape(input.sizes).has_dtype(input.floating().dtype).contiguous();
  }
  const int64_t rows = input.sizes[0];
  output.has_shape({rows}).has_dtype(compute_dtype(input.dtype)).contiguous();
  if (rows == 0) return;
  Backend::run(input.device_index, Divergence{input.dtype, rows, input.sizes[1], input.data,
                                              target.data, output.data, grad.data});
}

}  // namespace torch_ops::bindings
