"""Fake quantization in torch primitives: the definition, and the path where no kernel serves."""

import torch
from torch import Tensor

from torch_ops._checks import compute_dtype


def _beside(x: Tensor, parameter: Tensor | float, axis: int | None) -> Tensor:
    """`parameter` in the dtype of `x`, shaped to broadcast against it."""
    if not isinstance(parameter, Tensor):
        return torch.full((), parameter, dtype=x.dtype, device=x.device)
    shape = () if axis is None else (x.shape[axis],) + (1,) * (x.ndim - axis - 1)
    return parameter.detach().to(x.dtype).reshape(shape)


def fake_quantize(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    axis: int | None,
    quant_min: int,
    quant_max: int,
) -> Tensor:
    """Per tensor if `axis` is None. The gradient passes where nothing is clipped."""
    x = input.detach().to(compute_dtype(input.dtype))
    s, z = _beside(x, scale, axis), _beside(x, zero_point, axis)
    if axis is not None and isinstance(zero_point, Tensor) and zero_point.is_floating_point():
        # A fused multiply-add: float64 holds the product of two float32 exactly.
        q = (x.double() * s.reciprocal().double() + z.double()).to(x.dtype).round()
        if x.is_cpu:  # where torch also takes the last step in float64
            s, z = s.double(), z.double()
    else:
        z = z.round()
        q = (x * s.reciprocal()).round() + z
    clamped = q.clamp(quant_min, quant_max)
    output = ((clamped.to(z.dtype) - z) * s).to(x.dtype).to(input.dtype)
    passing = torch.where(clamped == q, input, 0)
    return output + (passing - passing.detach())
