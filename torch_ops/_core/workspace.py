"""Scratch memory for the CUDA kernels. Python allocates it, like their outputs.

A native op that is handed too little writes nothing, and returns the size that it needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype

# Up to this size, one block adds up the parameter gradients sooner than a second kernel starts.
ONE_BLOCK_ELEMENTS = 32768
# The most columns whose partial sums one multiprocessor holds.
_COLUMNS_PER_MULTIPROCESSOR = 9216
# What the widest rows take for each multiprocessor.
_MAILBOX = 64
# Beyond two numbers a scale, this much spares most reductions a second call.
_SPARE = 16384


def of_size(input: Tensor, size: int) -> Tensor:
    return input.new_empty(size, dtype=compute_dtype(input.dtype))


def run(
    native: Callable[..., int], input: Tensor, workspace: Tensor | None, *arguments: Any
) -> None:
    """Calls `native`, and again with more for as long as `workspace` is too small."""
    while needed := native(*arguments, workspace):
        workspace = of_size(input, needed)


@functools.cache
def _sm_count(device_index: int) -> int:
    return int(torch.cuda.get_device_properties(device_index).multi_processor_count)


def for_parameter_grads(input: Tensor, width: int) -> Tensor | None:
    """Room for partial sums of a norm's parameter gradients. Its size is bounded by the GPU's."""
    elements = input.numel()
    if elements <= ONE_BLOCK_ELEMENTS or not input.is_cuda:
        return None
    sm_count = _sm_count(input.get_device())
    columns = _COLUMNS_PER_MULTIPROCESSOR * sm_count
    if width % 8:  # rows that start inside a pack may take two launches, and their sums are padded
        columns *= 2
        elements += 3 * elements // width
    return of_size(input, 2 * min(elements, columns) + _MAILBOX * sm_count)


def for_reduction(input: Tensor, scales: int) -> Tensor | None:
    """A guess at what a quantizer's reduction needs."""
    if not input.is_cuda:
        return None
    return of_size(input, 2 * scales + _SPARE)
