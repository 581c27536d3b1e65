"""The straight-through gradient, for eager calls and for the registered ops."""

from typing import Any

import torch
from torch import Tensor

from torch_ops import _routing
from torch_ops.quant import ops


def _select(ctx: Any, grad: Tensor) -> Tensor:
    (mask,) = ctx.saved_tensors
    if _routing.is_batched(grad):
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return torch.where(ops.registered_backward(ones, mask, ctx.strides) != 0, grad, 0)
    if _routing.runs_eagerly(grad) and not torch.is_grad_enabled():
        return ops.backward(grad, mask, ctx.strides)
    selected: Tensor = ops.registered_backward(grad, mask, ctx.strides)
    return selected


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """Selecting is its own derivative, so this serves the backward op as well."""
    return _select(ctx, grad), *[None] * (len(ctx.needs_input_grad) - 1)


class FakeQuantizeFunction(torch.autograd.Function):
    """For eager calls: `forward(ctx, ...)` costs far less host time than a registered op."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, grids: ops.Grids) -> Tensor:
        output, mask = ops.forward(input, grids, True)
        ctx.save_for_backward(mask)
        ctx.strides = output.stride()
        return output

    backward = staticmethod(_backward)


def _setup_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.strides = inputs[1]


def _setup_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mask, ctx.strides = inputs
    ctx.save_for_backward(mask)


ops.registered_forward.register_autograd(_backward, setup_context=_setup_forward)
ops.registered_backward.register_autograd(_backward, setup_context=_setup_backward)
