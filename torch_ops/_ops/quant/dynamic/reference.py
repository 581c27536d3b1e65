"""Defines the dynamic schemes in plain torch operations, which also run wherever no kernel can.

Each step uses the same dtype as in the library that defines the scheme, and so rounds in the same
way. The functions of `quant/precision.py` preserve those roundings under a compiler.

A tensor called `x` has been reshaped by `in_groups`, so its last dimension holds one group.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import scales, search
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scales import QParams
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.precision import cast, product, quotient, rounded
from torch_ops._ops.quant.static.reference import movement

# The first stage of `Float8ThenInt4`, which rounds each row to e4m3.
FLOAT8_STAGE = Spec(None, 4, 3, -448, 448, rules.ABS_MAX, rules.DIVIDE, min_range=1e-12)


def in_groups(input: Tensor, spec: Spec) -> Tensor:
    """Reshapes `input` to the shape of its scales, plus a last dimension for a group's elements.

    Tiles at the edges are padded with zeros.
    """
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
    """Undoes `in_groups`, and returns `x` in the shape of `input`."""
    if spec.tile_rows is None:
        return x.reshape(input.shape)
    *outer, down, across = x.shape[:-1]
    rows, columns = _tile_of(input, spec)
    tiles = x.reshape(*outer, down, across, rows, columns).transpose(-3, -2)
    padded = tiles.reshape(*outer, down * rows, across * columns)
    return padded[..., : input.shape[-2], : input.shape[-1]].contiguous()


def _tile_of(input: Tensor, spec: Spec) -> tuple[int, int]:
    return min(spec.tile_rows or 1, input.shape[-2]), min(spec.group_size or 1, input.shape[-1])


def find_qparams(
    x: Tensor, spec: Spec, amax: Tensor | None = None, importance: Tensor | None = None
) -> QParams:
    """Returns the qparams of each group, shaped to broadcast against `x`."""
    amax = None if amax is None else amax.unsqueeze(-1)
    if not spec.search:
        return scales.find(x, spec, amax)

    def round_with(qparams: QParams) -> Tensor:
        return _values_of(unclamped_levels(x, qparams, spec), qparams, spec, x.dtype)

    weights = None if importance is None else in_groups(importance, spec)
    return search.find(x, spec, amax, weights, round_with)


def _passing(output: Tensor, x: Tensor, inside: Tensor | None) -> Tensor:
    """Returns `output` with a straight-through gradient to `x`, masked by `inside` if given."""
    passed = x if inside is None else torch.where(inside, x, 0)
    return output - movement(-passed)  # Adding 0 would turn an output of -0 into +0.


def unclamped_codes(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Returns the integer codes of `x` before they are clamped, computed as torchao does."""
    units = x.detach() * scales.finite_reciprocal(scale.detach()).to(compute_dtype(x.dtype))
    codes = cast(units, torch.promote_types(x.dtype, scale.dtype)).round() + zero_point.detach()
    # With an integer zero point, each code that is not clipped is a small whole number. Every dtype
    # holds those exactly, so there is nothing to round.
    return rounded(codes) if zero_point.is_floating_point() else codes


def _to_int(x: Tensor, scale: Tensor, zero_point: Tensor, spec: Spec, learns: bool) -> Tensor:
    """Fake-quantizes `x` to integers as torchao does. With `learns`, the qparams get gradients."""
    real, value, s, z = compute_dtype(x.dtype), x.detach(), scale.detach(), zero_point.detach()
    unclamped = unclamped_codes(x, scale, zero_point)
    code = unclamped.clamp(spec.quant_min, spec.quant_max)
    if z.is_floating_point():
        level = rounded(cast(code, x.dtype) - cast(z, x.dtype))
    else:
        level = code.to(x.dtype) - z.to(x.dtype)
    inside, output = code == unclamped, level.to(real) * s.to(real)
    if learns:
        # These are the gradients of learned step size quantization. A NaN is neither inside nor
        # clipped, so it contributes nothing.
        clipped, level, s = (unclamped < code) | (unclamped > code), level.to(real), s.to(real)
        by_scale = torch.where(inside, level - value / s, torch.where(clipped, level, 0))
        by_zero_point = torch.where(clipped, s * movement(zero_point.to(real)), 0)
        output = output + by_scale * movement(scale.to(real)) - by_zero_point
    return _passing(cast(output, x.dtype), x, inside)


def middle_code(spec: Spec) -> float:
    """Returns the code whose value `MinMaxInt` stores as its zero point."""
    return (spec.quant_max - spec.quant_min + 1) / 2


def encode_min_max(input: Tensor, spec: Spec) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `MinMaxInt`'s codes, scales and values of the middle code, all differentiable."""
    x = input.to(compute_dtype(input.dtype))
    span = x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)
    x = torch.where(span.isfinite(), x, x.detach())  # a group that gives NaN gets no gradient
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (high - low).clamp(min=spec.min_range) / (spec.quant_max - spec.quant_min)
    level = quotient(x - low, scale)
    return level.detach().round() + movement(level), scale, low + scale * middle_code(spec)


def unclamped_levels(x: Tensor, qparams: QParams, spec: Spec) -> Tensor:
    """Returns `x` in units of its scale, for a scheme without a zero point.

    For an integer format the result is already rounded. For a float format `levels_of` rounds it.
    """
    real = compute_dtype(x.dtype)
    value, scale = x.detach().to(real), qparams.scale.to(real)
    if qparams.inverse is not None:
        units = product(value, qparams.inverse)
        is_half_up = spec.scaling == rules.HALF_UP
        return (units + (0.5 - spec.quant_min)).floor() + spec.quant_min if is_half_up else units
    # A scale of 0 must give 0 for every element. It is replaced by infinity, and the elements are
    # made finite so that an infinite one gives 0 as well.
    largest = torch.finfo(real).max
    units = quotient(value.clamp(-largest, largest), torch.where(scale == 0, torch.inf, scale))
    # Adding 0.0 below turns -0 into +0.
    if spec.exponent_bits == 0:
        units = cast(units, torch.promote_types(x.dtype, qparams.scale.dtype))
        return units.round().to(real) + 0.0
    return units + 0.0 if spec.scale_rule == rules.GLOBAL_DIVISOR else units


def levels_of(unclamped: Tensor, spec: Spec) -> Tensor:
    """Clamps to the range of the element format, and for a float format also rounds to it."""
    levels = unclamped.clamp(spec.quant_min, spec.quant_max)
    if spec.exponent_bits == 0:
        return levels
    return scales.round_to_float(levels, spec.exponent_bits, spec.mantissa_bits)


def _values_of(unclamped: Tensor, qparams: QParams, spec: Spec, dtype: torch.dtype) -> Tensor:
    return cast(product(levels_of(unclamped, spec), qparams.scale.to(unclamped.dtype)), dtype)


def is_torchaos_int(spec: Spec) -> bool:
    """Returns whether the scheme rounds as torchao's integers do, by the scale's reciprocal."""
    return spec.exponent_bits == 0 and spec.scaling == rules.RECIPROCAL


def fake_quantize(
    input: Tensor,
    spec: Spec,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    amax: Tensor | None = None,
    importance: Tensor | None = None,
) -> Tensor:
    """Returns the fake-quantized input, with the gradient that the scheme defines.

    If `scale` and `zero_point` are given, they are used instead of derived ones. They must have the
    shape `spec.shape_of_scales(input)`. A float format takes only a scale, which gets no gradient.
    """
    if input.numel() == 0:
        return input.clone()
    x = in_groups(fake_quantize(input, FLOAT8_STAGE) if spec.after_float8 else rounded(input), spec)
    if spec.scale_rule == rules.MIN_MAX:
        code, scale, middle = encode_min_max(x, spec)
        output = cast(product(code - middle_code(spec), scale) + middle, x.dtype)
    elif scale is not None and zero_point is not None:
        scale, zero_point = rounded(scale).unsqueeze(-1), rounded(zero_point).unsqueeze(-1)
        output = _to_int(x, scale, zero_point, spec, True)
    elif is_torchaos_int(spec):
        qparams = find_qparams(x, spec, amax)
        assert qparams.zero_point is not None
        output = _to_int(x, qparams.scale, qparams.zero_point, spec, False)
    else:
        if scale is None:
            qparams = find_qparams(x, spec, amax, importance)
        else:
            qparams = QParams(scale.detach().unsqueeze(-1))
        unclamped = unclamped_levels(x, qparams, spec)
        # Under a given amax or scale an infinite element has a finite output, which the
        # straight-through term `inf - inf` would turn into NaN.
        inside = None if amax is None and scale is None else ~x.isinf()
        if not spec.passes_every_gradient():
            inside = unclamped.abs() <= spec.quant_max
        output = _passing(_values_of(unclamped, qparams, spec, x.dtype), x, inside)
    return out_of_groups(output, input, spec)
