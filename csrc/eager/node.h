// The autograd node that all of the layer's ops use. It derives from torch's `Node` directly,
// because a `torch::autograd::Function` takes microseconds more in each direction.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "native_op.h"

namespace torch_ops::eager {

namespace autograd = torch::autograd;
namespace compiled = torch::dynamo::autograd;
using Tensors = std::vector<Tensor>;

// The differentiable inputs of an op, or their gradients, in the order of the `inputs` of its
// Python `Gradient`. Any of them may be undefined. Raise `kSlots` for an op that has more.
constexpr int kSlots = 5;
using Slots = std::array<Tensor, kSlots>;
using Needs = std::array<bool, kSlots>;

// What a forward pass saves: the fields of the op's `Saved` record in Python, tensors first. The
// two languages must save the same, because a backward pass that is not a usual one goes to Python,
// and activation checkpointing may run a forward pass in one language and repeat it in the other.
struct Saved {
  static constexpr int kInlineTensors = 6, kInlineValues = 3;  // More go to the heap.
  c10::SmallVector<Tensor, kInlineTensors> tensors;
  c10::SmallVector<IValue, kInlineValues> values;

  Saved() = default;
  // Every tensor starts out undefined, and every other value as None.
  explicit Saved(const Layout& layout)
      : tensors(layout.tensors), values(layout.size - layout.tensors) {}

  Tensor& tensor(Position field) { return tensors[field]; }
  const Tensor& tensor(Position field) const { return tensors[field]; }
  IValue& value(Position field) { return values[field - tensors.size()]; }
  const IValue& value(Position field) const { return values[field - tensors.size()]; }

  // Returns the elements of a value that is a tuple, such as a record of options.
  c10::ArrayRef<IValue> tuple(Position field) const { return value(field).toTupleRef().elements(); }
};

// The backward pass of one op.
struct Gradient {
  // `grads` are in the order of the `outputs` of the Python `Gradient`, and the first is defined.
  using Backward = Slots (*)(const Tensors& grads, Needs needs, const Saved& saved);
  using Hook = void (*)(const Saved& saved);

  Gradient(const char* name, const char* path, Backward backward, Hook before_reading = nullptr)
      : name(name), path(path), backward(backward), before_reading(before_reading) {
    requests().gradients.push_back(path);
  }

  const char* name;  // of the node, as profilers and `grad_fn` show it
  const char* path;  // of the Python `Gradient` that computes the same as `backward`
  Backward backward;
  Hook before_reading;  // runs before either language reads the saved tensors
};

inline bool requires_grad(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

inline bool records_grad(const Slots& inputs) {
  return c10::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), requires_grad);
}

// `call` holds the arguments that follow `grads` in `_differentiate` of torch_ops/_core/eager.py.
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
  Node(const Gradient& gradient, const Slots& inputs)
      : autograd::Node(edges_to(inputs)), gradient_(gradient) {}

  // Records that `outputs`, which the kernel has written already, were computed from `inputs`. They
  // are the first of the `outputs` of the Python `Gradient`: as many as need a gradient.
  static void attach(const Gradient& gradient, const Slots& inputs, at::TensorList outputs,
                     Saved saved) {
    const auto node = make<decltype(autograd::Edge::function)>(gradient, inputs);
    Node& self = static_cast<Node&>(*node);
    for (const Tensor& output : outputs) autograd::set_history(output, node);
    for (const Tensor& tensor : saved.tensors) {
      self.tensors_.emplace_back(tensor, tensor.defined() && tensor.grad_fn() == node);
    }
    self.values_ = std::move(saved.values);
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
    autograd::fire_node_creation_hooks(node);
#endif
  }

  std::string name() const override { return gradient_.name; }

  Tensors apply(Tensors&& grads) override {
    const Saved saved = unpack();
    if (gradient_.before_reading) gradient_.before_reading(saved);
    // The first gradient is undefined if only the sum of a fused add was used. Python serves that.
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

  // Builds compiled autograd's cache key for this node. It treats values in a tuple as constants.
  void compiled_args(compiled::CompiledNodeArgs& key) const override {
    key.collect(name());
    key.collect(tuple_of(values_));
    for (const autograd::SavedVariable& tensor : tensors_) key.collect(tensor, true);
  }

  // Compiled autograd traces the Python gradient, which calls the registered op.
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
  static autograd::edge_list edges_to(const Slots& inputs) {
    return std::apply([](const auto&... input) { return autograd::collect_next_edges(input...); },
                      inputs);
  }

  // Older versions of torch hold a node in a `shared_ptr`, with a deleter that frees a long chain
  // of nodes without recursion. Newer ones use an `intrusive_ptr`.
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
    Saved saved;
    saved.values = values_;
    for (const auto& tensor : tensors_) saved.tensors.push_back(tensor.unpack(getptr()));
    return saved;
  }

  Values for_python(const Saved& saved) const {
    Values call{gradient_.path, tuple_of(needs()), tuple_of(saved.values)};
    for (const Tensor& tensor : saved.tensors) call.push_back(optional(tensor));
    return call;
  }

  const Gradient& gradient_;
  c10::SmallVector<autograd::SavedVariable, Saved::kInlineTensors> tensors_;
  decltype(Saved::values) values_;
};

// Makes a saved tensor contiguous again, since a saved-tensor hook may hand back any strides.
inline Tensor contiguous(const Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

// Returns whether nothing else can reach the memory of an incoming gradient, so that a backward
// pass may overwrite it. Torch's engine uses the same test before it accumulates in place, but
// leaves out views. The gradient that a linear layer returns is a view, of a base that only the
// view holds.
inline bool is_unshared(const Tensor& grad) {
  if (grad.use_count() != 1) return false;
  if (!grad.is_view()) return grad.storage().use_count() == 1;
  return grad._base().use_count() == 1 && grad.storage().use_count() == 2;
}

// Allocates a contiguous gradient for `tensor`, or returns an undefined one if it is not needed.
inline Tensor new_grad(const Tensor& tensor, bool is_needed) {
  return is_needed ? new_empty(tensor, tensor.sizes(), tensor.scalar_type()) : Tensor();
}

// Allocates a tensor with the shape of `like`, and with strides that were saved. By default it has
// the dtype of `like` too.
inline Tensor empty_with_strides(const Tensor& like, c10::ArrayRef<IValue> saved_strides,
                                 std::optional<at::ScalarType> dtype = {}) {
  at::DimVector strides;
  for (const IValue& stride : saved_strides) strides.push_back(stride.toInt());
  return at::empty_strided(like.sizes(), strides,
                           like.options().dtype(dtype.value_or(like.scalar_type())));
}

}  // namespace torch_ops::eager
