"""Compares what an export stores with what the model computed with.

A failure here is a fault of this package, or of a library whose conversions it relies on.
"""

from typing import NoReturn

import torch
from torch import Tensor

_ELEMENTS_AT_A_TIME = 2**20


def checksums(weight: Tensor) -> Tensor:
    """Returns a number for each row, on the CPU, which changes if any value in the row does."""
    rows = weight.reshape(-1, weight.shape[-1])
    factors = torch.arange(rows.shape[1], device=rows.device) * 5_308_871_522 + 1  # all odd
    sums = [
        # Adding 0 turns -0 into 0, for which an integer has no code.
        (chunk + 0.0).float().contiguous().view(torch.int32).long().mul_(factors).sum(-1)
        for chunk in rows.split(max(1, _ELEMENTS_AT_A_TIME // max(1, rows.shape[1])))
    ]
    return torch.cat(sums).cpu()


def fail(name: str, finding: str, op: str = "export") -> NoReturn:
    raise RuntimeError(
        f"torch_ops.qat.{op}: {name} {finding}, so the folder was left as it was. Please report "
        "this. Meanwhile, qat.bake the model and save that"
    )


def check_rows(name: str, values: Tensor, expected: Tensor) -> None:
    if not torch.equal(checksums(values), expected):
        fail(name, "does not decode to the trained weight")


def check_bytes(name: str, stored: Tensor, expected: Tensor) -> None:
    def as_bytes(tensor: Tensor) -> Tensor:
        return tensor.cpu().contiguous().reshape(-1).view(torch.uint8)

    is_alike = stored.dtype is expected.dtype and stored.shape == expected.shape
    first, second = as_bytes(stored), as_bytes(expected)
    if not any(len(t) % 8 or t.storage_offset() % 8 or t.data_ptr() % 8 for t in (first, second)):
        first, second = first.view(torch.int64), second.view(torch.int64)  # which is faster
    if not (is_alike and torch.equal(first, second)):
        fail(name, "was not written as the model has it")
