"""Allocates the dynamic schemes' outputs, and calls the kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops import _native, _workspace
from torch_ops._checks import compute_dtype
from torch_ops._registration import define_private_op
from torch_ops._routing import runs_eagerly
from torch_ops.dynamic.recipe import Recipe
from torch_ops.quant.ops import allocate_strided

# Where a forward pass stores each group's scale and zero point.
Found = tuple[Tensor | None, Tensor | None]
NOT_WANTED = None, None


def allocate_found(input: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    shape = recipe.shape_of_scales(input)
    scale = input.new_empty(shape, dtype=recipe.dtype_of_scales(input))
    return scale, input.new_empty(shape, dtype=torch.int32)


def _allocate_range(input: Tensor) -> Tensor:
    return input.new_empty(2, dtype=compute_dtype(input.dtype))


def _search_range(input: Tensor) -> Tensor:
    found = _allocate_range(input)
    _workspace.run(_native.range_into, input, _workspace.for_reduction(input, 1), input, found)
    return found


def _range(input: Tensor) -> Tensor:
    if input.numel() == 0:  # for which the native op writes nothing
        found = _allocate_range(input).fill_(math.inf)
        found[1].neg_()  # a copy from the host would break a CUDA graph
        return found
    return _search_range(input)


# A compiler cannot follow the search for a workspace that is large enough.
_registered_range = define_private_op("_range(Tensor input) -> Tensor", _range, _allocate_range)


def _find_range(input: Tensor) -> Tensor:
    return _search_range(input) if runs_eagerly(input) else _registered_range(input)


def forward_into(
    input: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    recipe: Recipe,
    output: Tensor,
    mask: Tensor | None,
    found: Found,
) -> None:
    whole = _find_range(input) if recipe.per_tensor else None
    _native.scheme_into(input, whole, scale, zero_point, *recipe[:7], output, mask, *found)


def _allocate_grads(
    input: Tensor, scale: Any, strides: Sequence[int], wanted: Sequence[bool]
) -> list[Tensor | None]:
    # An empty input launches nothing, and its sums are zero.
    allocate = input.new_zeros if input.numel() == 0 else input.new_empty
    real = compute_dtype(input.dtype)
    return [
        allocate_strided(input, strides),
        *(allocate(scale.shape, dtype=real) if want else None for want in wanted),
    ]


def backward(
    grad: Tensor,
    input: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    strides: Sequence[int],
    wanted: Sequence[bool],
    recipe: Recipe,
) -> list[Tensor | None]:
    """The input's gradient, and if `wanted` those of the scale and of the zero point."""
    grads = _allocate_grads(input, scale, strides, wanted)
    whole = _find_range(input) if recipe.per_tensor else None
    _native.scheme_backward_into(grad, input, whole, scale, zero_point, *recipe[:7], *grads)
    return grads
