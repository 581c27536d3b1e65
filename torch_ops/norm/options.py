"""What a norm computes, apart from its tensors."""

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
