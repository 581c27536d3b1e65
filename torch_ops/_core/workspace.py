"""Scratch memory for the CUDA kernels. Python allocates it, like their outputs.

A native op that is handed too little writes nothing, and returns the size that it needs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._core.native import CUDA_LIBRARY

# Beyond two numbers a scale, this much spares most reductions a second call.
SPARE = 16384


def of_size(input: Tensor, size: int) -> Tensor:
    return input.new_empty(size, dtype=compute_dtype(input.dtype))


def run(
    native: Callable[..., int], input: Tensor, workspace: Tensor | None, *arguments: Any
) -> bool:
    """Calls `native`, and again with more for as long as `workspace` is too small.

    Returns False if it has no kernel for a norm's fusion on this layout.
    """
    while (needed := native(*arguments, workspace)) > 0:
        workspace = of_size(input, needed)
    return needed == 0


def for_parameter_grads(input: Tensor, width: int) -> Tensor | None:
    """Room for partial sums of a norm's parameter gradients."""
    if not (input.is_cuda and CUDA_LIBRARY):
        return None
    sms = torch.cuda.get_device_properties(input.device).multi_processor_count
    size = CUDA_LIBRARY.torch_ops_norm_backward_workspace(input.numel(), width, sms)
    return of_size(input, size) if size else None


def for_reduction(input: Tensor, scales: int) -> Tensor | None:
    """A guess at what a quantizer's reduction needs."""
    if not input.is_cuda:
        return None
    return of_size(input, 2 * scales + SPARE)
