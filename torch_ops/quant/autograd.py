"""The straight-through and LSQ gradients, for eager calls and for the registered ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import compat, routing
from torch_ops.quant import ops, reference
from torch_ops.quant.options import QParams


def select_by_mask(grad: Tensor, mask: Tensor, strides: Sequence[int]) -> Tensor:
    """`strides` are those of the output that `mask` goes with."""
    mask = mask.contiguous()  # a saved-tensor hook may hand back any strides
    if routing.backs_eagerly(grad):
        return ops.backward(grad, mask, strides)
    if routing.is_batched(grad):
        ones = torch.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return torch.where(ops.registered_backward(ones, mask, strides) != 0, grad, 0)
    selected: Tensor = ops.registered_backward(grad, mask, strides)
    return selected


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    """Selecting is its own derivative, so this serves the backward op as well."""
    (mask,) = ctx.saved_tensors
    return select_by_mask(grad, mask, ctx.strides), *[None] * (len(ctx.needs_input_grad) - 1)


class FakeQuantizeFunction(torch.autograd.Function):
    """For eager calls: `forward(ctx, ...)` costs far less host time than a registered op."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, qparams: QParams) -> Tensor:
        output, mask = ops.forward(input, qparams, True)
        ctx.save_for_backward(mask)
        ctx.strides = output.stride()
        return output

    backward = staticmethod(_backward)


apply_straight_through = compat.direct_apply(FakeQuantizeFunction)


def _setup_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.strides = inputs[1]


def _setup_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, mask, ctx.strides = inputs
    ctx.save_for_backward(mask)


ops.registered_forward.register_autograd(_backward, setup_context=_setup_forward)
ops.registered_backward.register_autograd(_backward, setup_context=_setup_backward)


def _save_learned(
    ctx: Any, input: Tensor, strides: Sequence[int], grad_factor: float, qparams: Sequence[Any]
) -> None:
    scale, zero_point, *ctx.numbers, enabled = qparams
    ctx.save_for_backward(input, scale, zero_point, enabled)
    ctx.strides, ctx.grad_factor = strides, grad_factor


def _learned_grads(ctx: Any, grad: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    input, scale, zero_point, enabled = ctx.saved_tensors
    qparams = QParams._make((scale, zero_point, *ctx.numbers, enabled))
    arguments = (grad, input, ctx.strides, wanted, ctx.grad_factor)
    if torch.is_grad_enabled() or routing.is_batched(grad):
        every = reference.backward(grad, input, qparams, ctx.grad_factor)
        return [result if w else None for result, w in zip(every, wanted, strict=True)]
    if routing.runs_eagerly(grad, input):
        grad_input, *sums = ops.learned_backward(*arguments, qparams)
    else:
        results = iter(ops.registered_learned_backward(*arguments, *qparams))
        grad_input, *sums = (next(results) if w else None for w in wanted)
    # Where the two parameters differ in shape, each still has to be summed over the other's.
    return [
        grad_input,
        *(
            total if total is None or total.shape == owner.shape else total.sum_to_size(owner.shape)
            for total, owner in zip(sums, (scale, zero_point), strict=True)
        ),
    ]


class LearnedFunction(torch.autograd.Function):
    """For eager calls whose scale or zero point requires grad. It keeps the input, not a mask."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, scale: Any, zero_point: Any, qparams: QParams, grad_factor: float
    ) -> Tensor:
        """`scale` and `zero_point` are those of `qparams`, where autograd would not find them."""
        output, _ = ops.forward(input, qparams, False)
        _save_learned(ctx, input, output.stride(), grad_factor, qparams)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_learned_grads(ctx, grad, ctx.needs_input_grad[:3]), None, None


apply_learned = compat.direct_apply(LearnedFunction)


def _setup_learned(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, strides, grad_factor, *qparams = inputs
    _save_learned(ctx, input, strides, grad_factor, qparams)


def _learned_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    input_wanted, _, _, scale_wanted, zero_point_wanted, *numbers = ctx.needs_input_grad
    grad_input, *sums = _learned_grads(ctx, grad, [input_wanted, scale_wanted, zero_point_wanted])
    return grad_input, None, None, *sums, *[None] * len(numbers)


ops.registered_learned_forward.register_autograd(_learned_backward, setup_context=_setup_learned)
