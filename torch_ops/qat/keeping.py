"""Keeps rounded weights for a span of time, such as one call of `generate`.

A span belongs to one thread. It serves only eager calls that need no gradient, and it checks before
each use of a copy that nothing has changed which the copy was made from.
"""

import threading
from typing import Protocol

import torch
from torch import Tensor, get_autocast_dtype, is_autocast_enabled, is_grad_enabled
from torch.compiler import is_compiling
from torch.cuda import is_current_stream_capturing
from torch.nn import Module, Parameter
from torch.utils.hooks import RemovableHandle

from torch_ops._core import routing
from torch_ops.qat.basis import Basis
from torch_ops.qat.modules import memory
from torch_ops.qat.quantizers import Tensors

# A layer keeps nothing at its first call if that has an input of more elements than this. A long
# prompt sets the peak of the memory, and takes longer than rounding does.
_LARGE_INPUT = 2**21
# The memory is measured again after this many uses of a copy. Any other call of a layer counts as
# many uses, since it may belong to the first pass, in which a static cache is allocated.
_USES_BETWEEN_CHECKS, _USES_OF_A_MISS = 512, 32


class Holder(Protocol):
    """A prepared layer, or PEFT's wrapper of one."""

    def add_to(self, basis: Basis) -> None:
        """Adds all that the rounded weights depend on."""

    def tensors_to_keep(self) -> Tensors:
        """Rounds the weights."""


def _row_sums(parameter: Tensor) -> Tensor:
    """Adds up the bits of each row. Unlike a version counter, this shows writes through `.data`."""
    rows = parameter.detach().contiguous()
    starts = rows.shape[-1] * rows.itemsize, rows.storage_offset() * rows.itemsize, rows.data_ptr()
    words = torch.int16 if any(start % 8 for start in starts) else torch.int64
    return rows.view(-1).view(words).view(rows.shape[:-1].numel(), -1).sum(-1)


class _Copy:
    __slots__ = "basis", "cast", "device", "device_type", "size", "sums", "tensors"

    def __init__(self, tensors: Tensors, basis: Basis, is_watched: bool) -> None:
        self.tensors, self.basis = tensors, basis
        self.size = sum(tensor.nbytes for tensor in tensors.values())
        self.device = basis.parameters[0].device
        self.device_type = kind = self.device.type
        self.cast = get_autocast_dtype(kind) if is_autocast_enabled(kind) else None
        self.sums = [*map(_row_sums, basis.parameters)] if is_watched else []


class Span:
    """The copies of a model's weights.

    On each device they take no more memory than they leave available. A span `is_watched` if code
    runs during it that may write to a weight in any way. It is then paused between the passes of
    the model, and `resume` compares checksums of the weights.
    """

    def __init__(self, model: Module, is_watched: bool) -> None:
        self.is_watched = self.is_paused = is_watched
        self.has_kept = False
        self.hooks: list[RemovableHandle] = []  # those that pause and resume it
        # Holding the parameters keeps their `id`s from being used again.
        self._held = [p for p in model.parameters() if type(p) is Parameter]
        self._residents = {id(p): p.data_ptr() for p in self._held if p.data_ptr()}
        self._copies: dict[Holder, _Copy] = {}
        self._called: set[Holder] = set()
        self._unstable: set[Holder] = set()
        # For each device, the bytes that may be kept before it is measured again.
        self._allowances: dict[torch.device, int] = {}
        self._full: set[torch.device] = set()
        self._countdown = _USES_BETWEEN_CHECKS

    def close(self) -> None:
        """Drops all copies, and keeps no more."""
        self._copies, self._residents, self._held = {}, {}, []
        while self.hooks:
            self.hooks.pop().remove()

    def resume(self) -> None:
        # FSDP may have freed the memory of a parameter that was gathered as the span began.
        self._copies = {holder: copy for holder, copy in self._copies.items() if copy.basis.holds()}
        expected = [sums for copy in self._copies.values() for sums in copy.sums]
        if expected:
            copies, device = self._copies.values(), expected[0].device
            found = [_row_sums(p) for copy in copies for p in copy.basis.parameters]
            sides = (torch.cat([sums.to(device) for sums in side]) for side in (found, expected))
            if not torch.equal(*sides):
                self._copies.clear()
        self.is_paused = False

    def _fit(self, device: torch.device) -> None:
        """Drops copies until the others fit the memory that is available now."""
        holders = [holder for holder, copy in self._copies.items() if copy.device == device]
        if holders:
            room = memory.available(device) - sum(self._copies[each].size for each in holders)
            self._allowances[device] = room // 4
            while holders and room < 0:
                self._full.add(device)
                room += 2 * self._copies.pop(holders.pop()).size

    def tensors_of(self, holder: Holder, x: Tensor) -> Tensors | None:
        """Returns the holder's rounded weights, or None if it has to round them itself for `x`."""
        if x.is_cuda and is_current_stream_capturing():  # The graph outlives the span.
            return None
        self._countdown -= 1
        if self._countdown < 0:
            self._countdown = _USES_BETWEEN_CHECKS
            for device in self._allowances:
                self._fit(device)
        copy = self._copies.get(holder)
        if copy is not None and copy.basis.holds():
            kind = copy.device_type
            if copy.cast is (get_autocast_dtype(kind) if is_autocast_enabled(kind) else None):
                return copy.tensors
        del copy
        self._copies.pop(holder, None)
        self._countdown -= _USES_OF_A_MISS
        is_first = holder not in self._called
        self._called.add(holder)
        if holder in self._unstable or (is_first and x.numel() > _LARGE_INPUT):
            return None
        return self._keep(holder, x)

    def _keep(self, holder: Holder, x: Tensor) -> Tensors | None:
        if x.device in self._full or not routing.runs_eagerly(x):
            return None
        holder.add_to(basis := Basis(self._residents))
        if not basis.is_stable or basis.parameters[0].device != x.device:
            self._unstable.add(holder)
            return None
        try:
            copy = _Copy(holder.tensors_to_keep(), basis, self.is_watched)
        except torch.OutOfMemoryError:
            self.close()
            return None
        basis.read_versions()  # only now, since PEFT counts a change as it adapts experts
        self._copies[holder], self.has_kept = copy, True
        self._allowances[x.device] = self._allowances.get(x.device, 0) - copy.size
        if self._allowances[x.device] < 0:
            self._fit(x.device)
        return copy.tensors


class _Thread(threading.local):
    span: Span | None = None


thread = _Thread()


def tensors_of(holder: Holder, x: Tensor) -> Tensors | None:
    """Returns the rounded weights that this thread keeps for `holder`, if it may keep them."""
    if is_compiling() or (span := thread.span) is None or span.is_paused or is_grad_enabled():
        return None
    return span.tensors_of(holder, x)
