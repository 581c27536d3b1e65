"""Finds tensors that share memory. Moving one of them into a buffer would end that sharing."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy


class _Place(NamedTuple):
    """The range of addresses that a tensor spans."""

    space: str  # Addresses can be compared only within one address space.
    start: int
    end: int


def _has_own_memory(tensor: Tensor) -> bool:
    if is_lazy(tensor) or type(tensor.data) is not Tensor:
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


def _place(tensor: Tensor) -> _Place:
    """Returns the bytes that `tensor` spans. If its memory is hidden, it overlaps only itself."""
    if not _has_own_memory(tensor):
        return _Place(f"tensor {id(tensor)}", 0, 1)
    storage = tensor.untyped_storage()
    # Two storages may cover the same memory, so real addresses are compared. A storage without an
    # address, such as a meta tensor's, is an address space of its own.
    space = str(tensor.device) if storage.data_ptr() else f"storage {id(storage)}"
    start = storage.data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return _Place(space, start, start + (last + 1) * tensor.itemsize)


def _offsets(tensor: Tensor) -> Tensor:
    """Returns each element's distance in bytes from the first element, in ascending order."""
    offsets = torch.zeros((), dtype=torch.int64, device="cpu")
    for size, step in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + torch.arange(size, device="cpu") * (step * tensor.itemsize)
    return offsets.flatten().sort().values


def overlaps_itself(tensor: Tensor) -> bool:
    """Returns whether two elements of `tensor` have the same address, as after `expand`."""
    if not _has_own_memory(tensor) or tensor.is_contiguous():
        return False
    return bool((_offsets(tensor).diff() == 0).any())


def _share_a_byte(first: Tensor, second: Tensor, distance: int) -> bool:
    """Returns whether two tensors whose spans overlap really have a byte in common.

    `second` starts `distance` bytes after the start of `first`, and before its end.
    """
    if first.is_contiguous():
        return True
    starts, others = _offsets(first), _offsets(second) + distance
    begun = torch.searchsorted(others, starts + first.itemsize)
    ended = torch.searchsorted(others + second.itemsize, starts, right=True)
    return bool((begun > ended).any())


def overlapping_pairs(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, str]]:
    """Yields the names of each two tensors that have a byte in common.

    Tensors that merely interleave, such as different columns of one matrix, do not count.
    """
    places = {name: _place(tensor) for name, tensor in tensors.items()}
    unfinished: list[str] = []
    for name in sorted(places, key=lambda name: places[name][:2]):
        space, start, _ = places[name]
        unfinished = [n for n in unfinished if places[n].space == space and places[n].end > start]
        for earlier in unfinished:
            one, other = tensors[earlier], tensors[name]
            if one is other or _share_a_byte(one, other, start - places[earlier].start):
                yield earlier, name
        unfinished.append(name)
