"""The dynamic schemes' gradients.

A backward pass keeps nothing (fp8), one bit an element, or else the input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops import _routing
from torch_ops.dynamic import ops, reference
from torch_ops.dynamic.recipe import MIN_MAX, Recipe
from torch_ops.quant.autograd import select_by_mask
from torch_ops.quant.ops import allocate_mask

Given = tuple[Tensor | None, Tensor | None]  # a scale and a zero point
_NOT_GIVEN = None, None


def _forward(
    input: Tensor, recipe: Recipe, found: ops.Found, given: Given = _NOT_GIVEN, learns: bool = False
) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
    """The output, what the backward pass needs, and the output's strides."""
    output, mask = torch.empty_like(input), None
    strides = output.stride()
    if recipe.passes_every_gradient():
        kept = None
    elif (
        not learns
        and recipe.codec != MIN_MAX
        and strides[-1:] == (1,)
        and (recipe.group_size or input.shape[-1]) % 8 == 0  # a group must fill whole bytes
    ):
        kept = mask = allocate_mask(input)
    else:
        kept = input
    ops.forward_into(input, *given, recipe, output, mask, found)
    return output, kept, strides


def _through_reference(
    grad: Tensor, operands: Sequence[Tensor | None], needs: Sequence[bool], recipe: Recipe
) -> list[Tensor | None]:
    """For a backward pass that is itself differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the operands' own hooks do not run twice.
        views: list[Any] = [t if t is None else t.view_as(t) for t in operands]
        output = reference.fake_quantize(views[0], recipe, *views[1:])
    wanted = [view for view, need in zip(views, needs, strict=True) if need]
    grads = iter(
        torch.autograd.grad(output, wanted, grad, create_graph=create_graph, allow_unused=True)
    )
    return [next(grads) if need else None for need in needs]


def _backward(
    grad: Tensor | None,
    kept: Tensor | None,
    strides: Sequence[int],
    recipe: Recipe,
    given: Given = _NOT_GIVEN,
    needs: Sequence[bool] = (True, False, False),
) -> Sequence[Tensor | None]:
    """The gradients of the input, the scale and the zero point."""
    if grad is None or kept is None:
        return grad, None, None
    if kept.dtype is torch.uint8:
        return select_by_mask(grad, kept, strides), None, None
    if torch.is_grad_enabled() or _routing.is_batched(grad):
        return _through_reference(grad, (kept, *given), needs, recipe)
    grads = ops.backward(grad, kept, *given, strides, needs[1:], recipe)
    return grads[0] if needs[0] else None, grads[1], grads[2]


class DynamicFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, scale: Any, zero_point: Any, recipe: Recipe, found: ops.Found
    ) -> Tensor:
        learns = scale is not None and any(ctx.needs_input_grad[1:3])
        output, kept, ctx.strides = _forward(input, recipe, found, (scale, zero_point), learns)
        ctx.save_for_backward(kept, scale, zero_point)
        ctx.recipe = recipe
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, scale, zero_point = ctx.saved_tensors
        given, needs = (scale, zero_point), ctx.needs_input_grad[:3]
        return *_backward(grad, kept, ctx.strides, ctx.recipe, given, needs), None, None


class PairFunction(torch.autograd.Function):
    """For the two operands of a product, which require grad. A node costs as much as a launch."""

    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor, plans: Sequence[tuple[Recipe, ops.Found]]
    ) -> tuple[Tensor, Tensor]:
        first_output, first_kept, first_strides = _forward(first, *plans[0])
        second_output, second_kept, second_strides = _forward(second, *plans[1])
        ctx.save_for_backward(first_kept, second_kept)
        ctx.set_materialize_grads(False)
        ctx.first, ctx.second = (first_strides, plans[0][0]), (second_strides, plans[1][0])
        return first_output, second_output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        first_kept, second_kept = ctx.saved_tensors
        first = _backward(grads[0], first_kept, *ctx.first)[0]
        return first, _backward(grads[1], second_kept, *ctx.second)[0], None


_apply = _routing.direct_apply(DynamicFunction)
pair_on_kernels = _routing.direct_apply(PairFunction)


def on_kernels(
    input: Tensor,
    recipe: Recipe,
    found: ops.Found = ops.NOT_WANTED,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> Tensor:
    if (input.requires_grad or scale is not None) and torch.is_grad_enabled():
        output: Tensor = _apply(input, scale, zero_point, recipe, found)
    else:
        output = torch.empty_like(input)
        ops.forward_into(input, scale, zero_point, recipe, output, None, found)
    return output
