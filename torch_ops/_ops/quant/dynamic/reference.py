"""The dynamic schemes in torch primitives: their definition, and the path where no kernel serves.

Each step has the dtype that it has in the library that defines the scheme, and so the same
rounding, which `quant.precision` keeps under a compiler. An `x` has one group in its last
dimension.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import scales
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scales import QParams
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.precision import cast, product, quotient, rounded
from torch_ops._ops.quant.static.reference import movement

FLOAT8_STAGE = Spec(None, 4, 3, -448, 448, rules.ABS_MAX, rules.DIVIDE, min_range=1e-12)


def in_groups(input: Tensor, spec: Spec) -> Tensor:
    """It has the shape of the scales, and then the members. Zeros fill ragged tiles."""
    if spec.group_size is None or input.ndim == 0:
        return input.unsqueeze(-2) if input.ndim else input.reshape(1)
    if spec.tile_rows is None:
        return torch.unflatten(input, -1, (-1, spec.group_size))
    *outer, down, across = spec.shape_of_scales(input)
    rows, columns = _tile_of(input, spec)
    padded = pad(input, (0, across * columns - input.shape[-1], 0, down * rows - input.shape[-2]))
    tiles = padded.reshape(*outer, down, rows, across, columns).transpose(-3, -2)
    return tiles.reshape(*outer, down, across, rows * columns)


def out_of_groups(x: Tensor, input: Tensor, spec: Spec) -> Tensor:
    if spec.tile_rows is None:
        return x.reshape(input.shape)
    *outer, down, across = x.shape[:-1]
    rows, columns = _tile_of(input, spec)
    tiles = x.reshape(*outer, down, across, rows, columns).transpose(-3, -2)
    padded = tiles.reshape(*outer, down * rows, across * columns)
    return padded[..., : input.shape[-2], : input.shape[-1]].contiguous()


def _tile_of(input: Tensor, spec: Spec) -> tuple[int, int]:
    return min(spec.tile_rows or 1, input.shape[-2]), min(spec.group_size or 1, input.shape[-1])


def find_qparams(x: Tensor, spec: Spec, amax: Tensor | None = None) -> QParams:
    """They broadcast against `x`."""
    return scales.find(x, spec, None if amax is None else amax.unsqueeze(-1))


def _passing(output: Tensor, x: Tensor, inside: Tensor | None) -> Tensor:
    """`output`, with the gradient of `x` where it is `inside`. A subtraction keeps -0."""
    passed = x if inside is None else torch.where(inside, x, 0)
    return output - movement(-passed)


def unclamped_codes(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Of torchao's integers."""
    units = x.detach() * scales.finite_reciprocal(scale.detach()).to(compute_dtype(x.dtype))
    codes = cast(units, torch.promote_types(x.dtype, scale.dtype)).round() + zero_point.detach()
    # Every dtype holds the whole numbers that are not clipped.
    return rounded(codes) if zero_point.is_floating_point() else codes


def _to_int(x: Tensor, scale: Tensor, zero_point: Tensor, spec: Spec, learns: bool) -> Tensor:
    real, value, s, z = compute_dtype(x.dtype), x.detach(), scale.detach(), zero_point.detach()
    unclamped = unclamped_codes(x, scale, zero_point)
    code = unclamped.clamp(spec.quant_min, spec.quant_max)
    if z.is_floating_point():
        level = rounded(cast(code, x.dtype) - cast(z, x.dtype))
    else:
        level = code.to(x.dtype) - z.to(x.dtype)
    inside, output = code == unclamped, level.to(real) * s.to(real)
    if learns:  # LSQ's gradients. A NaN is neither inside nor clipped.
        clipped, level, s = (unclamped < code) | (unclamped > code), level.to(real), s.to(real)
        by_scale = torch.where(inside, level - value / s, torch.where(clipped, level, 0))
        by_zero_point = torch.where(clipped, s * movement(zero_point.to(real)), 0)
        output = output + by_scale * movement(scale.to(real)) - by_zero_point
    return _passing(cast(output, x.dtype), x, inside)


def middle_code(spec: Spec) -> float:
    return (spec.quant_max - spec.quant_min + 1) / 2


def encode_min_max(input: Tensor, spec: Spec) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scale and the value of the middle code, all with their gradients."""
    x = input.to(compute_dtype(input.dtype))
    span = x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)
    x = torch.where(span.isfinite(), x, x.detach())  # a group that gives NaN gets no gradient
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (high - low).clamp(min=spec.min_range) / (spec.quant_max - spec.quant_min)
    level = quotient(x - low, scale)
    return level.detach().round() + movement(level), scale, low + scale * middle_code(spec)


def unclamped_levels(x: Tensor, qparams: QParams, spec: Spec) -> Tensor:
    """For a scheme with no zero point. Integers are rounded already, and floats are not."""
    real = compute_dtype(x.dtype)
    value, scale = x.detach().to(real), qparams.scale.to(real)
    if qparams.inverse is not None:
        units = product(value, qparams.inverse)
        is_half_up = spec.scaling == rules.HALF_UP
        return (units + (0.5 - spec.quant_min)).floor() + spec.quant_min if is_half_up else units
    largest = torch.finfo(real).max  # a scale of 0 clips everything to 0, an infinity too
    units = quotient(value.clamp(-largest, largest), torch.where(scale == 0, torch.inf, scale))
    if spec.exponent_bits == 0:
        units = cast(units, torch.promote_types(x.dtype, qparams.scale.dtype))
        return units.round().to(real) + 0.0
    return units + 0.0 if spec.scale_rule == rules.GLOBAL_DIVISOR else units


def levels_of(unclamped: Tensor, spec: Spec) -> Tensor:
    levels = unclamped.clamp(spec.quant_min, spec.quant_max)
    if spec.exponent_bits == 0:
        return levels
    return scales.round_to_float(levels, spec.exponent_bits, spec.mantissa_bits)


def is_torchaos_int(spec: Spec) -> bool:
    return spec.exponent_bits == 0 and spec.scaling == rules.RECIPROCAL


def fake_quantize(
    input: Tensor,
    spec: Spec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    amax: Tensor | None = None,
) -> Tensor:
    """A `scale` and a `zero_point` that are given have the spec's `shape_of_scales`."""
    if input.numel() == 0:
        return input.clone()
    x = in_groups(fake_quantize(input, FLOAT8_STAGE) if spec.after_float8 else rounded(input), spec)
    if spec.scale_rule == rules.MIN_MAX:
        code, scale, middle = encode_min_max(x, spec)
        output = cast(product(code - middle_code(spec), scale) + middle, x.dtype)
    elif scale is not None and zero_point is not None:
        scale, zero_point = rounded(scale).unsqueeze(-1), rounded(zero_point).unsqueeze(-1)
        output = _to_int(x, scale, zero_point, spec, True)
    elif (qparams := find_qparams(x, spec, amax)).zero_point is not None and is_torchaos_int(spec):
        output = _to_int(x, qparams.scale, qparams.zero_point, spec, False)
    else:
        unclamped = unclamped_levels(x, qparams, spec)
        values = levels_of(unclamped, spec) * qparams.scale.to(unclamped.dtype)
        inside = None if amax is None else ~x.isinf()  # which `amax` has clipped to a number
        if not spec.passes_every_gradient():
            inside = unclamped.abs() <= spec.quant_max
        output = _passing(cast(values, x.dtype), x, inside)
    return out_of_groups(output, input, spec)
