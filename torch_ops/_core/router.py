"""Serves a call of any op in any of torch's modes, from that op's description."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from torch_ops._core import eager, routing
from torch_ops._core.routing import Route


class Op(NamedTuple):
    """Each function takes a call: a NamedTuple with an `input`. Most return its results."""

    operands: Callable[[Any], tuple[Tensor | None, ...]]  # the other tensors that decide the route
    check: Callable[[Any, Route], None]
    on_kernels: Callable[[Any, bool], Any]  # runs its `Pass`, eagerly if the flag is set
    reference: Callable[[Any], Any]
    stock: Callable[[Any], Any]
    on_shards: Callable[[Any], Any]  # serves the call for a DTensor's local shard
    on_components: Callable[[Any], Any] | None = None  # without it, `stock` takes nested tensors


def serve(op: Op, call: Any, route: Route | None = None) -> Any:
    """For the calls that the eager layer has declined. A registered op names its own `route`."""
    if route is None:
        route = routing.route(call.input, *op.operands(call))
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
        eager.load()  # for the calls that follow
    return op.on_kernels(call, route is Route.EAGER)
