"""The norms in torch primitives: the definition, and the path for modes that no kernel serves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops.norm.options import Options


def _normalize(input: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    x, axes = input.to(compute_dtype(input.dtype)), options.axes(input)
    if options.centered:
        x = x - x.mean(axes, keepdim=True)
        x = x - x.detach().mean(axes, keepdim=True)  # what the first mean's rounding left
    scale = torch.rsqrt(x.square().mean(axes, keepdim=True) + options.eps)
    return x * scale, scale


def _spread(parameter: Tensor, like: Tensor, options: Options) -> Tensor:
    """`parameter` in the dtype of `like`, and with dimensions that broadcast against it."""
    inner = like.ndim - 1 - options.axes(like)[-1]
    return parameter.to(like.dtype).reshape(*parameter.shape, *[1] * inner)


def _weigh(x: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    return x if weight is None else x * (_spread(weight, x, options) + options.weight_offset)


def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype,
) -> Tensor:
    """A layer norm, or an RMS norm. A fused add is this, of `input + residual`."""
    output = _weigh(_normalize(input, options)[0], weight, options)
    if bias is not None:
        output = output + _spread(bias, output, options)
    output = output.to(out_dtype)
    return output if options.keeps_format(input) else output.contiguous()


def norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The `wanted` gradients of input, weight and bias: unrounded, and themselves differentiable.

    The statistics are recomputed, because saved ones carry no history.
    """
    axes = options.axes(input)
    normal, scale = _normalize(input, options)
    grad = grad_output.to(normal.dtype)
    row_axes = [axis for axis in range(input.ndim) if axis not in axes]

    def over_rows(terms: Tensor) -> Tensor:
        return terms.sum(row_axes) if row_axes else terms

    grad_input = None
    if wanted[0]:
        scaled = _weigh(grad, weight, options)
        slope = (scaled * normal).mean(axes, keepdim=True)
        if options.centered:
            scaled = scaled - scaled.mean(axes, keepdim=True)
        grad_input = (scaled - normal * slope) * scale
    return [
        grad_input,
        over_rows(grad * normal) if wanted[1] else None,
        over_rows(grad) if wanted[2] else None,
    ]
