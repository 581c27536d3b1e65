"""Finds the largest magnitudes that an `amax` stands for. Each way gives the same numbers."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager
from torch_ops._core.checks import compute_dtype


def over(tensor: Tensor, dims: tuple[int, ...] | None = None) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(tensor.detach(), torch.inf, dims, dims is not None)
    return found


def largest(first: Tensor, *others: Tensor) -> Tensor:
    """Of all their elements, in the dtype that `first` is computed in."""
    found: Tensor | None = (
        None if is_dynamo_compiling() else eager.layer.largest(first, others, None)
    )
    if found is not None:
        return found
    return functools.reduce(torch.maximum, map(over, (first, *others))).to(
        compute_dtype(first.dtype)
    )


def grow(running: Tensor, batch: Tensor) -> Tensor:
    """In place. A batch that overflowed, which a gradient scaler skips, must not stay for good."""
    if is_dynamo_compiling() or eager.layer.largest(batch, (), running) is None:
        running.clamp_(min=over(batch).nan_to_num_(0, 0))
    return running
