"""The norms' gradients, for eager calls and for the registered op."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._core import compat, routing
from torch_ops.norm import ops, reference
from torch_ops.norm.options import Options

Grads = tuple[Tensor | None, ...]


def _backward(ctx: Any, grad_output: Tensor | None, grad_summed: Tensor | None = None) -> Grads:
    """For the arguments of NormFunction. Autograd rounds each gradient to its tensor's dtype."""
    needs = ctx.needs_input_grad
    if grad_output is None:
        return grad_summed if needs[0] else None, grad_summed if needs[1] else None, *[None] * 4
    input, weight, bias, moments = ctx.saved_tensors
    options, narrow = ctx.options, ctx.narrow_term
    wanted = (needs[0] or needs[1], needs[2], needs[3])
    narrow_dtype = narrow[1] if narrow is not None and needs[narrow[0]] else None
    # A saved-tensor hook may hand back any strides.
    tensors = (grad_output, grad_summed, input, weight, bias, moments.contiguous())

    if routing.backs_eagerly(grad_output, grad_summed):
        grads = ops.backward(*tensors, options, narrow_dtype, wanted)
    elif (
        torch.is_grad_enabled()
        or routing.is_batched(grad_output)
        or (grad_summed is not None and routing.is_batched(grad_summed))
    ):
        grad, *parameter_grads = reference.norm_backward(
            grad_output, input, weight, options, wanted
        )
        if grad is not None and grad_summed is not None:
            grad = grad + grad_summed
        grads = [grad, grad, *parameter_grads]
    else:
        present = iter(ops.registered_backward(*tensors, narrow_dtype, wanted, *options))
        grads = [next(present) if want else None for want in (wanted[0], narrow_dtype, *wanted[1:])]
    if narrow_dtype is None:
        return (
            grads[0] if needs[0] else None,
            grads[0] if needs[1] else None,
            grads[2],
            grads[3],
            None,
            None,
        )
    terms = [grads[0] if needs[0] else None, grads[0] if needs[1] else None]
    terms[narrow[0]] = grads[1]
    return terms[0], terms[1], grads[2], grads[3], None, None


def _save(
    ctx: Any,
    input: Tensor,
    residual: Tensor | None,
    summed: Tensor | None,
    options: Options,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
) -> None:
    # DeepSpeed empties a parameter after its pass. Checkpointing has an alias of one that trains.
    if weight is not None and not weight.requires_grad:
        weight = weight.detach()
    if bias is not None and not bias.requires_grad:
        bias = bias.detach()
    ctx.save_for_backward(input if summed is None else summed, weight, bias, moments)
    # The place and dtype of a term that is narrower than the sum.
    ctx.options, ctx.narrow_term = options, None
    if residual is None or summed is None:
        return
    ctx.set_materialize_grads(False)
    for place, term in enumerate((input, residual)):
        if term.dtype is not summed.dtype:
            ctx.narrow_term = place, term.dtype


class NormFunction(torch.autograd.Function):
    """For eager calls: `forward(ctx, ...)` costs far less host time than a registered op."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        options: Options,
        out_dtype: torch.dtype,
    ) -> Tensor | tuple[Tensor, Tensor]:
        output, summed, moments = ops.forward(
            input, residual, weight, bias, options, out_dtype, True
        )
        _save(ctx, input, residual, summed, options, weight, bias, moments)
        if summed is None:
            return output
        if not (ctx.needs_input_grad[0] or ctx.needs_input_grad[1]):
            ctx.mark_non_differentiable(summed)
        return output, summed

    backward = staticmethod(_backward)


apply = compat.direct_apply(NormFunction)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    input, residual, weight, bias, _, *options = inputs
    ctx.mark_non_differentiable(output[-1])
    summed = None if residual is None else output[1]
    _save(ctx, input, residual, summed, Options(*options), weight, bias, output[-1])


def _registered_backward(ctx: Any, grads: list[Tensor | None]) -> Grads:
    return (*_backward(ctx, *grads[:-1])[:5], *[None] * len(Options._fields))


ops.registered_forward.register_autograd(_registered_backward, setup_context=_setup_context)
