"""Allocates the dynamic schemes' outputs, calls the kernels, and registers them as ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops import _native
from torch_ops._buffers import present, run_with_workspace
from torch_ops._checks import compute_dtype
from torch_ops.dynamic.recipe import SCHEMA, Recipe
from torch_ops.quant.ops import allocate_mask, allocate_strided, guess_workspace

# Where a forward pass stores each group's scale and zero point.
Found = tuple[Tensor | None, Tensor | None]
NOT_WANTED = None, None


def allocate_found(input: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    shape = recipe.shape_of_scales(input)
    scale = input.new_empty(shape, dtype=recipe.dtype_of_scales(input))
    return scale, input.new_empty(shape, dtype=torch.int32)


def _find_range(input: Tensor) -> Tensor:
    found = input.new_empty(2, dtype=compute_dtype(input.dtype))
    run_with_workspace(_native.range_into, input, guess_workspace(input, 1), input, found)
    return found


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


def _allocate_forward(
    input: Tensor, strides: Sequence[int], with_mask: bool, with_found: bool, recipe: Recipe
) -> list[Any]:
    found = allocate_found(input, recipe) if with_found else NOT_WANTED
    return [allocate_strided(input, strides), allocate_mask(input) if with_mask else None, *found]


def _registered_forward(
    input: Tensor, scale: Tensor | None, zero_point: Tensor | None, *others: Any
) -> list[Tensor]:
    strides, with_mask, with_found, *fields = others
    recipe = Recipe(*fields)
    results = _allocate_forward(input, strides, with_mask, with_found, recipe)
    forward_into(input, scale, zero_point, recipe, results[0], results[1], (results[2], results[3]))
    return present(results)


# It returns the output, then whichever of the mask, the scales and the zero points were asked for.
registered_forward = torch.library.custom_op(
    "torch_ops::_dynamic_fake_quantize",
    _registered_forward,
    mutates_args=(),
    schema="(Tensor input, Tensor? scale, Tensor? zero_point, SymInt[] strides, bool with_mask, "
    f"bool with_found, {SCHEMA}) -> Tensor[]",
)
registered_forward.register_fake(
    lambda input, scale, zero_point, strides, with_mask, with_found, *fields: present(
        _allocate_forward(input, strides, with_mask, with_found, Recipe(*fields))
    )
)

registered_backward = torch.library.custom_op(
    "torch_ops::_dynamic_fake_quantize_backward",
    lambda grad, input, scale, zero_point, strides, wanted, *fields: present(
        backward(grad, input, scale, zero_point, strides, wanted, Recipe(*fields))
    ),
    mutates_args=(),
    schema="(Tensor grad, Tensor input, Tensor? scale, Tensor? zero_point, SymInt[] strides, "
    f"bool[] wanted, {SCHEMA}) -> Tensor[]",
)
registered_backward.register_fake(
    lambda grad, input, scale, zero_point, strides, wanted, *_: present(
        _allocate_grads(input, scale, strides, wanted)
    )
)
