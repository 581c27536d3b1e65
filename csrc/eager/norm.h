// The norms. torch_ops/norm/op.py settles the arguments in the same way, and passes.py allocates.
#pragma once

#include "node.h"

namespace torch_ops::eager {

struct Norm {
  enum Slot { kInput, kResidual, kWeight, kBias };

  // torch_ops/norm/options.py. The native ops take all but the last.
  struct Options {
    enum { kDim, kDims, kEps, kWeightOffset, kCentered, kTrailing };
    c10::ArrayRef<IValue> fields;

    c10::ArrayRef<IValue> native() const { return fields.slice(0, kTrailing); }

    Tensor allocate(const Tensor& input, at::ScalarType dtype) const {
      // Torch's rms_norm keeps channels-last, and no other format.
      const bool keeps_format = !fields[kTrailing].toBool() ||
                                (!fields[kCentered].toBool() && input.stride(-1) != 1 &&
                                 input.suggest_memory_format() != at::MemoryFormat::Contiguous);
      return keeps_format ? empty_like(input, dtype) : new_empty(input, input.sizes(), dtype);
    }
  };

  // Contiguous, and starting at a multiple of 16 bytes.
  static Tensor packed(const Tensor& parameter) {
    if (!parameter.defined() ||
        (parameter.is_contiguous() && parameter.storage_offset() % 8 == 0)) {
      return parameter;
    }
    return parameter.detach().clone(at::MemoryFormat::Contiguous);
  }

  // DeepSpeed empties a parameter after its pass. Checkpointing has an alias of one that trains.
  static Tensor to_save(const Tensor& parameter) {
    return parameter.defined() && !parameter.requires_grad() ? parameter.detach() : parameter;
  }

  static Tensors forward(const Slots& in, at::ScalarType dtype, Options options, int64_t rows) {
    static const NativeOp norm_into("_norm_into", OnRefusal::kDecline);
    const Tensor &input = in[kInput], &residual = in[kResidual];
    const bool adds = residual.defined(), records = records_grad(in);
    const bool swaps = adds && residual.itemsize() > input.itemsize();
    const Tensor &wider = swaps ? residual : input, &addend = swaps ? input : residual;
    Tensors outputs{options.allocate(input, dtype)};
    const Tensor summed = adds ? options.allocate(input, wider.scalar_type()) : Tensor();
    const int64_t kinds = 1 + options.fields[Options::kCentered].toBool();
    const Tensor moments =
        records ? new_empty(input, {kinds, rows}, compute_dtype(input.scalar_type())) : Tensor();
    norm_into.with_workspace(input, 0, wider, addend, packed(in[kWeight]), packed(in[kBias]),
                             options.native(), outputs[0], summed, moments);
    if (adds) outputs.push_back(summed);
    if (!records) return outputs;

    // `own` has the dtype and the slot of a term that is narrower than the sum.
    const bool is_narrow = adds && addend.dtype() != wider.dtype();
    Saved saved{{adds ? summed : input, to_save(in[kWeight]), to_save(in[kBias]), moments},
                {tuple_of(options.fields)},
                is_narrow ? int(addend.scalar_type()) << 1 | (swaps ? kInput : kResidual) : 0};
    const bool sum_learns = adds && (requires_grad(input) || requires_grad(residual));
    Node::attach(kGradient, in, {outputs.data(), 1u + sum_learns}, std::move(saved));
    return outputs;
  }

  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    static const NativeOp backward_into("_norm_backward_into", OnRefusal::kThrow);
    const Tensor &input = saved.tensors[0], &weight = saved.tensors[1], &bias = saved.tensors[2];
    const Options options{saved.values[0].toTupleRef().elements()};
    const int narrow_slot = saved.own & 1;
    Slots found;
    Tensor wide, narrow;
    if (needs[kInput] || needs[kResidual]) wide = options.allocate(input, input.scalar_type());
    found[kInput] = found[kResidual] = wide;
    if (saved.own && needs[narrow_slot]) {
      found[narrow_slot] = narrow = options.allocate(input, at::ScalarType(saved.own >> 1));
    }
    if (needs[kWeight]) found[kWeight] = new_empty(input, weight.sizes(), weight.scalar_type());
    if (needs[kBias]) found[kBias] = new_empty(input, bias.sizes(), bias.scalar_type());

    const Tensor moments = contiguous(saved.tensors[3]);
    int64_t workspace = 0;
    if (input.is_cuda() && (needs[kWeight] || needs[kBias])) {
      const int64_t width = input.numel() / moments.size(1);
      workspace = setup.norm_backward_workspace(input.numel(), width, count_sms(input));
    }
    backward_into.with_workspace(input, workspace, grads[0], grads.size() > 1 ? grads[1] : Tensor(),
                                 input, packed(weight), moments, options.native(), wide, narrow,
                                 found[kWeight], found[kBias]);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsNormBackward", "_norm", backward};
};

// How many dimensions `normalized_shape` names. They must be those of `input` from `first` on, or
// without `first` its last.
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

// The dtypes of a call, as in torch_ops/norm/dtypes.py. Returns the one that the kernel writes.
inline at::ScalarType settle_dtypes(Slots& in, bool centered,
                                    std::optional<at::ScalarType>& result) {
  const at::ScalarType own = in[Norm::kInput].scalar_type(), real = compute_dtype(own);
  const bool widens = in[Norm::kInput].is_cuda() && own != at::kDouble &&
                      (centered || setup.autocasts_rms_norm) &&
                      autocasts(DispatchKey::AutocastCUDA);
  if (!result) result = widens ? at::kFloat : own;
  require(is_floating(*result) && (*result != at::kDouble || own == at::kDouble));

  const auto differs = [&](int slot) {
    return in[slot].defined() && in[slot].scalar_type() != own;
  };
  const bool casts = (differs(Norm::kWeight) || differs(Norm::kBias)) && (!centered || widens);
  for (int slot : {Norm::kWeight, Norm::kBias}) {
    if (!in[slot].defined()) continue;
    const at::ScalarType dtype = in[slot].scalar_type();
    require(casts ? is_floating(dtype) && (!centered || dtype != at::kDouble)
                  : dtype == own || dtype == real);
    if (casts && dtype != real) in[slot] = in[slot].to(real);
  }
  const Tensor& residual = in[Norm::kResidual];
  const auto narrowest =
      residual.defined() && c10::elementSize(own) > 2 ? residual.scalar_type() : own;
  return narrowest == *result || narrowest == at::kFloat ? *result : compute_dtype(narrowest);
}

// (input, residual, normalized_shape, weight, bias, eps, dim, out_dtype, weight_offset, centered)
inline Tensors norm(PyObject* const* arguments) {
  Slots in{tensor_of(arguments[0]), tensor_of(arguments[1]), tensor_of(arguments[3]),
           tensor_of(arguments[4])};
  const Tensor& input = in[Norm::kInput];
  const bool centered = arguments[9] == Py_True, trailing = arguments[6] == Py_None;
  std::optional<int64_t> first;
  if (!trailing) first = integer_of(arguments[6]);
  if (first && *first < 0) *first += input.dim();
  const int64_t dims = match_shape(arguments[2], input, first);
  const int64_t width =
      c10::multiply_integers(input.sizes().slice(first.value_or(input.dim() - dims), dims));
  const double default_eps = input.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23;
  const double eps = !centered && arguments[5] == Py_None ? default_eps : real_of(arguments[5]);
  require(eps >= 0);
  const IValue options[] = {first.value_or(-dims), dims,     eps,
                            real_of(arguments[8]), centered, trailing};
  std::optional<at::ScalarType> result;
  if (arguments[7] != Py_None) {
    require(THPDtype_Check(arguments[7]));
    result = reinterpret_cast<THPDtype*>(arguments[7])->scalar_type;
  }

  const pybind11::gil_scoped_release released;
  const at::ScalarType written = settle_dtypes(in, centered, result);
  Tensors outputs = Norm::forward(in, written, {options}, input.numel() / width);
  if (written != *result) outputs[0] = outputs[0].to(*result);
  return outputs;
}

}  // namespace torch_ops::eager
