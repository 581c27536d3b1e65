"""Decides what serves a call: the kernels, a registered op, torch's own op or the reference."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from torch_ops._native import LIBRARY

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


class Route(enum.Enum):
    """For calls that `runs_eagerly` turns away."""

    REGISTERED = enum.auto()  # torch.compile and dispatch modes: a functional op over the kernels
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


def is_transformed() -> bool:
    """Whether torch.func or forward AD is at work. A registered op would lose their tangents."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Whether a graph is being recorded for use without this package."""
    # Not torch.compiler.is_exporting(): in torch 2.11 that is true under any torch.compile.
    return bool(torch.compiler._is_exporting_flag or torch.jit.is_tracing())


def route(input: Tensor, *others: Tensor | None) -> Route:
    if is_transformed():
        return Route.REFERENCE
    if (
        is_exporting()
        or input.is_nested
        or any(type(tensor) not in _PLAIN_TYPES for tensor in (input, *others))
    ):
        return Route.STOCK
    return Route.REGISTERED if input.is_cuda or input.is_cpu else Route.REFERENCE


def is_batched(grad: Tensor) -> bool:
    """Whether a backward pass runs under vmap or forward AD, or with `is_grads_batched`."""
    return is_transformed() or (not is_dynamo_compiling() and is_legacy_batchedtensor(grad))


def define_public_op(schema: str, routed: Callable[..., Any]) -> None:
    """Offers `routed(..., route=...)` under `torch.ops.torch_ops`.

    The op decomposes into private ones, so what those save for the backward pass is free to change.
    """

    def decompose(*args: Any, **kwargs: Any) -> Any:
        chosen = Route.REFERENCE if is_transformed() else Route.REGISTERED
        return routed(*args, **kwargs, route=chosen)

    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], decompose, "CompositeImplicitAutograd")
