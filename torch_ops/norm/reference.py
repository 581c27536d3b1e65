"""Layer norm in torch primitives: the definition, and the path for modes that no kernel serves."""

import torch
from torch import Tensor

from torch_ops._checks import compute_dtype


def _normalize(input: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor]:
    x = input.to(compute_dtype(input.dtype))
    centered = x - x.mean(axes, keepdim=True)
    scale = torch.rsqrt(centered.square().mean(axes, keepdim=True) + eps)
    return centered * scale, scale


def layer_norm(
    input: Tensor,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
) -> Tensor:
    """Normalizes over the last `dims` dimensions."""
    output, _ = _normalize(input, list(range(-dims, 0)), eps)
    if weight is not None:
        output = output * weight
    if bias is not None:
        output = output + bias
    return output.to(out_dtype).contiguous()


def layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """The `wanted` gradients of input, weight and bias, themselves differentiable.

    The statistics are recomputed, because saved ones carry no history.
    """
    axes = list(range(-dims, 0))
    normal, scale = _normalize(input, axes, eps)
    grad = grad_output.to(normal.dtype)
    grads: list[Tensor | None] = [None, None, None]
    if wanted[0]:
        scaled = grad if weight is None else grad * weight
        slope = (scaled * normal).mean(axes, keepdim=True)
        offset = scaled.mean(axes, keepdim=True)
        grads[0] = ((scaled - offset - normal * slope) * scale).to(input.dtype)
    if wanted[1] and weight is not None:
        grads[1] = (grad * normal).sum_to_size(weight.shape).to(weight.dtype)
    if wanted[2] and bias is not None:
        grads[2] = grad.sum_to_size(bias.shape).to(bias.dtype)
    return grads
