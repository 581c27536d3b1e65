"""A tensor's dtype, sizes and strides, without its data."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torch_ops._core import checks

Numbers = tuple[int | None, ...]

_OP = "TensorShape"
_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def dense_strides(sizes: Sequence[int | None], channels_last: bool = False) -> Numbers:
    """Returns the strides of a dense tensor: row-major, or with dimension 1 innermost.

    A stride that depends on an unknown size is None.
    """
    inner_first = list(reversed(range(len(sizes))))
    if channels_last and len(sizes) > 1:
        inner_first.insert(0, inner_first.pop(-2))
    strides: list[int | None] = [None] * len(sizes)
    covered = 1
    for dim in inner_first:
        strides[dim], size = covered, sizes[dim]
        if size is None:
            break
        covered *= max(size, 1)
    return tuple(strides)


def _checked(name: str, numbers: Iterable[int | None]) -> Numbers:
    if not isinstance(numbers, Iterable):
        checks.reject_type(_OP, name, "a sequence", numbers)
    listed = tuple(numbers)
    for number in listed:
        if number is not None and not checks.is_integer(number):
            checks.reject_type(_OP, f"each of {name}", "an integer or None", number)
        if number is not None and number < 0:
            raise ValueError(f"torch_ops.{_OP}: {name} must not be negative, got {listed}")
    return tuple(None if number is None else int(number) for number in listed)


@dataclasses.dataclass(frozen=True, init=False)
class TensorShape:
    """An immutable description of a tensor: its dtype, sizes and strides, without its data.

    Args:
        dtype: The dtype of the elements.
        sizes: The size of each dimension. None stands for an unknown size.
        strides: The stride of each dimension, in elements. None stands for an unknown stride. The
            default is row-major.

    Example:
        >>> batch = torch_ops.TensorShape(torch.float16, (None, 3, 32))
        >>> batch.strides, batch.numel()
        ((96, 32, 1), None)
    """

    __module__ = "torch_ops"  # Pickles then name the class by its public path.

    dtype: torch.dtype
    sizes: Numbers
    strides: Numbers

    def __init__(
        self,
        dtype: torch.dtype,
        sizes: Iterable[int | None],
        strides: Iterable[int | None] | None = None,
    ) -> None:
        if not isinstance(dtype, torch.dtype):
            checks.reject_type(_OP, "dtype", "a torch.dtype", dtype)
        sizes = _checked("sizes", sizes)
        strides = dense_strides(sizes) if strides is None else _checked("strides", strides)
        if len(strides) != len(sizes):
            raise ValueError(
                f"torch_ops.{_OP}: strides {strides} must be as many as the sizes {sizes}"
            )
        vars(self).update(dtype=dtype, sizes=sizes, strides=strides)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "TensorShape":
        """Returns the dtype, the sizes and the strides of `tensor`.

        Args:
            tensor: A strided tensor. A symbolic size or stride becomes None.
        """
        checks.check_tensor(_OP, "tensor", tensor)
        if tensor.layout != torch.strided or tensor.is_nested:
            raise ValueError(f"torch_ops.{_OP}: tensor is sparse or nested, and has no strides")
        sizes, strides = (
            [number if isinstance(number, int) else None for number in numbers]
            for numbers in (tensor.shape, tensor.stride())
        )
        return cls(tensor.dtype, sizes, strides)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.sizes)

    def numel(self) -> int | None:
        """Returns the number of elements, or None if it is unknown."""
        known = [size for size in self.sizes if size is not None]
        return math.prod(known) if len(known) == self.ndim or 0 in known else None

    @property
    def nbytes(self) -> int | None:
        """The number of elements times the size of one, as in torch, or None if it is unknown."""
        count = self.numel()
        return None if count is None else count * self.dtype.itemsize

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """Returns whether the strides are those that `memory_format` gives to these sizes.

        An unknown stride counts as right where it depends on an unknown size.

        Args:
            memory_format: Torch's contiguous format, or one of its two channels-last formats.
        """
        if memory_format == torch.contiguous_format:
            return self._is_dense(False)
        if memory_format not in _CHANNELS_LAST_RANKS:
            raise ValueError(f"torch_ops.{_OP}: memory_format {memory_format} names no layout")
        return self.ndim == _CHANNELS_LAST_RANKS[memory_format] and self._is_dense(True)

    def _is_dense(self, channels_last: bool) -> bool:
        dims = zip(self.sizes, self.strides, dense_strides(self.sizes, channels_last), strict=True)
        return 0 in self.sizes or all(size == 1 or stride == dense for size, stride, dense in dims)
