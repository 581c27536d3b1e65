"""Makes the references round under a compiler exactly as they do in eager mode.

In eager mode each op rounds its result to its dtype. Inductor instead computes a chain of 16-bit
ops in float32, drops the casts in between, and rounds only what it stores. On a GPU it also divides
approximately, and fuses a product with the sum that follows it. Any of these can change a scale or
a code.

In eager mode the functions here are plain operations. While a graph is being traced, they are
written out in a form whose result does not change when it is fused.
"""

import math

import torch
from torch import Tensor

# How many of float32's mantissa bits each 16-bit dtype lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def _may_be_fused() -> bool:
    """Returns whether a graph is being traced that Inductor may compile.

    An ONNX export keeps the plain operations, which ONNX runtimes handle best.
    """
    return torch.compiler.is_compiling() and not torch.onnx.is_in_onnx_export()


def rounded(result: Tensor) -> Tensor:
    """Rounds `result` to its own 16-bit dtype, even if a compiler is holding it in float32.

    The method is Veltkamp's splitting. Adding a number that is 2**n times as large pushes the n low
    bits out of a float32, with ties to even, and two subtractions recover what is left. Every
    product here is exact, and the gradient passes through unchanged.
    """
    if result.dtype not in _DROPPED_BITS or not _may_be_fused():
        return result
    x, limits = result.float(), torch.finfo(result.dtype)
    factor = torch.where(x.signbit(), -1.0, 1.0).float()
    if result.dtype is torch.bfloat16:
        # Large numbers are scaled down first, or lifting them would overflow float32.
        factor = torch.where(x.abs() > 1, factor * 2.0**-20, factor)
    size = x * factor
    # All subnormal numbers have the same spacing, so the clamp gives them the same lift. The factor
    # 1.5 keeps that lift away from a power of two, where float32's spacing changes.
    lift = size.clamp(min=1.5 * limits.tiny) * 2.0 ** _DROPPED_BITS[result.dtype]
    lifted = (size + lift).detach().clamp(max=2.0**127)  # avoids inf - inf for an infinity
    size = lifted - (lifted - size)
    if result.dtype is torch.float16:
        size = size + torch.where(size > limits.max, math.inf, 0.0).float()
    return (size / factor).to(result.dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts `tensor` to `dtype`, with a rounding that a compiler cannot drop.

    `tensor` must already be rounded to its own dtype.
    """
    return tensor if tensor.dtype is dtype else rounded(tensor.to(dtype))


def _is_approximated(tensor: Tensor) -> bool:
    """Returns whether Inductor may use approximate division and fused multiply-adds on `tensor`."""
    return tensor.is_cuda and _may_be_fused()


def quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Returns `dividend / divisor`, correctly rounded.

    Where Inductor would divide approximately, the division is done in float64. That has enough bits
    for the quotient to round correctly to any narrower dtype.
    """
    is_narrower = dividend.dtype is divisor.dtype and dividend.dtype is not torch.float64
    if not (is_narrower and _is_approximated(dividend)):
        return rounded(dividend / divisor)
    return cast((dividend.double() / divisor.double()).float(), dividend.dtype)


def reciprocal(tensor: Tensor) -> Tensor:
    """Returns `1 / tensor`. Torch's own `reciprocal` would run in float32 under autocast."""
    return quotient(torch.ones_like(tensor), tensor)


def product(first: Tensor, second: Tensor | float) -> Tensor:
    """Returns `first * second`, rounded even if the caller goes on to add something to it."""
    result = rounded(first * second)
    # The `where` changes no value, but a compiler cannot form a fused multiply-add across it.
    return torch.where(result.isnan(), math.nan, result) if _is_approximated(result) else result
