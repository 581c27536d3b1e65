"""The scale rules in torch primitives.

Each step has the dtype that it has in the library that defines the rule, and so the same rounding.
Tensors here have one group in their last dimension.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype, reject
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.spec import OP, Spec
from torch_ops._ops.quant.precision import cast, product, quotient, reciprocal, rounded

TOP_BLOCK_SCALE = 448.0  # the largest e4m3 number


class QParams(NamedTuple):
    scale: Tensor
    zero_point: Tensor | None = None
    inverse: Tensor | None = None  # what the block formats multiply by, unless they divide
    # The two parts of `scale`, where it has two.
    block_scale: Tensor | None = None
    global_scale: Tensor | None = None


def smallest_normal(exponent_bits: int) -> float:
    return float(2.0 ** (2 - 2 ** (exponent_bits - 1)))


def round_to_float(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Not a cast, which TorchScript and some devices lack. `x` is within the format's range.

    A logarithm that is rounded across a power of two does no harm: both spacings lead there.
    """
    exponent = x.abs().clamp(min=smallest_normal(exponent_bits)).log2().floor()
    spacing = (exponent - mantissa_bits).exp2()
    return (x / spacing).round() * spacing


def finite_reciprocal(scale: Tensor) -> Tensor:
    """So that zeros stay zeros."""
    real = compute_dtype(scale.dtype)
    return reciprocal(scale).to(real).clamp(-torch.finfo(real).max, torch.finfo(real).max)


def _scale_for(span: Tensor, steps: float, spec: Spec) -> Tensor:
    """Divides a range or a largest magnitude by `steps`, within the scheme's bounds."""
    span = span.clamp(min=spec.min_range)
    if spec.max_range != math.inf:  # which a 16-bit dtype may be unable to hold
        span = span.to(compute_dtype(span.dtype)).clamp(max=spec.max_range).to(span.dtype)
    min_scale = torch.finfo(span.dtype).tiny if spec.min_scale is None else spec.min_scale
    # Rounding keeps the order of numbers, so it may follow a clamp as well as precede it.
    return rounded((rounded(span) / steps).clamp(min=min_scale))


def _from_range(x: Tensor, spec: Spec, amax: Tensor | None) -> QParams:
    if amax is not None:
        high = cast(rounded(amax).abs(), x.dtype)
        low = -high
    else:
        groups = x.reshape(-1) if spec.per_tensor else x
        low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    steps, largest = float(spec.quant_max - spec.quant_min), torch.maximum(-low, high).abs()
    zero_point = torch.zeros_like(low)
    if spec.scale_rule == rules.ASYMMETRIC:
        scale = _scale_for(high - low, steps, spec)
        zero_point = (spec.quant_min - quotient(low, scale).round()).nan_to_num(spec.quant_min)
        zero_point = zero_point.clamp(spec.quant_min, spec.quant_max)
    elif spec.scale_rule == rules.SYMMETRIC:
        scale = _scale_for(largest, steps / 2, spec)
    else:
        scale = _scale_for(largest, max(-spec.quant_min, spec.quant_max), spec)
    return QParams(cast(scale, spec.dtype_of_scales(x)), zero_point.int())


def _signed_max(x: Tensor, spec: Spec) -> QParams:
    scale = x.gather(-1, x.abs().argmax(-1, keepdim=True)) * (1 / spec.quant_min)
    scale = torch.where(scale.isinf(), math.nan, scale)
    # The codes go by the scale as it was before it became a float16.
    return QParams(cast(scale.float(), torch.float16).to(x.dtype), inverse=finite_reciprocal(scale))


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """A mantissa in [1, 2) and an exponent, from float32's smallest normal number on."""
    x = x.clamp(min=2.0**-126)
    exponent = (x.log2() - 0.25).floor().clamp(min=-126)  # right or one short, despite rounding
    exponent = exponent + (x / exponent.exp2() >= 2).to(x.dtype)
    return x / exponent.exp2(), exponent


def _power_of_two(largest: Tensor, spec: Spec) -> QParams:
    if spec.scale_rule == rules.POWER_OF_RATIO:
        mantissa, exponent = _split(2 * (largest / spec.quant_max))
        exponent = exponent - 1
        # Torchao rounds up a logarithm that is itself rounded, and so whole just above a power.
        rounds_up = exponent + product(mantissa - 1, math.log2(math.e)) > exponent
    else:
        mantissa, exponent = _split(largest)
        exponent = exponent - (spec.quant_max.bit_length() - 1)
        if spec.scale_rule == rules.POWER_EVEN:
            rounds_up = mantissa >= 2 - 2.0 ** -(spec.mantissa_bits + 1)
        else:
            rounds_up = mantissa > (1 if spec.scale_rule == rules.POWER_CEIL else 2)
    exponent = exponent + rounds_up.to(exponent.dtype)
    exponent = exponent.clamp(-127, 126)
    scale = torch.where(largest.isfinite(), (exponent + 1).exp2() / 2, math.nan)
    return QParams(scale, inverse=(-exponent).exp2())


def _to_block_scale(value: Tensor, least: float) -> Tensor:
    return round_to_float(value.clamp(least, TOP_BLOCK_SCALE), 4, 3)


def _under_divisor(largest: Tensor, whole: Tensor, spec: Spec) -> QParams:
    divisor = reciprocal(whole) * (TOP_BLOCK_SCALE * spec.quant_max)
    divisor = torch.where(divisor.isinf(), 1, divisor)
    # By a tensor, since CUDA divides by a number through its reciprocal.
    block = _to_block_scale(
        divisor * quotient(largest, torch.full_like(whole, spec.quant_max)), 0.0
    )
    block = torch.where(block == 0, 0.125, block)
    return QParams(quotient(block, divisor), block_scale=block, global_scale=divisor)


def _under_factor(largest: Tensor, whole: Tensor, spec: Spec) -> QParams:
    factor = whole / (TOP_BLOCK_SCALE * spec.quant_max)
    factor = torch.where(factor == 0, 1, factor)
    block = _to_block_scale(quotient(largest / spec.quant_max, factor), 2.0**-6)
    inverse = quotient(reciprocal(factor), block).clamp(max=torch.finfo(block.dtype).max)
    return QParams(factor * block, None, inverse, block, factor)


def find(x: Tensor, spec: Spec, amax: Tensor | None = None) -> QParams:
    """Those of each group. What goes by the whole tensor is shaped like `amax`, or one number."""
    x, rule = x.detach(), spec.scale_rule
    if rule in (rules.ASYMMETRIC, rules.SYMMETRIC, rules.ABS_MAX):
        return _from_range(x, spec, amax)
    x = x.to(compute_dtype(x.dtype))
    if rule == rules.SIGNED_MAX:
        return _signed_max(x, spec)
    largest = x.abs().amax(-1, keepdim=True)
    if rule in rules.POWER_RULES:
        return _power_of_two(largest, spec)
    if rule not in rules.GLOBAL_RULES:
        reject(OP, f"scale_rule {rule} is unknown")
    whole = largest.reshape(-1).amax(0, True) if amax is None else rounded(amax).abs().to(x.dtype)
    return (_under_divisor if rule == rules.GLOBAL_DIVISOR else _under_factor)(largest, whole, spec)
