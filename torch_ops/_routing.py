"""Decides what serves a call: the kernels, a registered op, torch's own op or the reference."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
# A DTensor's shard, while it is on its way from another process.
_PENDING_SHARD = "AsyncCollectiveTensor"


class Route(enum.Enum):
    """For calls that `runs_eagerly` turns away."""

    REGISTERED = enum.auto()  # torch.compile and dispatch modes: a functional op over the kernels
    SHARDED = enum.auto()  # a DTensor: another call, on this process's shard
    STOCK = enum.auto()  # export, tracing and tensor subclasses, which know only ATen's ops
    REFERENCE = enum.auto()  # torch.func, forward AD and devices with no kernel


def runs_eagerly(
    input: Tensor,
    first: Tensor | None = None,
    second: Tensor | None = None,
    third: Tensor | None = None,
) -> bool:
    """Whether the kernels can be called directly. Every eager call pays for this test."""
    return (
        not is_dynamo_compiling()
        and input is not None
        and type(input) in _PLAIN_TYPES
        and type(first) in _PLAIN_TYPES
        and type(second) in _PLAIN_TYPES
        and type(third) in _PLAIN_TYPES
        and (input.is_cuda or input.is_cpu)
        and forward_ad._current_level < 0
        and not (
            input.is_nested
            or _are_functorch_transforms_active()
            or _len_torch_dispatch_stack()
            or _is_tracing()
        )
    )


def backs_eagerly(grad: Tensor, other: Tensor | None = None) -> bool:
    """The same for a backward pass, which must be neither differentiated nor batched."""
    return (
        runs_eagerly(grad, other)
        and not is_grad_enabled()
        and not is_legacy_batchedtensor(grad)
        and (other is None or not is_legacy_batchedtensor(other))
    )


def is_transformed() -> bool:
    """Whether torch.func or forward AD is at work. A registered op would lose their tangents."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Whether a graph is being recorded for use without this package."""
    # Not torch.compiler.is_exporting(): in torch 2.11 that is true under any torch.compile.
    return bool(torch.compiler._is_exporting_flag or torch.jit.is_tracing())


def is_in_make_fx() -> bool:
    """Whether ATen calls are being recorded, other than for torch.compile."""
    return not torch.compiler.is_compiling() and (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor. That takes long to import, so it is known by its name."""
    return type(tensor).__name__ == "DTensor"


def route(input: Tensor, *others: Tensor | None) -> Route:
    if is_sharded(input):
        return Route.SHARDED
    if is_transformed():
        return Route.REFERENCE
    if is_exporting() or input.is_nested:
        return Route.STOCK
    for tensor in (input, *others):
        if type(tensor) not in _PLAIN_TYPES and type(tensor).__name__ != _PENDING_SHARD:
            return Route.STOCK
    return Route.REGISTERED if input.is_cuda or input.is_cpu else Route.REFERENCE


def is_batched(grad: Tensor) -> bool:
    """Whether a backward pass runs under vmap or forward AD, or with `is_grads_batched`."""
    return is_transformed() or (not is_dynamo_compiling() and is_legacy_batchedtensor(grad))


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, whose only work is for torch.func."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
