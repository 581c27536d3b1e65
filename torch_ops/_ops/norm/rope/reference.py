"""Defines the RMS norm with RoPE in plain torch operations, which also run where no kernel can."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.norm.options import RopeOptions
from torch_ops._ops.norm.reference import norm, norm_backward
from torch_ops._ops.rope.reference import rope


def norm_rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    options: RopeOptions,
    out_dtype: torch.dtype,
    norm: Callable[..., Tensor] = norm,
) -> Tensor:
    """Returns the output. For export, pass a `norm` that calls ATen's op."""
    normalized = norm(input, weight, None, options.norm, compute_dtype(input.dtype))
    return rope(normalized, cos, sin, options.rope, out_dtype)


def backward(
    grad_output: Tensor,
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    options: RopeOptions,
    with_weight: bool,
) -> dict[str, Tensor | None]:
    """Returns the gradients of "input" and, if `with_weight`, of "weight", in the compute dtype."""
    grad = rope(grad_output, cos, sin, options.rope.for_backward(), compute_dtype(input.dtype))
    grads = norm_backward(grad, input, weight, options.norm, (True, with_weight, False))
    return {"input": grads[0], "weight": grads[1]}
