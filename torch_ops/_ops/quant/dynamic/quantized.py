"""The result of `quantize`. Pickles name it by this path."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic import codes
from torch_ops._ops.quant.dynamic.scheme import Scheme, spec_of


def moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    """What goes by the whole tensor may have no dimension to move."""
    if source == destination or tensor.ndim == 0:
        return tensor
    # The tracing ONNX exporter gets negative dimensions wrong here.
    return tensor.movedim(source % tensor.ndim, destination % tensor.ndim)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor's codes and scales. Their dimensions are in the order of that tensor's.

    Attributes:
        codes: One for each element. Two of 4 bits share a byte along `dim`, the even one in
            the low nibble.
        scales: One for each group.
        zero_points: Likewise, or None for a symmetric scheme.
        global_scale: NVFP4's scale for the whole tensor, or None.
        scheme: What `quantize` was called with.
        dim: The dimension that groups run along, counted from the end.
        dtype: That of the input.
    """

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    global_scale: Tensor | None
    scheme: Scheme
    dim: int
    dtype: torch.dtype

    def dequantize(self) -> Tensor:
        """The values that `dynamic_fake_quantize` gives, bit for bit."""
        dim = self.dim
        zero_points, global_scale = (
            None if t is None else moved(t, dim, -1) for t in (self.zero_points, self.global_scale)
        )
        parts = moved(self.codes, dim, -1), moved(self.scales, dim, -1), zero_points, global_scale
        return moved(codes.decode(*parts, spec_of(self.scheme), self.dtype), -1, dim)
