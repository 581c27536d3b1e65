"""Defines RoPE in plain torch operations, which also run wherever no kernel can.

A head is the last dimension of the input, and the tables are `cos` and `sin`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype


class Options(NamedTuple):
    """The options of RoPE, in the order in which the native op takes them."""

    interleaved: bool  # whether a pair is two neighbours, and not one element from each half
    per_pair: bool  # whether the tables have one entry for each pair, and not for each element
    transposed: bool = False  # whether to apply the transposed map, as the backward pass does

    def rotated_width(self, table: Tensor) -> int:
        """Returns how many elements of each head are rotated."""
        return table.size(-1) * (2 if self.per_pair else 1)

    def for_backward(self) -> "Options":
        return Options(self.interleaved, self.per_pair, not self.transposed)


def _split(x: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Returns the first and the second members of the pairs."""
    if options.interleaved:
        return x[..., 0::2], x[..., 1::2]
    first, second = x.chunk(2, -1)
    return first, second


def _join(first: Tensor, second: Tensor, options: Options) -> Tensor:
    """Undoes `_split`."""
    if options.interleaved:
        return torch.stack((first, second), -1).reshape(*first.shape[:-1], 2 * first.size(-1))
    return torch.cat((first, second), -1)


def _quarter_turn(x: Tensor, options: Options) -> Tensor:
    """Maps each pair (a, b) to (-b, a)."""
    first, second = _split(x, options)
    return _join(-second, first, options)


def _rotated_part(x: Tensor, table: Tensor, options: Options) -> Tensor:
    width = options.rotated_width(table)
    part = x if width == x.size(-1) else x[..., :width]
    return part.to(compute_dtype(x.dtype))


def rope(
    input: Tensor, cos: Tensor, sin: Tensor, options: Options, out_dtype: torch.dtype
) -> Tensor:
    """Rotates the start of each head, and passes the rest of it unchanged."""
    x = _rotated_part(input, cos, options)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    if options.per_pair:
        cos, sin = _join(cos, cos, options), _join(sin, sin, options)
    if options.transposed:
        output = x * cos - _quarter_turn(x * sin, options)
    else:
        output = x * cos + _quarter_turn(x, options) * sin
    output, width = output.to(out_dtype), x.size(-1)
    if width == input.size(-1):
        return output
    whole = input.to(out_dtype)
    output = torch.cat((output, whole[..., width:]), -1)
    if input.is_nested or input.is_contiguous():
        return output
    # The result of `cat` is contiguous. That of `where` is ordered in memory as its operands are,
    # and the earlier ones count most.
    return torch.where(torch.arange(input.size(-1), device=input.device) >= width, whole, output)


def table_grads(
    grad_output: Tensor, input: Tensor, table: Tensor, options: Options
) -> dict[str, Tensor]:
    """Returns the gradients of "cos" and "sin" in the compute dtype. `table` gives their shape."""
    grad, x = _rotated_part(grad_output, table, options), _rotated_part(input, table, options)
    if options.transposed:
        grad, x = x, grad

    def summed(terms: Tensor) -> Tensor:
        if options.per_pair:
            first, second = _split(terms, options)
            terms = first + second
        return terms.sum_to_size(table.shape)

    return {"cos": summed(grad * x), "sin": summed(grad * _quarter_turn(x, options))}
