"""Decodes a weight a few rows at a time, which is several times faster on the CPU.

The temporary tensors of a piece stay in the cache, and the next piece reuses their memory. Those of
a whole weight would each be fetched from the operating system, page by page.
"""

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic import codes
from torch_ops._ops.quant.dynamic.spec import Spec

_ELEMENTS = 2**21  # in a piece, which is still enough for many threads


def rows_of(weight: Tensor, multiple: int = 1) -> list[slice]:
    """Cuts the rows of a matrix, or of each one in a stack, into runs of some `multiple` rows."""
    height = weight.shape[-2]
    step = multiple * max(1, _ELEMENTS * height // max(1, weight.numel() * multiple))
    return [slice(start, start + step) for start in range(0, height, step)]


def _part_for(part: Tensor | None, rows: slice, tile_rows: int) -> Tensor | None:
    if part is None or part.ndim < 2 or part.shape[-2] == 1:  # All rows share it.
        return part
    return part[..., rows.start // tile_rows : rows.stop // tile_rows, :]


def decode(parts: dict[str, Tensor], spec: Spec, dtype: torch.dtype) -> Tensor:
    """Gives the result of `codes.decode`, for a matrix or a stack of them."""
    stored, tile_rows = parts["codes"], spec.tile_rows or 1
    shape = (*stored.shape[:-1], stored.shape[-1] * (1 + spec.packs_codes()))
    values = stored.new_empty(shape, dtype=dtype)
    # Looking up a byte is faster than converting it. One int64 holds the levels of two nibbles.
    every_byte = torch.arange(256, dtype=torch.uint8, device=stored.device).view(stored.dtype)
    table = codes.levels_of(every_byte, spec, torch.float32)
    table = table.view(torch.int64) if spec.packs_codes() else table
    indices, found = stored.new_empty(0, dtype=torch.int64), table.new_empty(0)
    for rows in rows_of(values, tile_rows):
        levels = stored[..., rows, :]
        if spec.packs_codes() or spec.exponent_bits:
            indices.resize_(levels.shape).copy_(levels.view(torch.uint8))
            torch.gather(table, 0, indices.view(-1), out=found.resize_(levels.numel()))
            levels = found.view(torch.float32).view(values[..., rows, :].shape)
        names = "scales", "zero_points", "global_scale"
        scale, *optional = (_part_for(parts.get(name), rows, tile_rows) for name in names)
        assert scale is not None
        values[..., rows, :] = codes.scaled(levels, scale, optional[0], optional[1], spec, dtype)
    return values
