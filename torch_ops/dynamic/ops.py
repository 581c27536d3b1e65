"""Allocates the dynamic schemes' outputs, calls the kernels, and registers both as ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import native, workspace
from torch_ops._core.checks import check_tensor, compute_dtype, reject
from torch_ops._core.registration import define_private_op, inline_when_compiled, present
from torch_ops.dynamic.spec import SCHEMA, Spec, check_input
from torch_ops.quant.ops import allocate_mask, allocate_strided, check_dense

# Where a forward pass stores each group's scale and zero point.
Found = tuple[Tensor | None, Tensor | None]
NOT_WANTED = None, None


def allocate_found(input: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    shape = spec.shape_of_scales(input)
    scale = input.new_empty(shape, dtype=spec.dtype_of_scales(input))
    return scale, input.new_empty(shape, dtype=torch.int32)


def _find_range(input: Tensor) -> Tensor:
    found = input.new_empty(2, dtype=compute_dtype(input.dtype))
    workspace.run(native.range_into, input, workspace.for_reduction(input, 1), input, found)
    return found


def forward_into(
    input: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    spec: Spec,
    output: Tensor,
    mask: Tensor | None,
    found: Found,
) -> None:
    whole = _find_range(input) if spec.per_tensor else None
    native.scheme_into(input, whole, scale, zero_point, *spec[:-1], output, mask, *found)


def _allocate_grads(
    grad: Tensor, input: Tensor, scale: Any, strides: Sequence[int], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """From `grad`: a compiler would move what depends on `input` alone to the forward pass."""
    # An empty input launches nothing, and its sums are zero.
    allocate = grad.new_zeros if input.numel() == 0 else grad.new_empty
    real = compute_dtype(input.dtype)
    return [
        grad.new_empty_strided(input.shape, strides, dtype=input.dtype),
        *(allocate(scale.shape, dtype=real) if want else None for want in wanted),
    ]


def backward(
    grad: Tensor,
    input: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    strides: Sequence[int],
    wanted: Sequence[bool],
    spec: Spec,
) -> list[Tensor | None]:
    """The input's gradient, and if `wanted` those of the scale and of the zero point."""
    grads = _allocate_grads(grad, input, scale, strides, wanted)
    whole = _find_range(input) if spec.per_tensor else None
    native.scheme_backward_into(grad, input, whole, scale, zero_point, *spec[:-1], *grads)
    return grads


def _forward(input: Tensor, scale: Any, zero_point: Any, *rest: Any, runs: bool = True) -> Any:
    (strides, with_mask, with_found), spec = rest[:3], Spec(*rest[3:])
    check_input(input, spec)
    found = allocate_found(input, spec) if with_found else NOT_WANTED
    output, mask = allocate_strided(input, strides), allocate_mask(input) if with_mask else None
    if runs:
        forward_into(input, scale, zero_point, spec, output, mask, found)
    return present([output, mask, *found])


def _explain(op: str, input: Tensor, strides: Sequence[int], **_: Any) -> None:
    check_dense(op, input.shape, strides)


def _backward(grad: Tensor, input: Tensor, scale: Any, zero_point: Any, *rest: Any) -> list[Tensor]:
    op, (strides, wanted, *fields) = "_dynamic_fake_quantize_backward", rest
    if len(wanted) != 2:
        reject(op, f"wanted must have a flag for each of 2 gradients, got {len(wanted)}")
    if any(wanted):
        check_tensor(op, "scale", scale)
    return present(backward(grad, input, scale, zero_point, strides, wanted, Spec(*fields)))


# As for the static ops, the output's strides are an argument because they order the mask.
registered_forward = define_private_op(
    "_dynamic_fake_quantize(Tensor input, Tensor? scale, Tensor? zero_point, SymInt[] strides, "
    f"bool with_mask, bool with_found, {SCHEMA}) -> Tensor[]",
    _forward,
    lambda *arguments: _forward(*arguments, runs=False),
    _explain,
)
registered_backward = define_private_op(
    "_dynamic_fake_quantize_backward(Tensor grad, Tensor input, Tensor? scale, Tensor? zero_point, "
    f"SymInt[] strides, bool[] wanted, {SCHEMA}) -> Tensor[]",
    _backward,
    lambda grad, input, scale, zero_point, strides, wanted, *_: present(
        _allocate_grads(grad, input, scale, strides, wanted)
    ),
    _explain,
)


def _needs_no_workspace(*arguments: Any) -> bool:
    """A compiler cannot follow the search for one that is large enough."""
    return not Spec(*arguments[6:]).per_tensor


inline_when_compiled(registered_forward, _forward, _needs_no_workspace)
inline_when_compiled(registered_backward, _backward, _needs_no_workspace)
