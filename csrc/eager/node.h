// The autograd node of every op. It is written like torch's own, because a
// `torch::autograd::Function` takes microseconds more in each direction.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "native_op.h"

namespace torch_ops::eager {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using Tensors = std::vector<Tensor>;

// An op's differentiable inputs, or their gradients. Any may be undefined.
constexpr int kSlots = 4;
using Slots = std::array<Tensor, kSlots>;
using Needs = std::array<bool, kSlots>;

// The arguments of a Python `Gradient.backward`, in their order. A checkpoint may run the one path
// and recompute with the other, and a backward pass that is not usual goes to Python.
struct Saved {
  c10::SmallVector<Tensor, kSlots> tensors;
  c10::SmallVector<IValue, 3> values;
  int64_t own = 0;  // which Python does not get
};

struct Gradient {
  const char* name;  // of the node, as profilers and `grad_fn` show it
  const char* pass;  // the Python `Pass` whose gradient `backward` repeats
  Slots (*backward)(const Tensors& grads, Needs needs, const Saved& saved);
  void (*before_reading)(const Saved& saved) = nullptr;  // for a tensor that may still be resized
};

inline bool requires_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

inline bool records_grad(const Slots& inputs) {
  return c10::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), requires_grad);
}

// `call` has the pass's name, the needs, the saved values, and then each saved tensor.
inline Tensors differentiate_in_python(const Tensors& grads, const Values& call) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::list found =
      pybind11::handle(setup.differentiate)(to_python(tuple_of(grads)), *to_python(tuple_of(call)));
  Tensors result(kSlots);
  for (size_t slot = 0; slot < found.size(); ++slot) {
    if (!found[slot].is_none()) result[slot] = found[slot].cast<Tensor>();
  }
  return result;
}

class Node : public autograd::Node {
 public:
  Node(const Gradient& gradient, const Slots& in)
      : autograd::Node(autograd::collect_next_edges(in[0], in[1], in[2], in[3])),
        gradient_(gradient) {}

  // Makes `outputs`, which the kernel has written already, depend on `inputs`.
  static void attach(const Gradient& gradient, const Slots& inputs, at::TensorList outputs,
                     Saved saved) {
    const auto node = make<decltype(autograd::Edge::function)>(gradient, inputs);
    Node& self = static_cast<Node&>(*node);
    for (const Tensor& output : outputs) autograd::set_history(output, node);
    for (const Tensor& tensor : saved.tensors) {
      self.tensors_.emplace_back(tensor, tensor.defined() && tensor.grad_fn() == node);
    }
    self.values_ = std::move(saved.values);
    self.own_ = saved.own;
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
    autograd::fire_node_creation_hooks(node);
#endif
  }

  std::string name() const override { return gradient_.name; }

  Tensors apply(Tensors&& grads) override {
    const Saved saved = unpack();
    if (gradient_.before_reading) gradient_.before_reading(saved);
    // An add's sum may be all that was used. Python then hands its gradient on.
    const bool is_served = !c10::GradMode::is_enabled() && is_usual_mode() && grads[0].defined() &&
                           std::all_of(grads.begin(), grads.end(), is_usual) &&
                           std::all_of(saved.tensors.begin(), saved.tensors.end(), is_usual);
    if (!is_served) return differentiate_in_python(grads, for_python(saved));
    const Needs wanted = needs();
    Slots found;
    try {
      found = gradient_.backward(grads, wanted, saved);
    } catch (const Declined&) {
      return differentiate_in_python(grads, for_python(saved));
    }
    Tensors result(kSlots);
    for (int slot = 0; slot < kSlots; ++slot) {
      if (wanted[slot]) result[slot] = std::move(found[slot]);
    }
    return result;
  }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (autograd::SavedVariable& tensor : tensors_) tensor.reset_data();
  }

  // Compiled autograd's key for this node. In a tuple, the values are constants to it.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(name());
    key.collect(tuple_of(values_));
    for (const autograd::SavedVariable& tensor : tensors_) key.collect(tensor, true);
  }

  // Compiled autograd traces the Python gradient, which then takes the registered op.
  Tensors apply_with_saved(const Tensors& grads, compiled::SwapSavedVariables& swap) override {
    for (autograd::SavedVariable& tensor : tensors_) swap.before(tensor);
    const Values call = for_python(unpack());
    std::vector<at::TypePtr> schema;
    for (const IValue& value : call) {
      schema.push_back(value.isTensor() ? at::TypePtr(at::TensorType::get()) : value.type());
    }
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(
        swap.get_py_compiler(), name(), differentiate_in_python, schema, true, true);
    const auto metadata = compiled::get_input_metadata(next_edges());
    Tensors result = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, grads, call,
        compiled::IValuePacker<std::remove_const_t<decltype(metadata)>>::pack(metadata));
    for (autograd::SavedVariable& tensor : tensors_) swap.after(tensor);
    return result;
  }

 private:
  // Older torch shares its nodes, with a deleter that keeps a long chain off the stack.
  template <class Pointer>
  static Pointer make(const Gradient& gradient, const Slots& inputs) {
    if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
      return Pointer(new Node(gradient, inputs), [](auto* node) { deleteNode(node); });
    } else {
      return c10::make_intrusive<std::conditional_t<true, Node, Pointer>>(gradient, inputs);
    }
  }

  Needs needs() const {
    Needs needs;
    for (int slot = 0; slot < kSlots; ++slot) needs[slot] = task_should_compute_output(slot);
    return needs;
  }

  Saved unpack() {
    const std::lock_guard lock(mutex_);
    Saved saved{{}, values_, own_};
    for (const auto& tensor : tensors_) saved.tensors.push_back(tensor.unpack(getptr()));
    return saved;
  }

  Values for_python(const Saved& saved) const {
    Values call{gradient_.pass, tuple_of(needs()), tuple_of(saved.values)};
    for (const Tensor& tensor : saved.tensors) call.push_back(optional(tensor));
    return call;
  }

  const Gradient& gradient_;
  c10::SmallVector<autograd::SavedVariable, kSlots> tensors_;
  decltype(Saved::values) values_;
  int64_t own_ = 0;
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
