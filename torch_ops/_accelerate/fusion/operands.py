"""Checks whether the kernels take the operands of an expression, and would keep its strides."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._accelerate.fusion.deferred import Deferred
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._core import eager, routing
from torch_ops._core.checks import FLOATING_DTYPES
from torch_ops._core.routing import Route

TENSOR_TYPES = Tensor, torch.nn.Parameter
HALF_DTYPES = torch.float16, torch.bfloat16
# The patterns that stay on the kernels in a compiled graph, from this many elements on. The graph
# calls our ops through Python, which for a smaller input can leave the GPU waiting for the host.
SMALLEST_COMPILED = {Pattern.MODULATED_NORM: 2**24, Pattern.NORM_ROPE: 2**23}


def is_plain(x: Tensor) -> bool:
    """Tells whether `x` is an ordinary floating tensor that reaches the kernels in this mode."""
    if type(x) not in TENSOR_TYPES:
        return False
    if not is_dynamo_compiling() and eager.layer.takes(x):
        return x.dim() > 0
    is_usual = x.dtype in FLOATING_DTYPES and x.layout is torch.strided and not x.is_nested
    if not (is_usual and x.ndim > 0 and x.numel() > 0):
        return False
    return routing.route(x) in (Route.EAGER, Route.REGISTERED)


def is_worth_a_compiled_call(x: Any, *patterns: Pattern) -> bool:
    """Tells whether `x` is large enough for any of `patterns`."""
    if not isinstance(x, (Tensor, Deferred)) or x.is_nested:
        return False
    return bool(math.prod(x.shape) >= min([SMALLEST_COMPILED[p] for p in patterns]))


def go_together(a: Any, b: Any) -> bool:
    """Tells whether one kernel can read both tensors."""
    if a.device != b.device:
        return False
    narrow, wide = (a.dtype, b.dtype) if b.dtype is torch.float32 else (b.dtype, a.dtype)
    return narrow is wide or (wide is torch.float32 and narrow in HALF_DTYPES)


def is_in_row_order(x: Tensor) -> bool:
    """Tells whether an elementwise op of torch gives `x` a contiguous result."""
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return all(strides[i] >= strides[i + 1] > 0 for i in range(len(strides) - 1))


def is_dense(x: Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def is_per_sample(factor: Tensor, x: Any) -> bool:
    """Tells whether `factor` has a value for each column of `x`, and the same ones for all tokens.

    The kernels treat such a tensor as a weight. It may differ between samples.
    """
    own, shape = factor.shape, x.shape
    if own[-1] != shape[-1] or len(shape) < 2:
        return False
    if len(own) == 1:
        return True
    is_lined_up = len(own) == len(shape) and own[-2] == 1
    return is_lined_up and all(own[i] == 1 or own[i] == shape[i] for i in range(len(own) - 2))
