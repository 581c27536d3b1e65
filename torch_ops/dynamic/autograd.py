"""The dynamic schemes' gradients, for eager calls and for the registered op.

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


def _save(
    ctx: Any,
    operands: Sequence[Tensor | None],
    strides: Sequence[int],
    mask: Tensor | None,
    recipe: Recipe,
) -> None:
    """A `ctx` without a recipe has a mask."""
    ctx.strides, ctx.recipe = strides, recipe if mask is None else None
    if mask is not None:
        ctx.save_for_backward(mask)
    elif not recipe.passes_every_gradient():
        ctx.save_for_backward(*operands)


def _through_reference(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """For a backward pass that is itself differentiated or batched."""
    needs, create_graph = ctx.needs_input_grad[:3], torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the operands' own hooks do not run twice.
        operands: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        output = reference.fake_quantize(operands[0], ctx.recipe, *operands[1:])
    wanted = [operand for operand, need in zip(operands, needs, strict=True) if need]
    grads = iter(
        torch.autograd.grad(output, wanted, grad, create_graph=create_graph, allow_unused=True)
    )
    return [next(grads) if need else None for need in needs]


def _grads(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
    """Of the input, the scale and the zero point."""
    if ctx.recipe is None:
        return select_by_mask(ctx, grad), None, None
    if ctx.recipe.passes_every_gradient():
        return grad, None, None
    if torch.is_grad_enabled() or _routing.is_batched(grad):
        return _through_reference(ctx, grad)
    input, scale, zero_point = ctx.saved_tensors
    needs = ctx.needs_input_grad
    arguments = (grad, input, scale, zero_point, ctx.strides, needs[1:3])
    if _routing.runs_eagerly(grad, input):
        grads = ops.backward(*arguments, ctx.recipe)
    else:
        results = iter(ops.registered_backward(*arguments, *ctx.recipe))
        grads = [next(results) if want else None for want in (True, *needs[1:3])]
    return grads[0] if needs[0] else None, grads[1], grads[2]


def wants_mask(input: Tensor, strides: tuple[int, ...], recipe: Recipe, learns: bool) -> bool:
    """`learns` says whether a given scale or zero point needs a gradient."""
    return (
        not (learns or recipe.codec == MIN_MAX or recipe.passes_every_gradient())
        and strides[-1:] == (1,)
        and (recipe.group_size or input.shape[-1]) % 8 == 0  # a group must fill whole bytes
    )


class DynamicFunction(torch.autograd.Function):
    """For eager calls: `forward(ctx, ...)` costs far less host time than a registered op."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        scale: Tensor | None,
        zero_point: Tensor | None,
        recipe: Recipe,
        found: ops.Found,
    ) -> Tensor:
        output = torch.empty_like(input)
        strides, needs = output.stride(), ctx.needs_input_grad
        with_mask = wants_mask(input, strides, recipe, needs[1] or needs[2])
        mask = allocate_mask(input) if with_mask else None
        ops.forward_into(input, scale, zero_point, recipe, output, mask, found)
        _save(ctx, (input, scale, zero_point), strides, mask, recipe)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_grads(ctx, grad), None, None


apply = _routing.direct_apply(DynamicFunction)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    strides, with_mask, _, *fields = inputs[3:]
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, inputs[:3], strides, output[1] if with_mask else None, Recipe(*fields))


def _registered_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *_grads(ctx, grads[0]), *[None] * (len(ctx.needs_input_grad) - 3)


ops.registered_forward.register_autograd(_registered_backward, setup_context=_setup_context)
