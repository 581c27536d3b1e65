"""Scratch memory for the CUDA kernels. Python allocates it, like their outputs.

A native op whose workspace is too small writes nothing, and returns the size that it needs. Sizes
count numbers of the input's compute dtype.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._core.native import CUDA_LIBRARY

# With this many numbers beyond two for each scale, most reductions need no second attempt.
SPARE = 16384


def _allocate(input: Tensor, size: int) -> Tensor:
    return input.new_empty(size, dtype=compute_dtype(input.dtype))


def run(
    native: Callable[..., int], input: Tensor, workspace: Tensor | None, *arguments: object
) -> bool:
    """Calls `native(*arguments, workspace)`, and again with a larger workspace if it asks.

    Returns False if the op has no fused kernel for this layout, and so has written nothing.
    """
    while (needed := native(*arguments, workspace)) > 0:
        workspace = _allocate(input, needed)
    return needed == 0


def for_parameter_grads(input: Tensor, width: int) -> Tensor | None:
    """Allocates the workspace for the partial sums of a norm's parameter gradients."""
    if not (input.is_cuda and CUDA_LIBRARY):
        return None
    sms = torch.cuda.get_device_properties(input.device).multi_processor_count
    size = CUDA_LIBRARY.torch_ops_norm_backward_workspace(input.numel(), width, sms)
    return _allocate(input, size) if size else None


def for_reduction(input: Tensor, scales: int) -> Tensor | None:
    """Allocates a first guess at the workspace of a reduction with one result for each scale."""
    if not input.is_cuda:
        return None
    return _allocate(input, 2 * scales + SPARE)
