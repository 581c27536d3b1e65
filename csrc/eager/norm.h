// The norms. torch_ops/_ops/norm/op.py settles the arguments in the same way, and passes.py allocates.
#pragma once

#include "kept_columns.h"
#include "node.h"

namespace torch_ops::eager {

struct Norm {
  enum Slot { kInput, kResidual, kWeight, kBias };

  // torch_ops/_ops/norm/options.py. The native ops take all but the last.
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

  // Starting at a multiple of 16 bytes, and contiguous but for gaps between the rows of one that
  // broadcasts against an input of `rank`.
  static Tensor packed(const Tensor& parameter, int64_t rank = 0) {
    if (!parameter.defined()) return parameter;
    const auto has_packed_rows = [&] {
      return rank > 2 && parameter.dim() == rank && parameter.stride(-1) == 1 &&
             parameter.size(-1) > 1 &&
             parameter.numel() == parameter.size(0) * parameter.size(-1) &&
             parameter.stride(0) % 8 == 0;
    };
    if (parameter.storage_offset() % 8 == 0 && (parameter.is_contiguous() || has_packed_rows())) {
      return parameter;
    }
    return parameter.detach().clone(at::MemoryFormat::Contiguous);
  }

  static Tensor like_parameter(const Tensor& parameter) {
    return new_empty(parameter, parameter.sizes(), parameter.scalar_type());
  }

  // For the partial sums of the parameters' gradients.
  static int64_t workspace_for(const Tensor& input, const Tensor& moments, bool is_needed) {
    if (!input.is_cuda() || !is_needed) return 0;
    const int64_t width = input.numel() / moments.size(1);
    return setup.norm_backward_workspace(input.numel(), width, count_sms(input));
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
    norm_into.with_workspace(input, 0, wider, addend, packed(in[kWeight], input.dim()),
                             packed(in[kBias], input.dim()), options.native(), outputs[0], summed,
                             moments);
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
    if (needs[kWeight]) found[kWeight] = like_parameter(weight);
    if (needs[kBias]) found[kBias] = like_parameter(bias);

    const Tensor moments = contiguous(saved.tensors[3]);
    const int64_t workspace = workspace_for(input, moments, needs[kWeight] || needs[kBias]);
    backward_into.with_workspace(input, workspace, grads[0], grads.size() > 1 ? grads[1] : Tensor(),
                                 input, packed(weight, input.dim()), moments, options.native(),
                                 wide, narrow, found[kWeight], found[kBias]);
    return found;
  }

  static constexpr Gradient kGradient{"TorchOpsNormBackward", "_norm", backward};
};

// torch_ops/_ops/norm/from_output.py.
struct FromOutput {
  enum Slot { kInput, kWeight, kBias };

  // Undefined if the call has to save its input, or has nothing to save.
  static Tensor forward(const Slots& in, at::ScalarType dtype, Norm::Options options, int64_t rows,
                        bool trims_later) {
    static const NativeOp norm_into("_norm_into", OnRefusal::kDecline),
        keep_columns_into("_keep_columns_into", OnRefusal::kDecline);
    constexpr int64_t kWidest = 65536;
    const Tensor& input = in[kInput];
    const int64_t width = input.numel() / rows, dims = options.fields[Norm::Options::kDims].toInt();
    const auto broadcasts = [&](int slot) { return in[slot].defined() && in[slot].dim() > dims; };
    if (!records_grad(in) || broadcasts(kWeight) || broadcasts(kBias) || width > kWidest) return {};
    const Tensor weight = Norm::packed(in[kWeight]), bias = Norm::packed(in[kBias]);
    const int64_t kinds = 1 + options.fields[Norm::Options::kCentered].toBool();
    const Tensor moments = new_empty(input, {kinds, rows}, compute_dtype(input.scalar_type())),
                 slots = new_empty(input, width, at::kInt);
    const Tensor outputs[] = {
        options.allocate(input, dtype),
        at::empty_strided(input.sizes(), at::DimVector(input.dim(), 0), input.options())};
    norm_into.with_workspace(input, 0, input, Tensor(), weight, bias, options.native(), outputs[0],
                             Tensor(), moments);
    const auto keep_columns = [&](int64_t room) {
      const Tensor kept = new_empty(input, {rows, room}, dtype);
      keep_columns_into(input, weight, bias, moments, options.native(), slots, kept);
      return kept;
    };
    // The CPU pays for each fresh page that it touches, so it first tries a sixteenth of the room.
    Tensor kept = keep_columns(input.is_cpu() ? std::min(width, width / 16 + 8) : width);
    if (input.is_cpu()) {
      const int64_t count = count_kept(slots);
      kept = used_part(count > kept.size(1) ? keep_columns(count) : kept, count);
    } else if (trims_later) {
      Untrimmed::on_current_stream(input).add(kept, slots);
    }
    Node::attach(kGradient, in, {outputs, 1u + requires_grad(input)},
                 {{outputs[0], Norm::to_save(in[kWeight]), Norm::to_save(in[kBias]), moments, slots,
                   kept, outputs[1]},
                  {tuple_of(options.fields)}});
    return outputs[0];
  }

  static Slots backward(const Tensors& grads, Needs needs, const Saved& saved) {
    static const NativeOp backward_into("_norm_backward_from_output_into", OnRefusal::kThrow);
    require(grads.size() == 1 || !grads[1].defined());
    const Tensor &output = saved.tensors[0], &weight = saved.tensors[1], &bias = saved.tensors[2],
                 &anchor = saved.tensors[6];
    const Tensor moments = contiguous(saved.tensors[3]);
    const Norm::Options options{saved.values[0].toTupleRef().elements()};
    const auto dtype = output.scalar_type();
    Slots found;
    if (needs[kInput]) {
      found[kInput] = options.allocate(
          output, anchor.itemsize() <= output.itemsize() ? dtype : compute_dtype(dtype));
    }
    if (needs[kWeight]) found[kWeight] = Norm::like_parameter(weight);
    if (needs[kBias]) found[kBias] = Norm::like_parameter(bias);
    backward_into.with_workspace(
        output, Norm::workspace_for(output, moments, needs[kWeight] || needs[kBias]), grads[0],
        output, Norm::packed(weight), Norm::packed(bias), moments, contiguous(saved.tensors[4]),
        contiguous(saved.tensors[5]), options.native(), found[kInput], found[kWeight],
        found[kBias]);
    return found;
  }

  // Autograd runs a backward pass on the stream of its forward pass.
  static void hold(const Saved& saved) {
    const Tensor& kept = saved.tensors[5];
    if (kept.is_cuda()) Untrimmed::on_current_stream(kept).hold(kept);
  }

  static constexpr Gradient kGradient{"TorchOpsNormFromOutputBackward", "_norm_saving_output",
                                      backward, hold};
};

inline std::optional<at::ScalarType> dtype_of(PyObject* object) {
  if (object == Py_None) return {};
  require(THPDtype_Check(object));
  return reinterpret_cast<THPDtype*>(object)->scalar_type;
}

// None stands for the epsilon of the compute dtype, in an RMS norm.
inline double eps_of(PyObject* object, const Tensor& input, bool centered) {
  const double default_eps = input.scalar_type() == at::kDouble ? 0x1p-52 : 0x1p-23;
  const double eps = !centered && object == Py_None ? default_eps : real_of(object);
  require(eps >= 0);
  return eps;
}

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

// The dtypes of a call, as in torch_ops/_ops/norm/dtypes.py. Returns the one that the kernel writes.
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

// (input, residual, normalized_shape, weight, bias, eps, dim, out_dtype, weight_offset,
// save_output, centered)
inline Tensors norm(PyObject* const* arguments) {
  Slots in{tensor_of(arguments[0]), tensor_of(arguments[1]), tensor_of(arguments[3]),
           tensor_of(arguments[4])};
  const Tensor& input = in[Norm::kInput];
  const bool centered = arguments[10] == Py_True, trailing = arguments[6] == Py_None;
  std::optional<int64_t> first;
  if (!trailing) first = integer_of(arguments[6]);
  if (first && *first < 0) *first += input.dim();
  const int64_t dims = match_shape(arguments[2], input, first);
  const int64_t width =
      c10::multiply_integers(input.sizes().slice(first.value_or(input.dim() - dims), dims));
  const double eps = eps_of(arguments[5], input, centered);
  require(PyBool_Check(arguments[9]));
  const IValue options[] = {first.value_or(-dims), dims,     eps,
                            real_of(arguments[8]), centered, trailing};
  std::optional<at::ScalarType> result = dtype_of(arguments[7]);
  const bool saves_output = arguments[9] == Py_True;
  const bool trims_later = saves_output && input.is_cuda() && may_trim_later();

  const pybind11::gil_scoped_release released;
  const at::ScalarType written = settle_dtypes(in, centered, result);
  if (saves_output && written == *result) {
    const Slots operands{input, in[Norm::kWeight], in[Norm::kBias]};
    const Tensor output =
        FromOutput::forward(operands, written, {options}, input.numel() / width, trims_later);
    if (output.defined()) return {output};
  }
  Tensors outputs = Norm::forward(in, written, {options}, input.numel() / width);
  if (written != *result) outputs[0] = outputs[0].to(*result);
  return outputs;
}

}  // namespace torch_ops::eager
