"""What a norm computes, apart from its tensors."""

import math
from typing import NamedTuple

from torch import Tensor

from torch_ops._core import compat


class Options(NamedTuple):
    """The fields that the native ops take come first, in their order."""

    dim: int  # the first normalized dimension; a negative one counts from the end
    dims: int  # how many are normalized
    eps: float
    weight_offset: float
    centered: bool  # False for an RMS norm
    trailing: bool  # the caller named no `dim`, and so expects the strides that torch gives

    @property
    def name(self) -> str:
        return "layer_norm" if self.centered else "rms_norm"

    def axes(self, input: Tensor) -> list[int]:
        first = self.dim % input.ndim
        return list(range(first, first + self.dims))

    def shape(self, input: Tensor) -> tuple[int, ...]:
        return tuple(input.shape[self.dim :][: self.dims])

    def count_rows(self, input: Tensor) -> int:
        return math.prod((*input.shape[: self.dim], *input.shape[self.dim :][self.dims :]))

    def broadcasts(self, parameter: Tensor | None) -> bool:
        """Whether a weight or a bias has dimensions for the rows too."""
        return parameter is not None and len(parameter.shape) > self.dims

    def keeps_format(self, input: Tensor) -> bool:
        """Whether results take the input's memory format. Otherwise they are contiguous."""
        # Torch's rms_norm keeps channels-last, and no other format.
        return not self.trailing or (
            not self.centered
            and input.ndim in (4, 5)
            and input.stride(-1) != 1
            and compat.is_channels_last(input)
        )


SCHEMA = "int dim, int dims, float eps, float weight_offset, bool centered, bool trailing"

# `Activation` in csrc/norm/args.h.
SILU, SIGMOID = 1, 2
ACTIVATIONS = {"silu": SILU, "sigmoid": SIGMOID}


class GateOptions(NamedTuple):
    """Of a gated RMS norm over the last `dims` dimensions, in the order of the native ops."""

    dims: int
    eps: float
    weight_offset: float
    activation: int
    gate_first: bool

    @property
    def norm(self) -> Options:
        return Options(-self.dims, self.dims, self.eps, self.weight_offset, False, True)


GATE_SCHEMA = "int dims, float eps, float weight_offset, int activation, bool gate_first"
