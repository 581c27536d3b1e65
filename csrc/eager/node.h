// The autograd node of every op.
//
// An `Op` has `kPass`, the name of the Python `Pass` whose gradient it repeats, and a `backward`.
// It saves the same tensors in the same order as that pass: a checkpoint may run the one and
// recompute with the other, and a backward pass that is not usual goes to Python.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "native_op.h"

namespace torch_ops::eager {

using torch::autograd::AutogradContext;
using Tensors = std::vector<Tensor>;

// An op's differentiable inputs, or their gradients. Any may be undefined.
constexpr int kSlots = 4;
using Slots = std::array<Tensor, kSlots>;

struct Saved {
  Tensors tensors;
  Values values;    // these follow the tensors among the arguments of the Python `backward`
  int64_t own = 0;  // which Python does not get
};

inline bool requires_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

inline bool records_grad(const Slots& inputs) {
  return c10::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), requires_grad);
}

using Needs = std::array<bool, kSlots>;

inline Slots differentiate_in_python(const char* pass, const Tensors& grads, Needs needs,
                                     const Saved& saved) {
  Values all(saved.tensors.begin(), saved.tensors.end());
  all.insert(all.end(), saved.values.begin(), saved.values.end());
  const pybind11::gil_scoped_acquire gil;
  const pybind11::list found = pybind11::handle(setup.differentiate)(
      pass, to_python(tuple_of(grads)), to_python(tuple_of(needs)), to_python(tuple_of(all)));
  Slots result;
  for (size_t slot = 0; slot < found.size(); ++slot) {
    if (!found[slot].is_none()) result[slot] = found[slot].cast<Tensor>();
  }
  return result;
}

template <class Op>
struct Node : torch::autograd::Function<Node<Op>> {
  // Compiled autograd may trace `backward`, which then takes the registered op.
  static constexpr bool is_traceable = true;

  struct Record {
    Tensors outputs;
    Saved saved;
    Tensor constant;      // an output that depends on no input that requires grad
    int64_t present = 0;  // a bit for each slot that has an input
  };

  // Makes `record.outputs`, which the kernel has written already, depend on `inputs`.
  static Tensors attach(const Slots& inputs, Record record) {
    c10::SmallVector<Tensor, kSlots> defined;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!inputs[slot].defined()) continue;
      defined.push_back(inputs[slot]);
      record.present |= 1 << slot;
    }
    return Node::apply(at::TensorList(defined), &record);
  }

  static Tensors forward(AutogradContext* context, at::TensorList, Record* record) {
    Values& values = record->saved.values;
    values.emplace_back(record->saved.own << kSlots | record->present);
    // In one tuple, which compiled autograd takes as a constant.
    context->saved_data.emplace("values", c10::ivalue::Tuple::create(std::move(values)));
    context->save_for_backward(std::move(record->saved.tensors));
    context->set_materialize_grads(false);
    if (record->constant.defined()) context->mark_non_differentiable({record->constant});
    return std::move(record->outputs);
  }

  static Tensors backward(AutogradContext* context, const Tensors& grads) {
    const auto& values = context->saved_data["values"].toTupleRef().elements();
    const int64_t bits = values.back().toInt();
    const Saved saved{context->get_saved_variables(), Values(values.begin(), values.end() - 1),
                      bits >> kSlots};
    Needs needs{};
    for (int slot = 0, edge = 0; slot < kSlots; ++slot) {
      needs[slot] = (bits >> slot & 1) && context->needs_input_grad(edge++);
    }
    const auto are_usual = [](const Tensors& all) {
      return std::all_of(all.begin(), all.end(), is_usual);
    };
    // An add's sum may be all that was used. Python then hands its gradient on.
    const bool is_served = !c10::GradMode::is_enabled() && is_usual_mode() && grads[0].defined() &&
                           are_usual(grads) && are_usual(saved.tensors);
    Slots found = is_served ? Op::backward(grads, needs, saved)
                            : differentiate_in_python(Op::kPass, grads, needs, saved);
    Tensors result;
    result.reserve(kSlots + 1);
    for (int slot = 0; slot < kSlots; ++slot) {
      if (bits >> slot & 1) result.push_back(needs[slot] ? std::move(found[slot]) : Tensor());
    }
    result.emplace_back();  // for the record
    return result;
  }
};

// A saved-tensor hook may hand back any strides.
inline Tensor contiguous(const Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

// Of the shape of `like`, and the strides in a saved tuple.
inline Tensor empty_with_strides(const Tensor& like, const IValue& saved) {
  at::DimVector strides;
  for (const IValue& stride : saved.toTupleRef().elements()) strides.push_back(stride.toInt());
  return at::empty_strided(like.sizes(), strides, like.options());
}

}  // namespace torch_ops::eager
