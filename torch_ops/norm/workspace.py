"""Scratch memory for the CUDA norm kernels. Python allocates it, like their outputs."""

import functools

import torch
from torch import Tensor

from torch_ops._checks import compute_dtype

# Up to this size, one block adds up the parameter gradients sooner than a second kernel starts.
ONE_BLOCK_ELEMENTS = 32768
# The most columns whose partial sums one multiprocessor holds (see csrc/cuda/norm_backward_plan.h).
_COLUMNS_PER_MULTIPROCESSOR = 9216


def of_size(input: Tensor, size: int) -> Tensor:
    """For a native op that returned `size`, having done nothing for want of that much."""
    return input.new_empty(size, dtype=compute_dtype(input.dtype))


@functools.cache
def _multiprocessors(device_index: int) -> int:
    return int(torch.cuda.get_device_properties(device_index).multi_processor_count)


def for_parameter_grads(input: Tensor, width: int) -> Tensor | None:
    """Room for partial sums of the parameter gradients. Its size is bounded by the GPU's."""
    elements = input.numel()
    if elements <= ONE_BLOCK_ELEMENTS or not input.is_cuda:
        return None
    columns = _COLUMNS_PER_MULTIPROCESSOR * _multiprocessors(input.get_device())
    if width % 8:  # rows that start inside a pack may take two launches
        columns *= 2
    return of_size(input, 2 * min(elements, columns))
