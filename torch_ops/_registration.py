"""Offers Python functions as ops under `torch.ops.torch_ops`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_ops._native import LIBRARY
from torch_ops._routing import Route, is_sharded, is_transformed


def define_public_op(schema: str, routed: Callable[..., Any]) -> None:
    """Offers `routed(..., route=...)` as a public op.

    The op decomposes into private ones, so what those save for the backward pass is free to change.
    """

    def decompose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        chosen = Route.REFERENCE if is_transformed() else Route.REGISTERED
        return routed(input, *args, **kwargs, route=Route.SHARDED if is_sharded(input) else chosen)

    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], decompose, "CompositeImplicitAutograd")


def present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """A schema cannot return an absent tensor, so the registered ops leave those out."""
    return [tensor for tensor in tensors if tensor is not None]
