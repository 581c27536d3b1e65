"""Codes and scales as they are stored, and the way there and back in torch primitives."""

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._core.passes import Tensors
from torch_ops.dynamic import reference, scales
from torch_ops.dynamic import spec as rules
from torch_ops.dynamic.spec import Spec

Layouts = dict[str, tuple[tuple[int, ...], torch.dtype]]


def layouts(input: Tensor, spec: Spec, amax: Tensor | None) -> Layouts:
    """The shape and dtype of each result that the scheme has. Codes and 8-bit scales are bytes."""
    real, rule, shape = compute_dtype(input.dtype), spec.scale_rule, tuple(input.shape)
    of_whole = () if amax is None else tuple(amax.shape)
    of_scales = of_whole if spec.has_one_scale() else spec.shape_of_scales(input)
    in_byte = rule in rules.POWER_RULES or rule in rules.GLOBAL_RULES
    found: Layouts = {
        "codes": ((*shape[:-1], shape[-1] // 2) if spec.packs_codes() else shape, torch.uint8),
        "scales": (of_scales, torch.uint8 if in_byte else spec.dtype_of_scales(input)),
    }
    if spec.has_zero_points():
        found["zero_points"] = of_scales, real if rule == rules.MIN_MAX else torch.int32
    if rule in rules.GLOBAL_RULES:
        found["global_scale"] = of_whole, real
    return found


def with_own_dtypes(found: Tensors, spec: Spec) -> Tensors:
    """Views the bytes as what they stand for."""
    codes, block_scales = found["codes"], found["scales"]
    if spec.exponent_bits > 3:
        codes = codes.view(torch.float8_e4m3fn if spec.exponent_bits == 4 else torch.float8_e5m2)
    elif spec.exponent_bits == 0 and spec.quant_min < 0 and not spec.packs_codes():
        codes = codes.view(torch.int8)
    if spec.scale_rule in rules.POWER_RULES:
        block_scales = block_scales.view(torch.float8_e8m0fnu)
    elif spec.scale_rule in rules.GLOBAL_RULES:
        block_scales = block_scales.view(torch.float8_e4m3fn)
    return {**found, "codes": codes, "scales": block_scales}


def _bits_of(values: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Of numbers that the float format holds. A NaN gets all ones."""
    smallest, sign_bit = scales.smallest_normal(exponent_bits), 2 ** (exponent_bits + mantissa_bits)
    size = values.abs() / smallest
    exponent = (size.clamp(min=1).log2() + 2**-10).floor()  # nudged past the logarithm's rounding
    bits = (size / exponent.exp2() + exponent) * 2**mantissa_bits
    return bits.nan_to_num(sign_bit - 1) + values.signbit() * sign_bit


def _pack(codes: Tensor, spec: Spec) -> Tensor:
    codes = codes.nan_to_num().int()
    if not spec.packs_codes():
        return (codes & 0xFF).to(torch.uint8).contiguous()
    codes = codes + 8 * (spec.exponent_bits == 0 and spec.quant_min < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).contiguous()


def encode(input: Tensor, spec: Spec, amax: Tensor | None) -> Tensors:
    """What the native op writes."""
    wanted, x = layouts(input, spec, amax), reference.in_groups(input, spec)
    found: dict[str, Tensor | None]
    if spec.scale_rule == rules.MIN_MAX:
        codes, scale, middle = reference.encode_min_max(x, spec)
        found = {"scales": scale, "zero_points": middle}
    else:
        qparams = reference.find_qparams(x, spec, amax)
        scale, zero_point, _, block_scale, global_scale = qparams
        if zero_point is not None and reference.is_torchaos_int(spec):
            codes = reference.unclamped_codes(x, scale, zero_point)
        else:
            codes = reference.unclamped_levels(x, qparams, spec)
        codes = reference.levels_of(codes, spec)
        if spec.exponent_bits > 0:
            codes = _bits_of(codes, spec.exponent_bits, spec.mantissa_bits)
        if spec.scale_rule in rules.POWER_RULES:
            scale = (scale.log2().round() + 127).nan_to_num(255)
        elif block_scale is not None:
            scale = _bits_of(block_scale.abs(), 4, 3)
        found = {"scales": scale, "zero_points": zero_point, "global_scale": global_scale}
    found["codes"] = _pack(reference.out_of_groups(codes, input, spec), spec)
    return {
        name: tensor.to(dtype).reshape(shape).contiguous()
        for name, (shape, dtype) in wanted.items()
        if (tensor := found[name]) is not None
    }


def _levels_of(codes: Tensor, spec: Spec, real: torch.dtype) -> Tensor:
    if not spec.packs_codes():
        return codes.to(real)
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    if spec.exponent_bits == 0:
        return nibbles.to(real) - 8 * (spec.quant_min < 0)
    index = (nibbles & 7).to(real)  # into e2m1's 0, 0.5, 1, 1.5, 2, 3, 4 and 6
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
    """From tensors `with_own_dtypes`."""
    real = compute_dtype(dtype)
    levels, scale = _levels_of(codes, spec, real), scale.to(real)
    if levels.numel() == 0:
        return levels.to(dtype)
    if global_scale is not None:
        scale = (
            scale / global_scale
            if spec.scale_rule == rules.GLOBAL_DIVISOR
            else scale * global_scale
        )
    if spec.scale_rule != rules.SIGNED_MAX:  # under an infinite scale, the codes are those of NaN
        scale = torch.where(scale.isinf(), torch.nan, scale)
    x, scale = reference.in_groups(levels, spec), scale.unsqueeze(-1)
    if zero_point is None:
        values = x * scale
    elif spec.scale_rule == rules.MIN_MAX:
        values = (x - reference.middle_code(spec)) * scale + zero_point.unsqueeze(-1)
    else:
        values = (x - zero_point.unsqueeze(-1)) * scale
    return reference.out_of_groups(values.to(dtype), levels, spec)
