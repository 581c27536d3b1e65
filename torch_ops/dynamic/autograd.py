"""The dynamic schemes' gradients, for eager calls and for the registered op.

A backward pass keeps nothing (fp8), one bit an element, or else the input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import compat, routing
from torch_ops.dynamic import ops, reference
from torch_ops.dynamic.spec import Spec
from torch_ops.quant.autograd import select_by_mask
from torch_ops.quant.ops import allocate_mask

Given = tuple[Tensor | None, Tensor | None]  # a scale and a zero point


def uses_mask(input: Tensor, strides: Sequence[int], spec: Spec, learns: bool) -> bool:
    """Whether one bit an element serves the backward pass, for an output of these strides."""
    return (
        not (learns or spec.passes_every_gradient())
        and spec.scale_rule != reference.MIN_MAX
        and strides[-1:] == (1,)
        and (spec.group_size or input.shape[-1]) % 8 == 0  # a group must fill whole bytes
    )


def _save(
    ctx: Any, input: Tensor, given: Given, mask: Tensor | None, strides: Any, spec: Spec
) -> None:
    if mask is not None or spec.passes_every_gradient():
        ctx.save_for_backward(mask, None, None)
    else:
        ctx.save_for_backward(input, *given)
    ctx.strides, ctx.spec = strides, spec


def _through_reference(
    grad: Tensor, operands: Sequence[Tensor | None], needs: Sequence[bool], spec: Spec
) -> list[Tensor | None]:
    """For a backward pass that is itself differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the operands' own hooks do not run twice.
        views: list[Any] = [t if t is None else t.view_as(t) for t in operands]
        output = reference.fake_quantize(views[0], spec, *views[1:])
    wanted = [view for view, need in zip(views, needs, strict=True) if need]
    grads = iter(
        torch.autograd.grad(output, wanted, grad, create_graph=create_graph, allow_unused=True)
    )
    return [next(grads) if need else None for need in needs]


def _backward(ctx: Any, grad: Tensor | None) -> Sequence[Tensor | None]:
    """The gradients of the input, the scale and the zero point."""
    kept, scale, zero_point = ctx.saved_tensors
    if grad is None or kept is None:
        return grad, None, None
    if kept.dtype is torch.uint8:
        return select_by_mask(grad, kept, ctx.strides), None, None
    needs = ctx.needs_input_grad[:3]
    if torch.is_grad_enabled() or routing.is_batched(grad):
        return _through_reference(grad, (kept, scale, zero_point), needs, ctx.spec)
    if scale is not None:  # a saved-tensor hook may hand back any strides
        scale, zero_point = scale.contiguous(), zero_point.contiguous()
    arguments = grad, kept, scale, zero_point, ctx.strides, needs[1:]
    if routing.runs_eagerly(grad, kept):
        grads = ops.backward(*arguments, ctx.spec)
    else:
        present = iter(ops.registered_backward(*arguments, *ctx.spec))
        grads = [next(present) if need else None for need in (True, *needs[1:])]
    return grads[0] if needs[0] else None, grads[1], grads[2]


class DynamicFunction(torch.autograd.Function):
    """For eager calls: `forward(ctx, ...)` costs far less host time than a registered op."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, scale: Any, zero_point: Any, spec: Spec, found: ops.Found
    ) -> Tensor:
        learns = scale is not None and any(ctx.needs_input_grad[1:3])
        output = torch.empty_like(input)
        strides = output.stride()
        mask = allocate_mask(input) if uses_mask(input, strides, spec, learns) else None
        ops.forward_into(input, scale, zero_point, spec, output, mask, found)
        _save(ctx, input, (scale, zero_point), mask, strides, spec)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(ctx, grad), None, None


_apply = compat.direct_apply(DynamicFunction)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    input, scale, zero_point, strides, with_mask, _, *fields = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    # A graph may have been traced with parameters that did not learn yet.
    learns = any(t is not None and t.requires_grad for t in (scale, zero_point))
    mask = output[1] if with_mask and not learns else None
    _save(ctx, input, (scale, zero_point), mask, strides, Spec(*fields))


def _registered_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    return *_backward(ctx, grads[0]), *[None] * (len(ctx.needs_input_grad) - 3)


ops.registered_forward.register_autograd(_registered_backward, setup_context=_setup_context)


def on_kernels(
    input: Tensor,
    spec: Spec,
    found: ops.Found = ops.NOT_WANTED,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
) -> Tensor:
    if (input.requires_grad or scale is not None) and torch.is_grad_enabled():
        output: Tensor = _apply(input, scale, zero_point, spec, found)
    else:
        output = torch.empty_like(input)
        ops.forward_into(input, scale, zero_point, spec, output, None, found)
    return output
