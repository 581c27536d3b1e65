"""Turns a native op, which writes into tensors that it is handed, into a differentiable function.

A `Pass` allocates the results and launches the native op, either directly or as a registered op
that compilers and dispatch modes can see. A `Gradient` is the backward formula of a forward pass.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor

from torch_ops._core import records
from torch_ops._core.registration import define_private_op, inline_when_compiled

Operands = TypeVar("Operands", bound=tuple[object, ...])
Saved = TypeVar("Saved", bound=tuple[object, ...])

Tensors = dict[str, Tensor]
Grads = Mapping[str, Tensor | None]
# A function that allocates one result, or False if this call has no such result.
Allocator = Callable[[], Tensor] | Literal[False]
Allocators = Mapping[str, Allocator]

# An eager call that records no gradient does not allocate the results with these names.
_ONLY_FOR_BACKWARD = ("moments", "mask")


class Gradient(Generic[Saved]):
    """The backward formula of an op. The autograd nodes of Python and of C++ both use it.

    Args:
        inputs: The names of the operands that can get a gradient.
        outputs: For each differentiable result, the names of the inputs that it depends on.
        saved: The NamedTuple that the forward pass saves. Its tensors must be its first fields.
        backward: Takes the saved record, the gradients of those outputs that have one, and the
            names of the inputs that need one. Returns the gradients of the inputs by name.
    """

    def __init__(
        self,
        inputs: tuple[str, ...],
        outputs: Mapping[str, tuple[str, ...]],
        saved: Callable[..., Saved],
        backward: Callable[[Saved, Tensors, Collection[str]], Grads],
    ) -> None:
        self.inputs, self.outputs, self.saved, self.backward = inputs, outputs, saved, backward
        fields = records.fields_of(saved)
        self.tensor_count = records.count_leading_tensors(fields)
        value_types = [*fields.values()][self.tensor_count :]
        if Tensor in value_types or Tensor | None in value_types:
            raise TypeError(f"the tensors of {saved} must come before its other fields")
        self._value_records = [records.as_record(annotation) for annotation in value_types]

    def restore(self, tensors: Sequence[Tensor | None], values: Sequence[Any]) -> Saved:
        """Builds the saved record. C++ hands over a nested record as a plain tuple."""
        pairs = zip(self._value_records, values, strict=True)
        return self.saved(*tensors, *[v if record is None else record(*v) for record, v in pairs])

    def compute(
        self, saved: Saved, grads: Iterable[tuple[str, Tensor | None]], needs: Collection[str]
    ) -> Grads:
        """Returns the gradients of the inputs in `needs`. A missing or None gradient is zero."""
        defined = {name: grad for name, grad in grads if grad is not None}
        if not defined:
            return {}
        computed = self.backward(saved, defined, needs)
        return {name: computed.get(name) for name in needs}


class Pass(Generic[Operands]):
    """A forward or a backward pass on the kernels. It also defines `torch.ops.torch_ops.<name>`.

    Args:
        name: The name of the registered op.
        operands: The NamedTuple of the pass's arguments, from which the op's schema is generated.
            Its last field may be a NamedTuple of options, whose fields the schema lists one by one.
        results: Returns an allocator for each result, by name. The real op and the fake one that
            compilers trace share it, so their shapes and strides agree.
        launch: Takes the operands and the allocated results, and calls the native op.
        explain: Is called with the op's name after the registered op has failed. It may raise an
            error that names the operand at fault.
        inlines: Tells whether a compiler may trace this call down to the native op.
    """

    def __init__(
        self,
        name: str,
        operands: Callable[..., Operands],
        results: Callable[[Operands], Allocators],
        launch: Callable[[Operands, Tensors], None],
        explain: Callable[[str, Operands], None] | None = None,
        inlines: Callable[[Operands], bool] | None = None,
    ) -> None:
        self.operands, self.results, self.launch = operands, results, launch
        fields = records.fields_of(operands)
        self._first_option = len(fields) - 1
        self.options = records.as_record([*fields.values()][-1])
        if self.options is not None:
            fields.popitem()
            fields |= records.fields_of(self.options)
        self.names = [*fields]  # of the schema's arguments, whose values are called `flat` below
        self._input_positions: list[tuple[str, int]] = []

        def real(*flat: object) -> list[Tensor]:
            return [*self.run(self._unflatten(flat)).values()]

        def fake(*flat: object) -> list[Tensor]:
            return [allocate() for allocate in results(self._unflatten(flat)).values() if allocate]

        def explain_failure(op: str, **arguments: object) -> None:
            if explain is not None:
                explain(op, self._unflatten([*arguments.values()]))

        schema = f"{records.schema_of(name, fields)} -> Tensor[]"
        self.registered = define_private_op(schema, real, fake, explain_failure)
        if inlines is not None:
            inline_when_compiled(
                self.registered, real, lambda *flat: inlines(self._unflatten(flat))
            )

    def differentiate_by(
        self, gradient: Gradient[Saved], save: Callable[[Operands, Tensors], Saved]
    ) -> None:
        """Gives the pass a gradient. `save` takes the operands and the results of a call."""
        self.gradient: Gradient[Any] = gradient
        self.save: Callable[[Operands, Tensors], tuple[object, ...]] = save
        self._input_positions = [(name, self.names.index(name)) for name in gradient.inputs]

        def setup_context(ctx: object, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
            operands = self._unflatten(inputs)
            self._save_in(ctx, inputs, operands, self._name_results(operands, output))

        self.registered.register_autograd(_backward, setup_context=setup_context)

    def __call__(self, operands: Operands, is_eager: bool) -> Tensors:
        """Runs the pass under autograd: directly if `is_eager`, or else as the registered op."""
        if not is_eager:
            return self._name_results(operands, self.registered(*self._flatten(operands)))
        if self._input_positions and torch.is_grad_enabled():
            flat = self._flatten(operands)
            if self._inputs_requiring_grad(flat):
                return self._name_results(operands, TorchOpsFunction.apply(*flat, self))
        return self.run(operands, _ONLY_FOR_BACKWARD)

    def run(self, operands: Operands, skipped: Collection[str] = ()) -> Tensors:
        """Allocates the results that are not `skipped`, and launches. It records no gradient."""
        allocators = self.results(operands).items()
        results = {name: make() for name, make in allocators if make and name not in skipped}
        self.launch(operands, results)
        return results

    def _flatten(self, operands: Sequence[Any]) -> Sequence[object]:
        return operands if self.options is None else (*operands[:-1], *operands[-1])

    def _unflatten(self, flat: Sequence[object]) -> Operands:
        if self.options is None:
            return self.operands(*flat)
        return self.operands(*flat[: self._first_option], self.options(*flat[self._first_option :]))

    def _name_results(self, operands: Operands, tensors: Sequence[Tensor]) -> Tensors:
        # This uses `callable` because Dynamo in torch 2.11 cannot test a function for truth.
        names = [name for name, make in self.results(operands).items() if callable(make)]
        return dict(zip(names, tensors, strict=True))

    def _inputs_requiring_grad(self, flat: Sequence[Any]) -> set[str]:
        positions = self._input_positions
        return {name for name, i in positions if flat[i] is not None and flat[i].requires_grad}

    def _save_in(
        self, ctx: Any, flat: Sequence[object], operands: Operands, results: Tensors
    ) -> None:
        inputs, sources = self._inputs_requiring_grad(flat), self.gradient.outputs
        ctx.mark_non_differentiable(
            *[
                result
                for name, result in results.items()
                if inputs.isdisjoint(sources.get(name, ()))
            ]
        )
        ctx.set_materialize_grads(False)
        saved, tensor_count = self.save(operands, results), self.gradient.tensor_count
        ctx.save_for_backward(*saved[:tensor_count])
        ctx.owner, ctx.result_names, ctx.values = self, [*results], saved[tensor_count:]


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    gradient, names, wanted = ctx.owner.gradient, ctx.owner.names, ctx.needs_input_grad
    needs = {name for name, need in zip(names, wanted, strict=False) if need is True}
    saved = gradient.restore(ctx.saved_tensors, ctx.values)
    computed = gradient.compute(saved, zip(ctx.result_names, grads, strict=True), needs)
    # `TorchOpsFunction` has one argument more than the registered op.
    return (*[computed.get(name) for name in names], None)[: len(wanted)]


class TorchOpsFunction(torch.autograd.Function):
    """Records an eager call that the C++ layer declined. The registered op would be slower."""

    @staticmethod
    def forward(ctx: object, *flat_and_owner: Any) -> tuple[Tensor, ...]:
        *flat, owner = flat_and_owner
        operands = owner._unflatten(flat)
        results = owner.run(operands)
        owner._save_in(ctx, flat, operands, results)
        return (*results.values(),)

    @staticmethod
    def backward(ctx: object, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _backward(ctx, grads)
