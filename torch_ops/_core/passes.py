"""A native op as a function of tensors: eager, registered for compilers, and differentiable."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops._core.registration import argument_types, define_private_op, inline_when_compiled

Tensors = dict[str, Tensor]
Grads = Mapping[str, Tensor | None]
# What allocates each result, in order. For one that the call does not have, anything false.
Allocators = dict[str, Any]

_ONLY_FOR_BACKWARD = ("moments", "mask")
_GRADIENTS: dict[str, "Gradient"] = {}


class Gradient(NamedTuple):
    inputs: tuple[str, ...]  # the arguments that may get a gradient
    outputs: dict[str, tuple[str, ...]]  # each differentiable result, and which of those it needs
    # (results, *arguments) -> the tensors to save, and other values to keep.
    save: Callable[..., tuple[Sequence[Tensor | None], Sequence[Any]]] | None
    # (gradients of the outputs, the inputs that need one, *tensors, *values) -> those of the inputs
    backward: Callable[..., Grads]


def offer_to_eager_layer(name: str, gradient: Gradient) -> Gradient:
    """For the backward passes that its node of this `name` does not serve itself."""
    _GRADIENTS[name] = gradient
    return gradient


class Pass:
    """Its functions take the schema's arguments, the last of them gathered in one `options`.

    `launch` takes the allocated results first. `explain` is that of `define_private_op`, and
    `inlines` says which calls a compiler may trace down to the native op.
    """

    def __init__(
        self,
        schema: str,
        options: Any,
        results: Callable[..., Allocators],
        launch: Callable[..., None],
        explain: Callable[..., None],
        inlines: Callable[..., bool] | None = None,
    ) -> None:
        self.name, self.names = schema.partition("(")[0], [*argument_types(schema)]
        self.options, self.results, self.launch = options, results, launch
        self.gradient: Gradient | None = None

        def real(*flat: Any) -> list[Tensor]:
            return [*self.run(self.gather(flat)).values()]

        def fake(*flat: Any) -> list[Tensor]:
            return [make() for make in results(*self.gather(flat)).values() if make]

        self.registered = define_private_op(f"{schema} -> Tensor[]", real, fake, explain)
        if inlines is not None:
            inline_when_compiled(self.registered, real, lambda *flat: inlines(*self.gather(flat)))

    def differentiate_by(self, gradient: Gradient) -> None:
        self.gradient = offer_to_eager_layer(self.name, gradient)
        self.registered.register_autograd(_backward, setup_context=self.set_up)

    def __call__(self, is_eager: bool, *arguments: Any) -> Tensors:
        flat = arguments if self.options is None else (*arguments[:-1], *arguments[-1])
        if not is_eager:
            return self._named(arguments, self.registered(*flat))
        if torch.is_grad_enabled() and self._learning(flat):
            return self._named(arguments, TorchOpsFunction.apply(*flat, self))
        return self.run(arguments, _ONLY_FOR_BACKWARD)

    def gather(self, flat: Sequence[Any]) -> Sequence[Any]:
        if self.options is None:
            return flat
        first = len(flat) - len(self.options._fields)
        return *flat[:first], self.options(*flat[first:])

    def run(self, arguments: Sequence[Any], without: Collection[str] = ()) -> Tensors:
        allocators = self.results(*arguments).items()
        results = {name: make() for name, make in allocators if make and name not in without}
        self.launch(results, *arguments)
        return results

    def _named(self, arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Tensors:
        # In torch 2.11, Dynamo cannot tell whether a function is true.
        names = [name for name, make in self.results(*arguments).items() if callable(make)]
        return dict(zip(names, tensors, strict=True))

    def _learning(self, flat: Sequence[Any]) -> set[str]:
        inputs = () if self.gradient is None else self.gradient.inputs
        named = zip(self.names, flat, strict=True)
        return {name for name, t in named if name in inputs and t is not None and t.requires_grad}

    def set_up(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        assert self.gradient is not None and self.gradient.save is not None
        arguments, learning = self.gather(inputs), self._learning(inputs)
        results, sources = self._named(arguments, output), self.gradient.outputs
        ctx.mark_non_differentiable(
            *(t for name, t in results.items() if learning.isdisjoint(sources.get(name, ())))
        )
        ctx.set_materialize_grads(False)
        tensors, ctx.values = self.gradient.save(results, *arguments)
        ctx.save_for_backward(*tensors)
        ctx.owner, ctx.results = self, [*results]


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    names, wanted = ctx.owner.names, ctx.needs_input_grad
    needs = {name for name, need in zip(names, wanted, strict=False) if need is True}
    named = dict(zip(ctx.results, grads, strict=True))
    found = _gradients(ctx.owner.gradient, named, needs, (*ctx.saved_tensors, *ctx.values))
    return (*(found.get(name) for name in names), None)[: len(wanted)]


def _gradients(gradient: Gradient, grads: Grads, needs: set[str], saved: Sequence[Any]) -> Grads:
    if all(grad is None for grad in grads.values()):
        return {}
    found = gradient.backward(grads, needs, *saved)
    return {name: found.get(name) for name in needs}


def differentiate(
    grads: Sequence[Tensor | None], name: str, needs: Sequence[bool], values: Any, *tensors: Any
) -> list[Tensor | None]:
    """For the eager layer, whose node has a place for each of a gradient's inputs and outputs."""
    gradient = _GRADIENTS[name]
    names = {input for input, need in zip(gradient.inputs, needs, strict=False) if need}
    named = dict(zip(gradient.outputs, grads, strict=False))
    found = _gradients(gradient, named, names, (*tensors, *values))
    return [found.get(input) for input in gradient.inputs]


class TorchOpsFunction(torch.autograd.Function):
    """For eager calls that the eager layer does not serve. A registered op costs more host time."""

    @staticmethod
    def forward(ctx: Any, *flat_and_owner: Any) -> tuple[Tensor, ...]:
        *flat, owner = flat_and_owner
        output = (*owner.run(owner.gather(flat)).values(),)
        owner.set_up(ctx, flat, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grads)
