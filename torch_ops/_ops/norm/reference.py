"""Defines the norms in plain torch operations, which also run wherever no kernel can.

A row is a set of elements that are normalized together.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.norm.options import SILU, Options


def normalize(input: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Returns the normalized input and each row's `1 / sqrt(var + eps)`, in the compute dtype."""
    x, axes = input.to(compute_dtype(input.dtype)), options.axes(input)
    if options.centered:
        x = x - x.mean(axes, keepdim=True)
        x = x - x.detach().mean(axes, keepdim=True)  # removes the first mean's rounding error
    scale = torch.rsqrt(x.square().mean(axes, keepdim=True) + options.eps)
    return x * scale, scale


def lined_up(parameter: Tensor, like: Tensor, options: Options) -> Tensor:
    """Reshapes `parameter` to broadcast against `like` by torch's rules."""
    inner = 0 if options.broadcasts(parameter) else like.ndim - 1 - options.axes(like)[-1]
    return parameter.reshape(*parameter.shape, *[1] * inner) if inner else parameter


def spread(parameter: Tensor, like: Tensor, options: Options) -> Tensor:
    """Casts `parameter` to the dtype of `like`, and reshapes it to broadcast against `like`."""
    return lined_up(parameter.to(like.dtype), like, options)


def weigh(x: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    """Multiplies `x` by `weight + weight_offset`, if there is a weight."""
    return x if weight is None else x * (spread(weight, x, options) + options.weight_offset)


def affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> Tensor:
    """Applies the weight and the bias to a normalized tensor."""
    output = weigh(normal, weight, options)
    return output if bias is None else output + spread(bias, output, options)


def over_rows(terms: Tensor, parameter: Tensor | None, options: Options) -> Tensor:
    """Sums `terms` over the rows that share an element of `parameter`, to give its gradient."""
    axes = [axis for axis in range(terms.ndim) if axis not in options.axes(terms)]
    keeps = options.broadcasts(parameter)
    if parameter is not None and keeps:
        axes = [axis for axis in axes if parameter.shape[axis] == 1]
    return terms.sum(axes, keepdim=keeps) if axes else terms


def norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype,
) -> Tensor:
    """Returns a layer norm or an RMS norm. For a fused add, pass `input + residual`."""
    output = affine(normalize(input, options)[0], weight, bias, options).to(out_dtype)
    return output if options.keeps_format(input) else output.contiguous()


def norm_backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    options: Options,
    wanted: Sequence[bool],
    bias: Tensor | None = None,
) -> list[Tensor | None]:
    """Returns the gradients of the input, the weight and the bias, or None where not `wanted`.

    The gradients are in the compute dtype, and can be differentiated again. For that the statistics
    are recomputed, since the ones that a kernel saved have no autograd history. Only the shape of
    `bias` is used, and only if it broadcasts.
    """
    axes = options.axes(input)
    normal, scale = normalize(input, options)
    grad = grad_output.to(normal.dtype)
    grad_input = None
    if wanted[0]:
        scaled = weigh(grad, weight, options)
        slope = (scaled * normal).mean(axes, keepdim=True)
        if options.centered:
            scaled = scaled - scaled.mean(axes, keepdim=True)
        grad_input = (scaled - normal * slope) * scale
    return [
        grad_input,
        over_rows(grad * normal, weight, options) if wanted[1] else None,
        over_rows(grad, bias, options) if wanted[2] else None,
    ]


def activate(x: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """Returns the value and the derivative of SiLU or the sigmoid at `x`."""
    sigmoid = x.sigmoid()
    if activation != SILU:
        return sigmoid, sigmoid * (1 - sigmoid)
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))
