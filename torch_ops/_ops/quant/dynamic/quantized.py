"""The result of `torch_ops.quantize`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ops._ops.quant.dynamic import codes
from torch_ops._ops.quant.dynamic.scheme import Scheme, spec_of


def moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    """Moves a dimension like `movedim`, but leaves a scalar, such as a per-tensor scale, alone."""
    if source == destination or tensor.ndim == 0:
        return tensor
    # The TorchScript-based ONNX exporter mistranslates negative dimensions in `movedim`.
    return tensor.movedim(source % tensor.ndim, destination % tensor.ndim)


@dataclass(frozen=True, eq=False)
class Quantized:
    """The codes and scales of a tensor, as `torch_ops.quantize` returns them.

    The tensors keep the input's order of dimensions. A scale for the whole tensor has no
    dimensions, unless `amax` had some.

    Attributes:
        codes: One code for each element. Codes of 4 bits are packed two to a byte along `dim`, with
            the even element in the low nibble.
        scales: One scale for each group.
        zero_points: One zero point for each group, or None for a symmetric scheme.
        global_scale: NVFP4's scale for the whole tensor, or None for any other scheme.
        scheme: The scheme that `quantize` was called with.
        dim: The dimension that groups run along, as a negative number.
        dtype: The dtype of the input.

    Example:
        >>> stored = torch_ops.quantize(torch.randn(8, 64), torch_ops.schemes.NVFP4())
        >>> stored.codes.shape, stored.scales.shape, stored.global_scale.shape
        (torch.Size([8, 32]), torch.Size([8, 4]), torch.Size([]))
        >>> stored.dequantize().shape
        torch.Size([8, 64])
    """

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None
    global_scale: Tensor | None
    scheme: Scheme
    dim: int
    dtype: torch.dtype

    def dequantize(self) -> Tensor:
        """Returns the values that the codes stand for, as `dynamic_fake_quantize` gives them."""
        dim = self.dim
        zero_points, global_scale = (
            None if t is None else moved(t, dim, -1) for t in (self.zero_points, self.global_scale)
        )
        parts = moved(self.codes, dim, -1), moved(self.scales, dim, -1), zero_points, global_scale
        return moved(codes.decode(*parts, spec_of(self.scheme), self.dtype), -1, dim)
