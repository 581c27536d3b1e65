"""Adds low-rank adapters to a weight, with the very roundings of PEFT's `merge`.

Every weight here has its inputs along the last dimension.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import routing, sharding
from torch_ops._ops.quant import precision


class Adapter(NamedTuple):
    """One adapter. LoRA adds `scaling * b @ a` to a weight, and DoRA then rescales each row."""

    scaling: float
    a: Tensor
    b: Tensor
    gain: Tensor | None = None  # DoRA's factor for each row, which `with_gains` computes
    magnitude: Tensor | None = None  # the norm that DoRA has learned for each row
    dropout: Callable[[Tensor], Tensor] | None = None  # None unless it drops something now

    def detached(self) -> "Adapter":
        """Returns the part that `merged` needs, without gradients."""
        gain = None if self.gain is None else self.gain.detach()
        return Adapter(self.scaling, self.a.detach(), self.b.detach(), gain)

    def on_mesh_of(self, weight: Tensor) -> "Adapter":
        """Makes DTensors of `a` and `b`. A plain one is the same in every process."""
        a, b = sharding.on_mesh_of(self.a, weight), sharding.on_mesh_of(self.b, weight)
        return Adapter(self.scaling, a, b, None, self.magnitude, self.dropout)


def _product_without_autocast(b: Tensor, a: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(a.device.type):
        return b.mm(a)
    with torch.autocast(a.device.type, enabled=False):
        return b.mm(a)


def _delta(scaling: float, a: Tensor, b: Tensor) -> tuple[Tensor, float]:
    """Returns `scaling * b @ a` as a new tensor and a factor that is still to be applied to it."""
    if a.is_cpu and a.itemsize == 2:  # PEFT multiplies these in float32.
        wide = _product_without_autocast(b.float(), a.float()).mul_(scaling)
        return precision.cast(wide, a.dtype), 1
    return _product_without_autocast(b, a), scaling


def _sum(weight: Tensor, delta: Tensor, scaling: float) -> Tensor:
    """Adds in the wider dtype. If a compiler skipped a rounding, it would train other codes."""
    return precision.rounded(weight + precision.product(delta, scaling))


def _row_norms(weight: Tensor, a: Tensor, b: Tensor, scaling: float) -> Tensor:
    with torch.autocast(weight.device.type, enabled=False):
        norms: Tensor = torch.linalg.norm(_sum(weight, *_delta(scaling, a, b)), dim=1)
    return norms


# A compiler would add up the squares in another order. The last bit of a norm would then differ
# from the one that `export` finds, and so would some codes. This op hides the sum from it.
_opaque_row_norms = torch.library.custom_op("torch_ops_qat::row_norms", _row_norms, mutates_args=())
_opaque_row_norms.register_fake(
    lambda weight, a, b, scaling: weight.new_empty(len(weight), dtype=torch.result_type(weight, a))
)


def with_gains(weight: Tensor, adapters: Sequence[Adapter]) -> list[Adapter]:
    """Gives each DoRA adapter its gain, which is its magnitude over the norm of the adapted row.

    As in PEFT, the norm counts as a constant, and leaves the other adapters out.
    """
    is_compiled = torch.compiler.is_compiling() and not routing.is_exporting()
    row_norms = _opaque_row_norms if is_compiled else _row_norms
    found = []
    for adapter in adapters:
        if (magnitude := adapter.magnitude) is not None:
            scaling, a, b = adapter.scaling, adapter.a, adapter.b
            norms = row_norms(weight.detach(), a.detach(), b.detach(), scaling)
            dtype = torch.promote_types(magnitude.dtype, norms.dtype)
            gain = precision.quotient(magnitude.to(dtype), norms.to(dtype))
            adapter = Adapter(scaling, a, b, gain, magnitude, adapter.dropout)
        found.append(adapter)
    return found


def merged(weight: Tensor, adapters: Sequence[Adapter]) -> Tensor:
    """Returns the adapted weight. A DoRA adapter must have been through `with_gains`."""
    for adapter in adapters:
        delta, scaling = _delta(adapter.scaling, adapter.a, adapter.b)
        needs_grad = torch.is_grad_enabled() and (weight.requires_grad or delta.requires_grad)
        if needs_grad or adapter.gain is not None or not routing.runs_eagerly(weight):
            total = _sum(weight, delta, scaling)
            if adapter.gain is not None:
                total = precision.product(total, adapter.gain[:, None])
            weight = precision.cast(total, weight.dtype)
            continue
        # Scaling by a power of two is exact, so the sum can do it, which saves a pass over memory.
        if math.frexp(scaling)[0] != 0.5:
            delta, scaling = delta.mul_(scaling), 1
        weight = torch.add(weight, delta, alpha=scaling, out=torch.empty_like(weight))
    return weight
