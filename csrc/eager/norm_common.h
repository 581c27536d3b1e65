// What all of the norms share. Most of it has a twin of the same name in
// torch_ops/_ops/norm/passes.py.
#pragma once

#include "node.h"

namespace torch_ops::eager {

// Returns a weight or a bias as the kernels can read it, which may take a copy. They need it to be
// contiguous and to start at a multiple of 16 bytes. A parameter that broadcasts against an input
// with `rank` dimensions may have gaps between its rows.
inline Tensor packed(const Tensor& parameter, int64_t rank = 0) {
  if (!parameter.defined()) return parameter;
  const auto has_packed_rows = [&] {
    return rank > 2 && parameter.dim() == rank && parameter.stride(-1) == 1 &&
           parameter.size(-1) > 1 && parameter.numel() == parameter.size(0) * parameter.size(-1) &&
           parameter.stride(0) % 8 == 0;
  };
  if (parameter.storage_offset() % 8 == 0 && (parameter.is_contiguous() || has_packed_rows())) {
    return parameter;
  }
  return parameter.detach().clone(at::MemoryFormat::Contiguous);
}

// Returns the size of the workspace for the partial sums of the parameters' gradients.
inline int64_t workspace_for(const Tensor& input, const Tensor& moments, bool is_needed) {
  if (!input.is_cuda() || !is_needed) return 0;
  const int64_t width = input.numel() / moments.size(1);
  return setup.norm_backward_workspace(input.numel(), width, count_sms(input));
}

// Returns the tensor to save for a parameter: an alias if it is frozen, or else itself. DeepSpeed
// empties a parameter after the forward pass, and an alias keeps the values. Activation
// checkpointing makes its own alias of a parameter that requires grad.
inline Tensor to_save(const Tensor& parameter) {
  return parameter.defined() && !parameter.requires_grad() ? parameter.detach() : parameter;
}

// In an RMS norm, an eps of None stands for the epsilon of the compute dtype.
inline double eps_of(PyObject* object, const Tensor& input, bool centered) {
  const double default_eps = input.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23;
  const double eps = !centered && object == Py_None ? default_eps : real_of(object);
  require(eps >= 0);
  return eps;
}

// Returns the number of dimensions in a `normalized_shape`. Its sizes must be those of `input` from
// dimension `first` on. Without `first`, they must be the last ones.
inline int64_t match_shape(PyObject* shape, const Tensor& input, std::optional<int64_t> first) {
  const bool is_sequence = PyTuple_Check(shape) || PyList_CheckExact(shape);
  const int64_t dims = is_sequence ? PySequence_Fast_GET_SIZE(shape) : 1;
  const int64_t start = first.value_or(input.dim() - dims);
  require(dims > 0 && start >= 0 && start <= input.dim() - dims);
  for (int64_t i = 0; i < dims; ++i) {
    require(integer_of(is_sequence ? PySequence_Fast_GET_ITEM(shape, i) : shape) ==
            input.size(start + i));
  }
  return dims;
}

struct OutputDTypes {
  at::ScalarType written;   // by the kernel
  at::ScalarType returned;  // to the caller, after a cast if the two differ
};

// Applies the rules of torch_ops/_ops/norm/dtypes.py. It casts `weight` and `bias` where torch
// accepts a dtype that the kernels do not.
inline OutputDTypes settle_dtypes(const Tensor& input, const Tensor& residual, Tensor& weight,
                                  Tensor& bias, bool centered,
                                  std::optional<at::ScalarType> out_dtype) {
  const at::ScalarType own = input.scalar_type(), real = compute_dtype(own);
  const bool widens = input.is_cuda() && own != at::kDouble &&
                      (centered || setup.autocasts_rms_norm) &&
                      autocasts(DispatchKey::AutocastCUDA);
  const at::ScalarType returned = out_dtype.value_or(widens ? at::kFloat : own);
  require(is_floating(returned) && (returned != at::kDouble || own == at::kDouble));

  const auto differs = [&](const Tensor& parameter) {
    return parameter.defined() && parameter.scalar_type() != own;
  };
  const bool casts = (differs(weight) || differs(bias)) && (!centered || widens);
  for (Tensor* parameter : {&weight, &bias}) {
    if (!parameter->defined()) continue;
    const at::ScalarType dtype = parameter->scalar_type();
    require(casts ? is_floating(dtype) && (!centered || dtype != at::kDouble)
                  : dtype == own || dtype == real);
    if (casts && dtype != real) *parameter = parameter->to(real);
  }
  const auto narrowest =
      residual.defined() && c10::elementSize(own) > 2 ? residual.scalar_type() : own;
  const bool kernel_converts = narrowest == returned || narrowest == at::kFloat;
  return {kernel_converts ? returned : compute_dtype(narrowest), returned};
}

}  // namespace torch_ops::eager
