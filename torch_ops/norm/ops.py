"""Allocates layer norm's outputs, calls the kernels, and registers both as functional ops."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, contiguous_format, empty_like

from torch_ops import _native
from torch_ops._checks import check_strided, compute_dtype
from torch_ops.norm.checks import OP

# Up to this size, one block adds up the parameter gradients sooner than a second kernel starts.
_ONE_BLOCK_ELEMENTS = 32768
# The most columns whose partial sums one multiprocessor holds (see csrc/cuda/norm_plan.h).
_COLUMNS_PER_MULTIPROCESSOR = 9216


def _allocate_forward(
    input: Tensor, dims: int, out_dtype: torch.dtype, with_moments: bool
) -> tuple[Tensor, Tensor | None]:
    output = empty_like(input, dtype=out_dtype, memory_format=contiguous_format)
    if not with_moments:
        return output, None
    rows = math.prod(input.shape[:-dims])
    return output, input.new_empty((2, rows), dtype=compute_dtype(input.dtype))


def _allocate_backward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    return [
        empty_like(tensor, memory_format=contiguous_format) if want and tensor is not None else None
        for tensor, want in zip((input, weight, bias), wanted, strict=False)
    ]


@functools.cache
def _multiprocessors(device_index: int) -> int:
    return int(torch.cuda.get_device_properties(device_index).multi_processor_count)


def _allocate_workspace(input: Tensor, moments: Tensor) -> Tensor | None:
    """Room for partial sums of the parameter gradients. Its size is bounded by the GPU's."""
    elements = input.numel()
    if elements <= _ONE_BLOCK_ELEMENTS or not input.is_cuda:
        return None
    columns = _COLUMNS_PER_MULTIPROCESSOR * _multiprocessors(input.get_device())
    return moments.new_empty(2 * min(elements, columns))


def forward(
    input: Tensor,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    out_dtype: torch.dtype,
    with_moments: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, the rows' means and variances as one [2, rows] tensor."""
    try:
        output, moments = _allocate_forward(input, dims, out_dtype, with_moments)
        _native.layer_norm_into(
            input.contiguous(),
            dims,
            None if weight is None else weight.contiguous(),
            None if bias is None else bias.contiguous(),
            eps,
            output,
            moments,
        )
    except RuntimeError:
        # Torch refuses a sparse tensor before the native op can name it.
        check_strided(OP, input=input, weight=weight, bias=bias)
        raise
    return output, moments


def backward(
    grad_output: Tensor,
    input: Tensor,
    dims: int,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor,
    eps: float,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of input, weight and bias; None for each that is not `wanted`."""
    grads = _allocate_backward(input, weight, bias, wanted)
    if input.numel() == 0:
        return [None if grad is None else grad.zero_() for grad in grads]
    _native.layer_norm_backward_into(
        grad_output.contiguous(),
        input.contiguous(),
        dims,
        None if weight is None else weight.contiguous(),
        moments,
        eps,
        *grads,
        _allocate_workspace(input, moments) if wanted[1] or wanted[2] else None,
    )
    return grads


def _present(grads: list[Tensor | None]) -> list[Tensor]:
    return [grad for grad in grads if grad is not None]


registered_forward = torch.library.custom_op(
    "torch_ops::_layer_norm",
    functools.partial(forward, with_moments=True),
    mutates_args=(),
    schema="(Tensor input, int dims, Tensor? weight, Tensor? bias, float eps, "
    "ScalarType out_dtype) -> (Tensor, Tensor)",
)
registered_forward.register_fake(
    lambda input, dims, weight, bias, eps, out_dtype: _allocate_forward(
        input, dims, out_dtype, with_moments=True
    )
)

# A schema cannot return an absent tensor, so this op returns only the wanted gradients.
registered_backward = torch.library.custom_op(
    "torch_ops::_layer_norm_backward",
    lambda *arguments: _present(backward(*arguments)),
    mutates_args=(),
    schema="(Tensor grad_output, Tensor input, int dims, Tensor? weight, Tensor? bias, "
    "Tensor moments, float eps, bool[] wanted) -> Tensor[]",
)
registered_backward.register_fake(
    lambda grad_output, input, dims, weight, bias, moments, eps, wanted: _present(
        _allocate_backward(input, weight, bias, wanted)
    )
)
