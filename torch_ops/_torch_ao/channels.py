"""Sizes the buffers of a per-channel quantizer, which its first batch determines."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from torch_ops._core import routing
from torch_ops._core.checks import reject
from torch_ops._core.registration import define_copy
from torch_ops._ops.quant.static import checks

if TYPE_CHECKING:
    from torch.ao.quantization import MinMaxObserver

# Memory that one of Inductor's CUDA graphs allocates is overwritten in the next step. The tag makes
# Inductor run this copy outside its CUDA graphs, so that the result can be kept as a buffer.
_copy_outside_cuda_graphs = define_copy("_keep", torch.Tag.cudagraph_unsafe)


class _Quantizer(Protocol):
    is_per_channel: bool
    ch_axis: int


def channel_axis(quantizer: _Quantizer, input: Tensor) -> int | None:
    """Returns `ch_axis` as a non-negative dimension of the input, or None if it is per tensor."""
    if not quantizer.is_per_channel:
        return None
    return checks.resolve_axis(input, quantizer.ch_axis, "ch_axis")


def is_sized(observer: MinMaxObserver) -> bool:
    """Returns whether the observer has a range. A per-channel one has none before it has run."""
    return hasattr(observer, "min_val") and observer.min_val.numel() > 0


def size_observer(observer: MinMaxObserver, input: Tensor, axis: int) -> None:
    """Gives a per-channel observer an empty range for each channel, unless it has its ranges."""
    if observer.min_val.numel() > 0:
        return
    if routing.is_replayed(input):  # the graph would reset the ranges each time that it runs
        reject(
            checks.OP,
            "a per-channel module must see one batch before it is exported, traced or captured in "
            "a CUDA graph: warm it up first",
        )
    resize_buffers(observer, input.shape[axis], min_val=torch.inf, max_val=-torch.inf)


@routing.unwatched
def resize_buffers(module: torch.nn.Module, size: int, **values: float) -> None:
    """Resizes each buffer that a keyword names to `size`, and fills it with the keyword's value."""
    for name, value in values.items():
        buffer = getattr(module, name)
        if torch.compiler.is_compiling():
            setattr(module, name, _copy_outside_cuda_graphs(buffer.new_full((size,), value)))
        else:
            # A new tensor that was made in inference mode could not be used for training later.
            buffer.resize_(size).fill_(value)
