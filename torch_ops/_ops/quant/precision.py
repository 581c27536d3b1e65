"""Keeps the references' roundings where a compiler fuses their primitives.

In eager mode each op rounds its result to its dtype. Inductor computes a chain of 16-bit ops in
float32, drops the casts in between, and rounds only what it stores. On a GPU it also divides
approximately, and merges a product with the sum that follows it. The functions here are plain
operations in eager mode. In a graph they are written so that fusing them changes no bit.
"""

import math

import torch
from torch import Tensor

# How many of float32's mantissa bits each 16-bit dtype lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def _may_be_fused() -> bool:
    """An ONNX file keeps the plain operations, which its runtimes know best."""
    return torch.compiler.is_compiling() and not torch.onnx.is_in_onnx_export()


def rounded(result: Tensor) -> Tensor:
    """The result of an op or a cast, with no more precision than its dtype has.

    This is Veltkamp's splitting. Adding a number that is 2**n times as large pushes n low bits out
    of a float32, with ties to even, and two subtractions recover the rest. Every product is exact,
    and the gradient passes unchanged.
    """
    if result.dtype not in _DROPPED_BITS or not _may_be_fused():
        return result
    x, limits = result.float(), torch.finfo(result.dtype)
    factor = torch.where(x.signbit(), -1.0, 1.0).float()
    if result.dtype is torch.bfloat16:  # whose largest numbers leave no room above them
        factor = torch.where(x.abs() > 1, factor * 2.0**-20, factor)
    size = x * factor
    # Subnormal numbers share one spacing, so they share a lift that is far from a power of two.
    lift = size.clamp(min=1.5 * limits.tiny) * 2.0 ** _DROPPED_BITS[result.dtype]
    lifted = (size + lift).detach().clamp(max=2.0**127)  # so that an infinity stays one
    size = lifted - (lifted - size)
    if result.dtype is torch.float16:
        size = size + torch.where(size > limits.max, math.inf, 0.0).float()
    return (size / factor).to(result.dtype)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Of a tensor that has no more precision than its own dtype."""
    return tensor if tensor.dtype is dtype else rounded(tensor.to(dtype))


def _is_approximated(tensor: Tensor) -> bool:
    return tensor.is_cuda and _may_be_fused()


def quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Float64 has bits enough for a narrower quotient to be rounded right from it."""
    is_narrower = dividend.dtype is divisor.dtype and dividend.dtype is not torch.float64
    if not (is_narrower and _is_approximated(dividend)):
        return rounded(dividend / divisor)
    return cast((dividend.double() / divisor.double()).float(), dividend.dtype)


def reciprocal(tensor: Tensor) -> Tensor:
    """Not torch's `reciprocal`, which autocast would widen."""
    return quotient(torch.ones_like(tensor), tensor)


def product(first: Tensor, second: Tensor | float) -> Tensor:
    """For a product that is rounded before something is added to it."""
    result = rounded(first * second)
    # No fused multiply-add reaches across a selection.
    return torch.where(result.isnan(), math.nan, result) if _is_approximated(result) else result
