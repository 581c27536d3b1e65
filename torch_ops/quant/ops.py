"""Allocates fake quantization's outputs, calls the kernels, and registers them as ops.

The mask holds one bit an element, in the memory order of the output. So the input's gradient is
given the output's strides, whatever those of the incoming gradient are.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import native, workspace
from torch_ops._core.checks import check_shape, check_strided, compute_dtype, reject
from torch_ops._core.registration import (
    check_wanted,
    define_private_op,
    inline_when_compiled,
    present,
)
from torch_ops.quant.checks import OP
from torch_ops.quant.options import QParams

_QPARAMS_SCHEMA = (
    "Tensor? scale, Tensor? zero_point, float scale_number, float zero_point_number, int? axis, "
    "int quant_min, int quant_max, int? group_size, int rounding, Tensor? enabled"
)


def allocate_mask(input: Tensor) -> Tensor:
    return input.new_empty((input.numel() + 7) // 8, dtype=torch.uint8)


def allocate_strided(like: Tensor, strides: Sequence[int]) -> Tensor:
    return like.new_empty_strided(like.shape, strides)


def forward(input: Tensor, qparams: QParams, with_mask: bool) -> tuple[Tensor, Tensor | None]:
    try:
        output = torch.empty_like(input)
        mask = allocate_mask(input) if with_mask else None
        native.fake_quantize_into(input, *qparams, output, mask)
    except RuntimeError:
        # Torch refuses a sparse tensor before the native op can name it.
        check_strided(OP, input=input, scale=qparams.scale, zero_point=qparams.zero_point)
        raise
    return output, mask


def backward(grad_output: Tensor, mask: Tensor, strides: Sequence[int]) -> Tensor:
    grad_input = allocate_strided(grad_output, strides)
    native.fake_quantize_backward_into(grad_output, mask, grad_input)
    return grad_input


def _allocate_learned_grads(
    input: Tensor, strides: Sequence[int], wanted: Sequence[bool], qparams: QParams
) -> list[Tensor | None]:
    """The parameters' gradients have an element for each pair of a scale and a zero point."""
    first, *others = (t.shape for t in (qparams.scale, qparams.zero_point) if t is not None)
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
    qparams: QParams,
) -> list[Tensor | None]:
    """The gradients of the input, the scale and the zero point, or None where not `wanted`."""
    grads = _allocate_learned_grads(input, strides, wanted, qparams)
    scratch = workspace.for_reduction(input, 0)
    workspace.run(
        native.fake_quantize_grads_into, input, scratch, grad, input, *qparams, grad_factor, *grads
    )
    return grads


def _allocate_forward(input: Tensor, strides: Sequence[int], *_: Any) -> tuple[Tensor, Tensor]:
    return allocate_strided(input, strides), allocate_mask(input)


def _forward_with_strides(
    input: Tensor, strides: Sequence[int], *qparams: Any
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_forward(input, strides)
    native.fake_quantize_into(input, *qparams, *outputs)
    return outputs


def _explain(op: str, strides: Sequence[int], **others: Any) -> None:
    """What fails for these is an allocation, or a tensor that the caller never saw."""
    if (axis := others.get("axis")) is not None and 0 <= axis < others["input"].ndim:
        for name in ("scale", "zero_point"):
            if others[name] is not None:
                check_shape(op, name, others[name], (others["input"].shape[axis],))
    check_dense(op, others["input" if "input" in others else "grad_output"].shape, strides)


def check_dense(op: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    if not _is_dense(shape, strides):
        reject(op, f"strides {strides} are not those of a dense tensor of shape {list(shape)}")


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    if len(strides) != len(shape):
        return False
    covered = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != covered:
            return 0 in shape
        covered *= size
    return True


# The output's strides are an argument: a compiler may lay the input out anew, but the mask's order
# must stay the one that it traced the backward pass for.
registered_forward = define_private_op(
    f"_fake_quantize(Tensor input, SymInt[] strides, {_QPARAMS_SCHEMA}) -> (Tensor, Tensor)",
    _forward_with_strides,
    _allocate_forward,
    _explain,
)
registered_backward = define_private_op(
    "_fake_quantize_backward(Tensor grad_output, Tensor mask, SymInt[] strides) -> Tensor",
    backward,
    lambda grad_output, mask, strides: allocate_strided(grad_output, strides),
    _explain,
)
inline_when_compiled(registered_backward, backward)


def _learned_forward(input: Tensor, strides: Sequence[int], _: float, *qparams: Any) -> Tensor:
    output = allocate_strided(input, strides)
    native.fake_quantize_into(input, *qparams, output, None)
    return output


registered_learned_forward = define_private_op(
    "_fake_quantize_learned(Tensor input, SymInt[] strides, float grad_factor, "
    f"{_QPARAMS_SCHEMA}) -> Tensor",
    _learned_forward,
    lambda input, strides, *_: allocate_strided(input, strides),
    _explain,
)


def _wanted_grads(
    grad: Tensor,
    input: Tensor,
    strides: Sequence[int],
    wanted: Sequence[bool],
    grad_factor: float,
    *qparams: Any,
) -> list[Tensor]:
    op = "_fake_quantize_learned_backward"
    check_wanted(op, wanted)
    if qparams[0] is None and qparams[1] is None:
        reject(op, "scale and zero_point must not both be None")
    return present(learned_backward(grad, input, strides, wanted, grad_factor, QParams(*qparams)))


registered_learned_backward = define_private_op(
    "_fake_quantize_learned_backward(Tensor grad, Tensor input, SymInt[] strides, bool[] wanted, "
    f"float grad_factor, {_QPARAMS_SCHEMA}) -> Tensor[]",
    _wanted_grads,
    lambda grad, input, strides, wanted, grad_factor, *qparams: present(
        _allocate_learned_grads(input, strides, wanted, QParams(*qparams))
    ),
    _explain,
)
