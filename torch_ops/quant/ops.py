"""Allocates fake quantization's outputs, calls the kernels, and registers both as functional ops.

The mask holds one bit an element, in the memory order of the output. So the input's gradient is
given the output's strides, whatever those of the incoming gradient are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops import _native
from torch_ops._checks import check_strided
from torch_ops.quant.checks import OP


class Grids(NamedTuple):
    """What the input is rounded to. Each number stands in for a tensor that is None."""

    scale: Tensor | None
    zero_point: Tensor | None
    scale_number: float
    zero_point_number: float
    axis: int | None
    quant_min: int
    quant_max: int


def _allocate_mask(input: Tensor) -> Tensor:
    return input.new_empty((input.numel() + 7) // 8, dtype=torch.uint8)


def forward(input: Tensor, grids: Grids, with_mask: bool) -> tuple[Tensor, Tensor | None]:
    try:
        output = torch.empty_like(input)
        mask = _allocate_mask(input) if with_mask else None
        _native.fake_quantize_into(input, *grids, output, mask)
    except RuntimeError:
        # Torch refuses a sparse tensor before the native op can name it.
        check_strided(OP, input=input, scale=grids.scale, zero_point=grids.zero_point)
        raise
    return output, mask


def _allocate_strided(like: Tensor, strides: Sequence[int]) -> Tensor:
    return like.new_empty_strided(like.shape, strides)


def backward(grad_output: Tensor, mask: Tensor, strides: Sequence[int]) -> Tensor:
    grad_input = _allocate_strided(grad_output, strides)
    _native.fake_quantize_backward_into(grad_output, mask, grad_input)
    return grad_input


def _allocate_forward(input: Tensor, strides: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return _allocate_strided(input, strides), _allocate_mask(input)


def _forward_with_strides(
    input: Tensor, strides: Sequence[int], *grids: Any
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_forward(input, strides)
    _native.fake_quantize_into(input, *grids, *outputs)
    return outputs


# The output's strides are an argument: a compiler may lay the input out anew, but the mask's order
# must stay the one that it traced the backward pass for.
registered_forward = torch.library.custom_op(
    "torch_ops::_fake_quantize",
    _forward_with_strides,
    mutates_args=(),
    schema="(Tensor input, SymInt[] strides, Tensor? scale, Tensor? zero_point, "
    "float scale_number, float zero_point_number, int? axis, int quant_min, int quant_max) "
    "-> (Tensor, Tensor)",
)
registered_forward.register_fake(_allocate_forward)

registered_backward = torch.library.custom_op(
    "torch_ops::_fake_quantize_backward", backward, mutates_args=()
)
registered_backward.register_fake(
    lambda grad_output, mask, strides: _allocate_strided(grad_output, strides)
)
