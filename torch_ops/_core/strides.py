"""Works out the strides of a dense result, for the passes that take them as an operand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ops._core.checks import reject


def output_strides(input: Tensor) -> tuple[int, ...]:
    """Returns the strides of `torch.empty_like(input)`."""
    return torch.empty_like(input, device="meta").stride()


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
