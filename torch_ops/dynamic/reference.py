"""The dynamic schemes in torch primitives: their definition, and the path where no kernel serves.

Each step has the dtype that it has in torchao, and so the same rounding. Tensors here have one
group in their last dimension.
"""

import math

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype, reject
from torch_ops.dynamic.spec import OP, Spec
from torch_ops.quant.reference import movement

# The scale rules and the scalings, which csrc/quant/dynamic/scheme.h explains under these numbers.
ASYMMETRIC, SYMMETRIC, ABS_MAX, MIN_MAX, GIVEN = range(5)
RECIPROCAL, DIVIDE = range(2)

_FLOAT8_STAGE = Spec(None, 4, 3, -448, 448, ABS_MAX, DIVIDE, min_range=1e-12)


def _in_groups(input: Tensor, spec: Spec) -> Tensor:
    if spec.per_tensor or input.ndim == 0:
        return input.reshape(1, -1)
    if spec.group_size is None:
        return input.unsqueeze(-2)
    return torch.unflatten(input, -1, (-1, spec.group_size))


def _passing(output: Tensor, x: Tensor, inside: Tensor | None) -> Tensor:
    """`output`, with the gradient of `x` where it is `inside`. A subtraction keeps -0."""
    return output - movement(-(x if inside is None else torch.where(inside, x, 0)))


def _scale_for(span: Tensor, steps: float, spec: Spec) -> Tensor:
    """Divides a range or a largest magnitude by `steps`, within the scheme's bounds."""
    span = span.clamp(min=spec.min_range)
    if spec.max_range != math.inf:  # which a 16-bit dtype may be unable to hold
        span = span.to(compute_dtype(span.dtype)).clamp(max=spec.max_range).to(span.dtype)
    min_scale = torch.finfo(span.dtype).tiny if spec.min_scale is None else spec.min_scale
    return (span / steps).clamp(min=min_scale)


def _qparams(x: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of each group, by the scheme's scale rule."""
    x, steps = x.detach(), float(spec.quant_max - spec.quant_min)
    low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    amax, zero_point = torch.maximum(-low, high).abs(), torch.zeros_like(low)
    if spec.scale_rule == ASYMMETRIC:
        scale = _scale_for(high - low, steps, spec)
        zero_point = (spec.quant_min - (low / scale).round()).nan_to_num(spec.quant_min)
        zero_point = zero_point.clamp(spec.quant_min, spec.quant_max)
    elif spec.scale_rule == SYMMETRIC:
        scale = _scale_for(amax, steps / 2, spec)
    elif spec.scale_rule == ABS_MAX:
        scale = _scale_for(amax, max(-spec.quant_min, spec.quant_max), spec)
    else:
        reject(OP, f"scale_rule {spec.scale_rule} is unknown")
    return scale.to(spec.dtype_of_scales(x)), zero_point.int()


def _to_int(x: Tensor, scale: Tensor, zero_point: Tensor, spec: Spec, learns: bool) -> Tensor:
    real, value, s, z = compute_dtype(x.dtype), x.detach(), scale.detach(), zero_point.detach()
    # Not `reciprocal`, which autocast would widen. It stays finite, so that zeros stay zeros.
    inverse = (torch.ones_like(s) / s).to(real).clamp(max=torch.finfo(real).max)
    unclamped = (value * inverse).to(torch.promote_types(x.dtype, s.dtype)).round() + z
    code = unclamped.clamp(spec.quant_min, spec.quant_max)
    level = code.to(x.dtype) - z.to(x.dtype)
    inside, output = code == unclamped, level * s
    if learns:  # LSQ's gradients. A NaN is neither inside nor clipped.
        clipped, level, s = (unclamped < code) | (unclamped > code), level.to(real), s.to(real)
        by_scale = torch.where(inside, level - value / s, torch.where(clipped, level, 0))
        by_zero_point = torch.where(clipped, s * movement(zero_point.to(real)), 0)
        output = output + by_scale * movement(scale.to(real)) - by_zero_point
    return _passing(output.to(x.dtype), x, inside)


def _to_min_max(input: Tensor, spec: Spec) -> Tensor:
    x = input.to(compute_dtype(input.dtype))
    span = x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)
    x = torch.where(span.isfinite(), x, x.detach())  # a group that gives NaN gets no gradient
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (high - low).clamp(min=spec.min_range) / (spec.quant_max - spec.quant_min)
    level, middle = (x - low) / scale, (spec.quant_max - spec.quant_min + 1) / 2
    code = level.detach().round() + movement(level)
    return ((code - middle) * scale + (low + scale * middle)).to(input.dtype)


def _to_float(x: Tensor, spec: Spec) -> Tensor:
    real, largest, bits = compute_dtype(x.dtype), spec.quant_max, spec.mantissa_bits
    scale, smallest = _qparams(x, spec)[0].to(real), 2.0 ** (2 - 2 ** (spec.exponent_bits - 1))
    unclamped = x.detach().to(real) / torch.where(scale == 0, 1, scale)
    clamped = unclamped.clamp(-largest, largest)
    # Not a cast, which TorchScript and some devices lack. A logarithm that is rounded across a
    # power of two does no harm: both spacings take the value to that power.
    spacing = (clamped.abs().clamp(min=smallest).log2().floor() - bits).exp2()
    output = ((clamped / spacing).round() * spacing * scale).to(x.dtype)
    return _passing(output, x, None if spec.passes_every_gradient() else clamped == unclamped)


def find_qparams(input: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of each group, for an integer format."""
    scale, zero_point = _qparams(_in_groups(input, spec), spec)
    return scale.squeeze(-1), zero_point.squeeze(-1)


def fake_quantize(
    input: Tensor, spec: Spec, scale: Tensor | None = None, zero_point: Tensor | None = None
) -> Tensor:
    """A `scale` and a `zero_point` that are given have the shape that `find_qparams` gives them."""
    if input.numel() == 0:
        return input.clone()
    x = _in_groups(fake_quantize(input, _FLOAT8_STAGE) if spec.after_float8 else input, spec)
    if spec.scale_rule == MIN_MAX:
        output = _to_min_max(x, spec)
    elif spec.exponent_bits > 0:
        output = _to_float(x, spec)
    elif scale is None or zero_point is None:
        output = _to_int(x, *_qparams(x, spec), spec, False)
    else:
        output = _to_int(x, scale.unsqueeze(-1), zero_point.unsqueeze(-1), spec, True)
    return output.reshape(input.shape)
