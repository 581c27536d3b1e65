"""Decides what serves a call: the kernels, a registered op, torch's own op or the reference."""

import enum
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from torch_ops._core import compat
from torch_ops._core.compat import (
    count_dispatch_modes,
    is_forward_ad_active,
    is_functorch_active,
    is_jit_tracing,
    is_legacy_batched,
)
from torch_ops._core.devices import gpu_has_kernels, has_kernels

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
# The type of a DTensor's shard while it is on its way from another process. It counts as plain.
_PENDING_SHARD = "AsyncCollectiveTensor"


class Route(enum.Enum):
    """The ways in which a call can be served. docs/modes.md lists which mode takes which."""

    EAGER = enum.auto()  # The kernels are called directly.
    REGISTERED = enum.auto()  # torch.compile and dispatch modes see a functional op.
    SHARDED = enum.auto()  # For a DTensor, the op is called again on this process's shard.
    STOCK = enum.auto()  # Export, tracing and tensor subclasses get torch's own ops.
    REFERENCE = enum.auto()  # torch.func, forward AD and other devices get torch primitives.


def runs_eagerly(input: Tensor, *others: Tensor | None) -> bool:
    """Tells whether the kernels can be called directly on these tensors, in the current mode."""
    return (
        not is_dynamo_compiling()
        and input is not None
        and _PLAIN_TYPES.issuperset(map(type, (input, *others)))
        and not (
            input.is_nested
            or is_forward_ad_active()
            or is_functorch_active()
            or count_dispatch_modes()
            or is_jit_tracing()
        )
        and (gpu_has_kernels(input.get_device()) if input.is_cuda else input.is_cpu)
    )


def is_transformed() -> bool:
    """Tells whether torch.func or forward AD is active. A registered op would lose tangents."""
    return is_functorch_active() or is_forward_ad_active()


def is_exporting() -> bool:
    """Tells whether a graph is being recorded that has to run without this package."""
    return compat.is_exporting() or is_jit_tracing()


def is_exporting_to_onnx() -> bool:
    """Tells whether `torch.onnx.export` is running this Python code to record its graph."""
    return not is_dynamo_compiling() and is_exporting() and torch.onnx.is_in_onnx_export()


def is_replayed(input: Tensor) -> bool:
    """Tells whether a recorded graph will repeat this call's ops without running its Python.

    That holds for export, tracing, make_fx and CUDA graphs. It does not hold for torch.compile,
    whose guards notice when a value that Python has read changes.
    """
    if is_exporting() or is_compiling():
        return is_exporting()
    return compat.graph_being_recorded() is not None or (
        input.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def is_watched() -> bool:
    """Tells whether a dispatch mode is active for another purpose than to record a graph."""
    return (
        not is_compiling() and count_dispatch_modes() > 0 and compat.graph_being_recorded() is None
    )


def is_fake(tensor: object) -> bool:
    return type(tensor).__name__ == "FakeTensor"


def is_dry_run(input: object) -> bool:
    """Tells whether FakeTensorMode is only working out shapes, so that no state may change."""
    return is_watched() and (is_fake(input) or is_fake(torch.empty(0)))


def unwatched(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function run without dispatch modes, for work that a recomputation does not repeat.

    Selective checkpointing pairs the ops of a forward pass with those of its recomputation by
    counting them. If it saw an op in only one of the two, it would mix up their results.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not is_watched():
            return function(*args, **kwargs)
        return compat.without_dispatch_modes(lambda: function(*args, **kwargs))

    return call


def is_sharded(tensor: object) -> bool:
    """Tells whether `tensor` is a DTensor, by name, because that class takes long to import."""
    return type(tensor).__name__ == "DTensor"


def is_expanded(tensor: object) -> bool:
    """Tells whether `tensor` is a parameter that `call_for_per_sample_grads` has wrapped.

    Such a tensor reports its shape and its dtype, and the layer and group norms of
    `torch.nn.functional` take it. It refuses nearly everything else, even a cast.
    """
    return type(tensor).__name__ == "ExpandedWeight"


def route(input: Tensor, *others: Tensor | None) -> Route:
    """Chooses the route of a forward pass."""
    if runs_eagerly(input, *others):
        return Route.EAGER
    if is_sharded(input):
        return Route.SHARDED
    if is_transformed():
        return Route.REFERENCE
    if is_exporting() or input.is_nested:
        return Route.STOCK
    for tensor in (input, *others):
        if type(tensor) not in _PLAIN_TYPES and type(tensor).__name__ != _PENDING_SHARD:
            return Route.STOCK
    return Route.REGISTERED if has_kernels(input.device) else Route.REFERENCE


def is_batched(grad: Tensor) -> bool:
    """Tells whether a backward pass runs under vmap or forward AD, or with `is_grads_batched`."""
    return is_transformed() or (not is_dynamo_compiling() and is_legacy_batched(grad))


def route_backward(grad: Tensor, other: Tensor | None) -> Route:
    """Chooses the route of a backward pass. A differentiated or batched one takes the reference."""
    if is_grad_enabled() or is_batched(grad) or (other is not None and is_batched(other)):
        return Route.REFERENCE
    return Route.EAGER if runs_eagerly(grad, other) else Route.REGISTERED
