"""Defines how codes and scales are stored, and converts to and from that form in plain torch.

A level is the number that a code stands for before it is scaled: an integer or a small float.
"""

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._core.passes import Tensors
from torch_ops._ops.quant.dynamic import reference
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.precision import cast, product, quotient, rounded

Layouts = dict[str, tuple[tuple[int, ...], torch.dtype]]


def dtype_of_codes(spec: Spec) -> torch.dtype:
    if spec.exponent_bits > 3:
        return torch.float8_e4m3fn if spec.exponent_bits == 4 else torch.float8_e5m2
    return torch.uint8 if spec.packs_codes() or spec.quant_min == 0 else torch.int8


def _scales_dtype(input: Tensor, spec: Spec) -> torch.dtype:
    if spec.scale_rule in rules.POWER_RULES:
        return torch.float8_e8m0fnu
    return (
        torch.float8_e4m3fn
        if spec.scale_rule in rules.GLOBAL_RULES
        else spec.dtype_of_scales(input)
    )


def layouts(input: Tensor, spec: Spec, amax: Tensor | None) -> Layouts:
    """Returns the shape and the dtype of each tensor that `quantize` produces for this scheme."""
    real, rule, shape = compute_dtype(input.dtype), spec.scale_rule, tuple(input.shape)
    codes_shape = (*shape[:-1], shape[-1] // 2) if spec.packs_codes() else shape
    amax_shape = () if amax is None else tuple(amax.shape)
    scales_shape = amax_shape if spec.has_one_scale() else spec.shape_of_scales(input)
    found: Layouts = {
        "codes": (codes_shape, dtype_of_codes(spec)),
        "scales": (scales_shape, _scales_dtype(input, spec)),
    }
    if spec.has_zero_points():
        found["zero_points"] = scales_shape, real if rule == rules.MIN_MAX else torch.int32
    if rule in rules.GLOBAL_RULES:
        found["global_scale"] = amax_shape, real
    return found


def pack(levels: Tensor, spec: Spec) -> Tensor:
    """Packs 4-bit levels two to a byte, with the even element in the low nibble."""
    if spec.exponent_bits > 0:
        # An e2m1 code is a sign bit and an index into 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
        size = levels.abs()
        nibbles = torch.where(size < 2, 2 * size, (size + 2).clamp(max=7)) + 8 * levels.signbit()
    else:
        nibbles = levels + 8 * (spec.quant_min < 0)
    nibbles = nibbles.nan_to_num().int()
    return nibbles[..., ::2] + 16 * nibbles[..., 1::2]


def encode(
    input: Tensor, spec: Spec, amax: Tensor | None, importance: Tensor | None = None
) -> Tensors:
    """Quantizes `input`, and returns the tensors that `layouts` lists."""
    wanted, x = layouts(input, spec, amax), reference.in_groups(rounded(input), spec)
    found: dict[str, Tensor | None]
    if spec.scale_rule == rules.MIN_MAX:
        codes, scale, middle = reference.encode_min_max(x, spec)
        found = {"scales": scale, "zero_points": middle}
    else:
        qparams = reference.find_qparams(x, spec, amax, importance)
        scale, zero_point, _, block_scale, global_scale = qparams
        if zero_point is not None and reference.is_torchaos_int(spec):
            codes = reference.unclamped_codes(x, scale, zero_point)
        else:
            codes = reference.unclamped_levels(x, qparams, spec)
        codes = reference.levels_of(codes, spec)
        scale = scale if block_scale is None else block_scale
        found = {"scales": scale, "zero_points": zero_point, "global_scale": global_scale}
    codes = reference.out_of_groups(codes, input, spec)
    found["codes"] = pack(codes, spec) if spec.packs_codes() else codes
    return {
        name: tensor.to(dtype).reshape(shape).contiguous()
        for name, (shape, dtype) in wanted.items()
        if (tensor := found[name]) is not None
    }


def nibbles_of(codes: Tensor) -> Tensor:
    """Unpacks codes of 4 bits, so that each has a byte of its own."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def levels_of(codes: Tensor, spec: Spec, real: torch.dtype) -> Tensor:
    """Converts stored codes to their levels in the dtype `real`, undoing `pack`."""
    if not spec.packs_codes():
        return codes.to(real)
    nibbles = nibbles_of(codes)
    if spec.exponent_bits == 0:
        return nibbles.to(real) - 8 * (spec.quant_min < 0)
    index = (nibbles & 7).to(real)
    size = torch.where(index < 4, index / 2, torch.where(index < 7, index - 2, 6))
    return torch.where(nibbles > 7, -size, size)


def decode(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    spec: Spec,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the values that stored codes and scales stand for, in `dtype`."""
    levels = levels_of(codes, spec, compute_dtype(dtype))
    return scaled(levels, scale, zero_point, global_scale, spec, dtype)


def scaled(
    levels: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    global_scale: Tensor | None,
    spec: Spec,
    dtype: torch.dtype,
) -> Tensor:
    """Does the second half of `decode`, given the levels of the codes."""
    real = compute_dtype(dtype)
    levels, scale = levels.to(real), scale.to(real)
    if levels.numel() == 0:
        return levels.to(dtype)
    if global_scale is not None:
        scale = (
            quotient(scale, global_scale)
            if spec.scale_rule == rules.GLOBAL_DIVISOR
            else scale * global_scale
        )
    if spec.scale_rule != rules.SIGNED_MAX:
        # A group whose scale is infinite must decode to NaN, and most formats have no code for NaN.
        scale = torch.where(scale.isinf(), torch.nan, scale)
    x, scale = reference.in_groups(levels, spec), scale.unsqueeze(-1)
    if zero_point is None:
        values = x * scale
    elif spec.scale_rule == rules.MIN_MAX:
        values = product(x - reference.middle_code(spec), scale) + zero_point.unsqueeze(-1)
    else:
        values = (x - zero_point.unsqueeze(-1)) * scale
    return reference.out_of_groups(cast(values, dtype), levels, spec)
