"""The arguments of the norms that are not tensors."""

import math
from typing import NamedTuple

from torch import Tensor

from torch_ops._core import compat
from torch_ops._ops.rope import reference as rotation


class Options(NamedTuple):
    """The options of a layer or RMS norm. The native ops take all but the last, in order."""

    dim: int  # the first normalized dimension; a negative one counts from the end
    dims: int  # the number of normalized dimensions
    eps: float
    weight_offset: float
    centered: bool  # False for an RMS norm
    trailing: bool  # True if the caller named no `dim`, and so expects the strides that torch gives

    @property
    def name(self) -> str:
        return "layer_norm" if self.centered else "rms_norm"

    def native(self) -> tuple[object, ...]:
        """Returns the fields that the native ops take."""
        return self[:-1]

    def axes(self, input: Tensor) -> list[int]:
        """Returns the indices of the normalized dimensions."""
        first = self.dim % input.ndim
        return list(range(first, first + self.dims))

    def shape(self, input: Tensor) -> tuple[int, ...]:
        """Returns the sizes of the normalized dimensions."""
        return tuple(input.shape[self.dim :][: self.dims])

    def count_rows(self, input: Tensor) -> int:
        """Returns the product of the sizes of the dimensions that are not normalized."""
        return math.prod((*input.shape[: self.dim], *input.shape[self.dim :][self.dims :]))

    def broadcasts(self, parameter: Tensor | None) -> bool:
        """Tells whether a weight or a bias has more dimensions than the normalized ones."""
        return parameter is not None and len(parameter.shape) > self.dims

    def keeps_format(self, input: Tensor) -> bool:
        """Tells whether results take the input's memory format. Otherwise they are contiguous."""
        # Torch's rms_norm keeps channels-last, and no other format.
        return not self.trailing or (
            not self.centered
            and input.ndim in (4, 5)
            and input.stride(-1) != 1
            and compat.is_channels_last(input)
        )


# These are the numbers of `Activation` in csrc/norm/args.h.
SILU, SIGMOID = 1, 2
ACTIVATIONS = {"silu": SILU, "sigmoid": SIGMOID}


class GateOptions(NamedTuple):
    """The options of a gated RMS norm, in the order in which the native ops take them."""

    dims: int  # the number of trailing dimensions that are normalized
    eps: float
    weight_offset: float
    activation: int
    gate_first: bool

    @property
    def norm(self) -> Options:
        """The options of the same RMS norm without the gate."""
        return Options(-self.dims, self.dims, self.eps, self.weight_offset, False, True)


class RopeOptions(NamedTuple):
    """The options of an RMS norm with RoPE, in the order in which the native ops take them."""

    dims: int  # the number of trailing dimensions that are normalized
    eps: float
    weight_offset: float
    interleaved: bool
    per_pair: bool

    @property
    def norm(self) -> Options:
        """The options of the RMS norm alone. Its result keeps the input's order in memory."""
        return Options(-self.dims, self.dims, self.eps, self.weight_offset, False, False)

    @property
    def rope(self) -> rotation.Options:
        """The options of the rotation alone."""
        return rotation.Options(self.interleaved, self.per_pair, False)
