"""Layer norm's gradient, for eager calls and for the registered op."""

from typing import Any

import torch
from torch import Tensor

from torch_ops import _routing
from torch_ops.norm import ops, reference


def _backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    input, weight, bias, moments = ctx.saved_tensors
    needs = ctx.needs_input_grad
    wanted = (needs[0], needs[2], needs[3])
    if torch.is_grad_enabled() or _routing.is_batched(grad_output):
        grads = reference.layer_norm_backward(
            grad_output, input, ctx.dims, weight, bias, ctx.eps, wanted
        )
    elif _routing.runs_eagerly(grad_output):
        grads = ops.backward(grad_output, input, ctx.dims, weight, bias, moments, ctx.eps, wanted)
    else:
        present = iter(
            ops.registered_backward(
                grad_output, input, ctx.dims, weight, bias, moments, ctx.eps, wanted
            )
        )
        grads = [next(present) if want else None for want in wanted]
    return grads[0], None, grads[1], grads[2], None, None


class LayerNormFunction(torch.autograd.Function):
    """For eager calls: `forward(ctx, ...)` costs far less host time than a registered op."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        dims: int,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        out_dtype: torch.dtype,
    ) -> Tensor:
        output, moments = ops.forward(input, dims, weight, bias, eps, out_dtype, True)
        ctx.save_for_backward(input, weight, bias, moments)
        ctx.dims, ctx.eps = dims, eps
        return output

    backward = staticmethod(_backward)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, ctx.dims, weight, bias, ctx.eps, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(input, weight, bias, output[1])


ops.registered_forward.register_autograd(_backward, setup_context=_setup_context)
