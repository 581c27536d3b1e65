"""Adds low-rank adapters to a weight, with the very roundings of PEFT's `merge`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import routing
from torch_ops._ops.quant import precision


class Adapter(NamedTuple):
    """One LoRA adapter, which adds `scaling * b @ a` to a weight."""

    scaling: float
    a: Tensor
    b: Tensor

    def detached(self) -> "Adapter":
        return Adapter(self.scaling, self.a.detach(), self.b.detach())


def _product_without_autocast(b: Tensor, a: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(a.device.type):
        return b.mm(a)
    with torch.autocast(a.device.type, enabled=False):
        return b.mm(a)


def merged(weight: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    for scaling, a, b in adapters:
        if a.is_cpu and a.itemsize == 2:  # PEFT multiplies these in float32.
            wide = _product_without_autocast(b.float(), a.float()).mul_(scaling)
            delta, scaling = precision.cast(wide, a.dtype), 1
        else:
            delta = _product_without_autocast(b, a)
        needs_grad = torch.is_grad_enabled() and (weight.requires_grad or delta.requires_grad)
        if needs_grad or not routing.runs_eagerly(weight):
            # If a compiler skipped a rounding here, the codes would differ from the exported ones.
            total = precision.rounded(weight + precision.product(delta, scaling))
            weight = precision.cast(total, weight.dtype)
            continue
        # Scaling by a power of two is exact, so the sum can do it, which saves a pass over memory.
        if math.frexp(scaling)[0] != 0.5:
            delta, scaling = delta.mul_(scaling), 1
        weight = torch.add(weight, delta, alpha=scaling, out=torch.empty_like(weight))
    return weight
