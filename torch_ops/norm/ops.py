"""Allocates the norms' outputs, calls the kernels, and registers both as functional ops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, contiguous_format, empty_like, preserve_format

from torch_ops._core import native, workspace
from torch_ops._core.checks import (
    check_allocated,
    check_shape,
    check_strided,
    compute_dtype,
    reject,
)
from torch_ops._core.registration import check_wanted, define_private_op, present
from torch_ops.norm import checks
from torch_ops.norm.options import SCHEMA, Options


def packed(parameter: Tensor | None) -> Tensor | None:
    """A weight or a bias that is contiguous and starts at a multiple of 16 bytes."""
    if parameter is None or (parameter.is_contiguous() and not parameter.storage_offset() % 8):
        return parameter
    if not parameter.untyped_storage().nbytes():  # the native op refuses it; a copy would crash
        return parameter
    return parameter.clone(memory_format=contiguous_format)


def _allocate_forward(
    input: Tensor, residual: Tensor | None, options: Options, dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    format = preserve_format if options.keeps_format(input) else contiguous_format
    output = empty_like(input, dtype=dtype, memory_format=format)
    summed = None
    if residual is not None:
        wider = torch.promote_types(input.dtype, residual.dtype)
        summed = empty_like(input, dtype=wider, memory_format=format)
    if not with_moments:
        return output, summed, None
    dim, dims, _, _, centered, _ = options
    if dim == -1 and (width := input.shape[-1]):
        rows = input.numel() // width
    else:
        rows = math.prod(input.shape[:dim]) * math.prod(input.shape[dim:][dims:])
    moments = input.new_empty(1 + centered, rows, dtype=compute_dtype(input.dtype))
    return output, summed, moments


def _empty_contiguous(like: Tensor) -> Tensor:
    return empty_like(like, memory_format=contiguous_format)


def _allocate_backward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    narrow_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    grads: list[Tensor | None] = [None, None, None, None]
    if wanted[0]:
        format = preserve_format if options.keeps_format(input) else contiguous_format
        grads[0] = empty_like(input, memory_format=format)
        if narrow_dtype is not None:
            grads[1] = empty_like(input, dtype=narrow_dtype, memory_format=format)
    # A vector comes out contiguous without the keyword, whose parsing takes a microsecond.
    allocate = empty_like if options.dims == 1 else _empty_contiguous
    if wanted[1] and weight is not None:
        grads[2] = allocate(weight)
    if wanted[2] and bias is not None:
        grads[3] = allocate(bias)
    return grads


def forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype,
    with_moments: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output; the sum, if there is a residual; and, if asked for, the rows' statistics."""
    dim, dims, eps, weight_offset, centered, _ = options
    try:
        output, summed, moments = results = _allocate_forward(
            input, residual, options, out_dtype, with_moments
        )
        wider, addend, scratch = input, residual, None
        if residual is not None and residual.itemsize > input.itemsize:
            wider, addend = residual, input
        while needed := native.norm_into(
            wider, addend, packed(weight), packed(bias), dim, dims, eps, weight_offset, centered,
            output, summed, moments, scratch
        ):  # fmt: skip
            scratch = workspace.of_size(input, needed)
    except RuntimeError:
        # Torch refuses a sparse tensor before the native op can, which may swap the two terms.
        op = "layer_norm" if centered else "rms_norm"
        check_strided(op, input=input, residual=residual, weight=weight, bias=bias)
        if residual is not None:
            checks.check_residual(op, input, residual)
            check_allocated(op, input=input, residual=residual)
        checks.check_parameter_shapes(op, input, weight, bias, options)
        raise
    return results


def backward(
    grad_output: Tensor,
    grad_summed: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    options: Options,
    narrow_dtype: torch.dtype | None,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of `input`, a copy of it in `narrow_dtype`, and the parameters'.

    `input` is what was normalized: with a residual, the sum. `wanted` names input, weight and
    bias. What is not wanted is None.
    """
    grads = _allocate_backward(input, weight, bias, options, narrow_dtype, wanted)
    elements = input.numel()
    if elements == 0:
        check_shape("norm_backward", "grad_output", grad_output, tuple(input.shape))
        return [None if grad is None else grad.zero_() for grad in grads]
    scratch = None
    if wanted[1] or wanted[2]:
        scratch = workspace.for_parameter_grads(input, elements, elements // moments.shape[1])
    while needed := native.norm_backward_into(
        grad_output, grad_summed, input, packed(weight), moments, *options[:5], *grads, scratch
    ):
        scratch = workspace.of_size(input, needed)
    return grads


def _explain(op: str, input: Tensor, dim: int, dims: int, **_: Any) -> None:
    if not 1 <= dims <= input.ndim - checks.check_dim(op, input, dim):
        reject(op, f"input of shape {list(input.shape)} has no {dims} dims from dim {dim}")


registered_forward = define_private_op(
    "_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, ScalarType out_dtype, "
    f"{SCHEMA}) -> Tensor[]",
    lambda input, residual, weight, bias, out_dtype, *options: present(
        forward(input, residual, weight, bias, Options(*options), out_dtype, True)
    ),
    lambda input, residual, weight, bias, out_dtype, *options: present(
        _allocate_forward(input, residual, Options(*options), out_dtype, True)
    ),
    _explain,
)


def _registered_backward(*arguments: Any) -> list[Tensor]:
    *tensors, narrow_dtype, wanted = arguments[: -len(Options._fields)]
    check_wanted("_norm_backward", wanted)
    options = Options(*arguments[-len(Options._fields) :])
    ordered: list[Any] = [*tensors, options, narrow_dtype, wanted]
    return present(backward(*ordered))


def _explain_backward(op: str, moments: Tensor, **_: Any) -> None:
    if moments.ndim != 2 or moments.numel() == 0:
        reject(op, f"moments must have a column for each row, got shape {list(moments.shape)}")


registered_backward = define_private_op(
    "_norm_backward(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor? weight, "
    "Tensor? bias, Tensor moments, ScalarType? narrow_dtype, bool[] wanted, "
    f"{SCHEMA}) -> Tensor[]",
    _registered_backward,
    lambda grad, grad_summed, input, weight, bias, moments, narrow_dtype, wanted, *options: present(
        _allocate_backward(input, weight, bias, Options(*options), narrow_dtype, wanted)
    ),
    _explain_backward,
)
