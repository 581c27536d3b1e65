"""Packs codes of 2 to 8 bits into words of 32 bits, as one stream that starts at the lowest bit."""

import torch
from torch import Tensor
from torch.nn.functional import pad

# Eight codes, one in each byte of an int64, close ranks in three steps. In each step, the lanes of
# this many bits pair up.
_LANES = 8, 16, 32


def _low_halves(lane: int, bits: int) -> int:
    """Returns a mask of the bits that codes fill in the lower lane of each pair."""
    return sum((2 ** (bits * lane // 8) - 1) << start for start in range(0, 64, 2 * lane))


def _padded(rows: Tensor, multiple: int) -> Tensor:
    missing = -rows.shape[-1] % multiple
    return pad(rows, (0, missing)) if missing else rows


def _bytes_as(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterprets each row. `view` alone would refuse the odd strides of a single row."""
    return rows.contiguous().view(-1).view(dtype).view(*rows.shape[:-1], -1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Turns rows of uint8 codes below `2 ** bits` into rows of int32, padded with zeros."""
    count = -(-codes.shape[-1] * bits // 32)
    stream = _padded(codes, 4 if bits == 8 else 32)
    if bits < 8:
        eights = _bytes_as(stream, torch.int64)
        for lane in _LANES:
            mask = _low_halves(lane, bits)
            eights = (eights & mask) | (((eights >> lane) & mask) << (bits * lane // 8))
        stream = _bytes_as(eights, torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    return _bytes_as(stream, torch.int32)[..., :count].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Undoes `pack`, and returns the first `count` codes of each row."""
    stream = _bytes_as(words, torch.uint8)
    if bits < 8:
        spread = _padded(_padded(stream, bits).unflatten(-1, (-1, bits)), 8).flatten(-2)
        eights = _bytes_as(spread, torch.int64)
        for lane in reversed(_LANES):
            mask = _low_halves(lane, bits)
            eights = (eights & mask) | (((eights >> (bits * lane // 8)) & mask) << lane)
        stream = _bytes_as(eights, torch.uint8)
    return stream[..., :count]
