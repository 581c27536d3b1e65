"""Allocates fake quantization's outputs, calls the kernels, and registers them as ops.

The mask holds one bit an element, in the memory order of the output. So the input's gradient is
given the output's strides, whatever those of the incoming gradient are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops import _native, _workspace
from torch_ops._buffers import mark_written
from torch_ops._checks import check_strided, compute_dtype
from torch_ops._registration import present
from torch_ops.quant.checks import OP
from torch_ops.quant.options import Grids, Observation

_GRIDS_SCHEMA = (
    "Tensor? scale, Tensor? zero_point, float scale_number, float zero_point_number, int? axis, "
    "int quant_min, int quant_max, int? group_size, int rounding, Tensor? enabled"
)


def allocate_mask(input: Tensor) -> Tensor:
    return input.new_empty((input.numel() + 7) // 8, dtype=torch.uint8)


def allocate_strided(like: Tensor, strides: Sequence[int]) -> Tensor:
    return like.new_empty_strided(like.shape, strides)


def forward(input: Tensor, grids: Grids, with_mask: bool) -> tuple[Tensor, Tensor | None]:
    try:
        output = torch.empty_like(input)
        mask = allocate_mask(input) if with_mask else None
        _native.fake_quantize_into(input, *grids, output, mask)
    except RuntimeError:
        # Torch refuses a sparse tensor before the native op can name it.
        check_strided(OP, input=input, scale=grids.scale, zero_point=grids.zero_point)
        raise
    return output, mask


def backward(grad_output: Tensor, mask: Tensor, strides: Sequence[int]) -> Tensor:
    grad_input = allocate_strided(grad_output, strides)
    _native.fake_quantize_backward_into(grad_output, mask, grad_input)
    return grad_input


def _allocate_learned_grads(
    input: Tensor, strides: Sequence[int], wanted: Sequence[bool], grids: Grids
) -> list[Tensor | None]:
    """The parameters' gradients have an element for each pair of a scale and a zero point."""
    first, *others = (t.shape for t in (grids.scale, grids.zero_point) if t is not None)
    shape = torch.broadcast_shapes(first, *others) if others and others[0] != first else first
    # An empty input launches nothing, and its sums are zero.
    allocate = input.new_zeros if input.numel() == 0 else input.new_empty
    return [
        allocate_strided(input, strides) if wanted[0] else None,
        *(allocate(shape, dtype=compute_dtype(input.dtype)) if w else None for w in wanted[1:]),
    ]


def learned_backward(
    grad: Tensor,
    input: Tensor,
    strides: Sequence[int],
    wanted: Sequence[bool],
    grad_factor: float,
    grids: Grids,
) -> list[Tensor | None]:
    """The gradients of the input, the scale and the zero point, or None where not `wanted`."""
    grads = _allocate_learned_grads(input, strides, wanted, grids)
    workspace = _workspace.for_reduction(input, 0)
    _workspace.run(
        _native.fake_quantize_grads_into, input, workspace, grad, input, *grids, grad_factor, *grads
    )
    return grads


def observe(input: Tensor, step: Observation) -> None:
    workspace = _workspace.for_reduction(input, step.scale.numel())
    _workspace.run(_native.observe_into, input, workspace, input, *step)
    mark_written(step.state)


def _allocate_forward(input: Tensor, strides: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return allocate_strided(input, strides), allocate_mask(input)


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
    schema=f"(Tensor input, SymInt[] strides, {_GRIDS_SCHEMA}) -> (Tensor, Tensor)",
)
registered_forward.register_fake(_allocate_forward)

registered_backward = torch.library.custom_op(
    "torch_ops::_fake_quantize_backward", backward, mutates_args=()
)
registered_backward.register_fake(
    lambda grad_output, mask, strides: allocate_strided(grad_output, strides)
)


def _learned_forward(input: Tensor, strides: Sequence[int], _: float, *grids: Any) -> Tensor:
    output = allocate_strided(input, strides)
    _native.fake_quantize_into(input, *grids, output, None)
    return output


registered_learned_forward = torch.library.custom_op(
    "torch_ops::_fake_quantize_learned",
    _learned_forward,
    mutates_args=(),
    schema=f"(Tensor input, SymInt[] strides, float grad_factor, {_GRIDS_SCHEMA}) -> Tensor",
)
registered_learned_forward.register_fake(
    lambda input, strides, *_: allocate_strided(input, strides)
)


# It returns the wanted gradients alone.
registered_learned_backward = torch.library.custom_op(
    "torch_ops::_fake_quantize_learned_backward",
    lambda grad, input, strides, wanted, grad_factor, *grids: present(
        learned_backward(grad, input, strides, wanted, grad_factor, Grids(*grids))
    ),
    mutates_args=(),
    schema="(Tensor grad, Tensor input, SymInt[] strides, bool[] wanted, float grad_factor, "
    f"{_GRIDS_SCHEMA}) -> Tensor[]",
)
registered_learned_backward.register_fake(
    lambda grad, input, strides, wanted, grad_factor, *grids: present(
        _allocate_learned_grads(input, strides, wanted, Grids(*grids))
    )
)

registered_observe = torch.library.custom_op(
    "torch_ops::_observe",
    lambda input, *step: observe(input, Observation(*step)),
    mutates_args=("min_val", "max_val", "scale", "zero_point"),
    schema="(Tensor input, Tensor observing, Tensor deriving, Tensor eps, Tensor(a!) min_val, "
    "Tensor(b!) max_val, Tensor(c!) scale, Tensor(d!) zero_point, int? axis, "
    "float? averaging_constant, int rule, int quant_min, int quant_max, int symmetric_zero_point) "
    "-> ()",
)
