"""Sends a call of any op to the implementation that suits the mode that torch is in."""

import dataclasses
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from torch_ops._core import eager, routing
from torch_ops._core.routing import Route


class _HasInput(Protocol):
    @property
    def input(self) -> Tensor: ...


Call = TypeVar("Call", bound=_HasInput)
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(Generic[Call, Result]):
    """The implementations of one op. Each takes a `Call`, which is a NamedTuple of the arguments.

    Attributes:
        other_tensors: Returns the tensors besides `call.input` whose types decide the route.
        check: Raises an error if the arguments do not go together.
        on_kernels: Runs the op's `Pass`. Its second argument is that pass's `is_eager`.
        reference: Computes the result in torch primitives, on any device and under `torch.func`.
        stock: Computes it with torch's own op if there is one, for export and tensor subclasses.
        on_shards: Serves a DTensor, by calling the op again on this process's shard.
        on_components: Serves a nested tensor. Without it, nested tensors go to `stock`.
    """

    other_tensors: Callable[[Call], tuple[Tensor | None, ...]]
    check: Callable[[Call, Route], None]
    on_kernels: Callable[[Call, bool], Result]
    reference: Callable[[Call], Result]
    stock: Callable[[Call], Result]
    on_shards: Callable[[Call], Result]
    on_components: Callable[[Call], Result] | None = None


def serve(op: Op[Call, Result], call: Call, route: Route | None = None) -> Result:
    """Serves a call that the C++ eager layer declined. A caller that knows the route passes it."""
    if route is None:
        route = routing.route(call.input, *op.other_tensors(call))
    if call.input.is_nested and op.on_components is not None:
        return op.on_components(call)
    op.check(call, route)
    if route is Route.SHARDED:
        return op.on_shards(call)
    if route is Route.STOCK:
        return op.stock(call)
    if route is Route.REFERENCE:
        return op.reference(call)
    if route is Route.EAGER:
        eager.load()  # The first eager call loads the layer for the calls that follow.
    return op.on_kernels(call, route is Route.EAGER)
