"""Defines the scale rules, which derive a group's scale from its values, in plain torch.

Each step uses the same dtype as in the library that defines the rule, and so rounds in the same
way. The last dimension of `x` holds one group. `largest` is each group's largest magnitude, and
`whole` is that of the whole tensor.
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
    """The scale of each group, and whatever else its rule produces."""

    scale: Tensor
    zero_point: Tensor | None = None
    inverse: Tensor | None = None  # 1 / scale, for the block formats that multiply by it
    # NVFP4 stores `scale` in two parts: an e4m3 number for each block, and one for the tensor.
    block_scale: Tensor | None = None
    global_scale: Tensor | None = None


def smallest_normal(exponent_bits: int) -> float:
    """Returns the smallest normal number of a float format with this many exponent bits."""
    return float(2.0 ** (2 - 2 ** (exponent_bits - 1)))


def round_to_float(x: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """Rounds `x` to the nearest number of a small float format. `x` must be within its range.

    This uses arithmetic because TorchScript and some devices cannot cast to such formats. Next to a
    power of two, the logarithm may be rounded to the wrong side. That does no harm, since `x`
    rounds to that power with the spacing of either side.
    """
    exponent = x.abs().clamp(min=smallest_normal(exponent_bits)).log2().floor()
    spacing = (exponent - mantissa_bits).exp2()
    return (x / spacing).round() * spacing


def finite_reciprocal(scale: Tensor) -> Tensor:
    """Returns `1 / scale`, clamped to finite values so that zero times it is zero and not NaN."""
    real = compute_dtype(scale.dtype)
    return reciprocal(scale).to(real).clamp(-torch.finfo(real).max, torch.finfo(real).max)


def _over(value: Tensor, number: float, spec: Spec) -> Tensor:
    """Divides by a number. On CUDA torch multiplies by its reciprocal, and a search always does."""
    if not spec.search:
        return value / number
    return (value.to(compute_dtype(value.dtype)) * (1 / number)).to(value.dtype)


def _at_least_min_scale(scale: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    # Rounding is monotonic, so rounding after a clamp gives the same result as rounding before it.
    least = torch.finfo(dtype).tiny if spec.min_scale is None else spec.min_scale
    return rounded(scale.clamp(min=least))


def near(scale: Tensor, x: Tensor, spec: Spec) -> QParams:
    """Returns the nearest scale that the rule could store for `x`. It keeps its sign."""
    size = _at_least_min_scale(cast(scale.abs(), x.dtype), spec, x.dtype)
    size = cast(size, spec.dtype_of_scales(x))
    return QParams(torch.where(scale < 0, -size, size))


def _scale_for(span: Tensor, steps: float, spec: Spec) -> Tensor:
    """Divides a range or a largest magnitude by `steps`, within the scheme's bounds."""
    dtype = span.dtype
    if spec.scale_rule in rules.WIDE_RULES:
        span = span.to(compute_dtype(dtype))
    span = span.clamp(min=spec.min_range)
    if spec.max_range != math.inf:  # The bound may be too large for a 16-bit dtype.
        span = span.to(compute_dtype(span.dtype)).clamp(max=spec.max_range).to(span.dtype)
    scale = _at_least_min_scale(_over(rounded(span), steps, spec), spec, dtype)
    if spec.scale_rule != rules.WIDE_POWER:
        return scale
    mantissa, exponent = _split(scale)
    return torch.where(scale.isfinite(), (exponent + (mantissa > 1).to(scale.dtype)).exp2(), scale)


def _from_range(x: Tensor, spec: Spec, amax: Tensor | None) -> QParams:
    """Applies the rules ASYMMETRIC, SYMMETRIC and ABS_MAX, and the wide forms of the last."""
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
    """Applies Q4_0's rule, which maps the element of the largest magnitude to the lowest code."""
    scale = x.gather(-1, x.abs().argmax(-1, keepdim=True)) * (1 / spec.quant_min)
    scale = torch.where(scale.isinf(), math.nan, scale)
    # GGUF computes the codes from the scale before it is rounded to float16.
    return QParams(cast(scale.float(), torch.float16).to(x.dtype), inverse=finite_reciprocal(scale))


def _split(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mantissa of `x`, in [1, 2), and its exponent.

    Values below float32's smallest normal number are raised to it.
    """
    x = x.clamp(min=2.0**-126)
    # However log2 rounds, this is the exponent or one less. The next line corrects it.
    exponent = (x.log2() - 0.25).floor().clamp(min=-126)
    exponent = exponent + (x / exponent.exp2() >= 2).to(x.dtype)
    return x / exponent.exp2(), exponent


def _power_of_two(largest: Tensor, spec: Spec) -> QParams:
    """Applies one of MX's four rules, whose scales are powers of two."""
    if spec.scale_rule == rules.POWER_OF_RATIO:
        mantissa, exponent = _split(2 * _over(largest, spec.quant_max, spec))
        exponent = exponent - 1
        # Torchao takes the ceiling of a rounded logarithm. Just above a power of two, that
        # logarithm is still a whole number, and the ceiling does not raise it.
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


def to_block_scale(value: Tensor, least: float) -> Tensor:
    """Rounds to e4m3, the format of NVFP4's block scales."""
    return round_to_float(value.clamp(least, TOP_BLOCK_SCALE), 4, 3)


def of_block(block: Tensor, global_scale: Tensor, spec: Spec) -> QParams:
    """Returns NVFP4's qparams from their two parts."""
    if spec.scale_rule == rules.GLOBAL_DIVISOR:
        return QParams(quotient(block, global_scale), None, None, block, global_scale)
    inverse = quotient(reciprocal(global_scale), block).clamp(max=torch.finfo(block.dtype).max)
    return QParams(global_scale * block, None, inverse, block, global_scale)


def _under_divisor(largest: Tensor, whole: Tensor, spec: Spec) -> QParams:
    """Applies compressed-tensors' NVFP4 rule: `scale = block_scale / global_scale`."""
    divisor = reciprocal(whole) * (TOP_BLOCK_SCALE * spec.quant_max)
    divisor = torch.where(divisor.isinf(), 1, divisor)
    # This divides by a tensor, because on CUDA torch divides by a number through its reciprocal.
    block = to_block_scale(divisor * quotient(largest, torch.full_like(whole, spec.quant_max)), 0.0)
    return of_block(torch.where(block == 0, 0.125, block), divisor, spec)


def _under_factor(largest: Tensor, whole: Tensor, spec: Spec) -> QParams:
    """Applies torchao's NVFP4 rule: `scale = block_scale * global_scale`."""
    factor = _over(whole, TOP_BLOCK_SCALE * spec.quant_max, spec)
    factor = torch.where(factor == 0, 1, factor)
    block = to_block_scale(quotient(_over(largest, spec.quant_max, spec), factor), 2.0**-6)
    return of_block(block, factor, spec)


def find(x: Tensor, spec: Spec, amax: Tensor | None = None) -> QParams:
    """Returns the qparams of each group of `x`.

    A scale for the whole tensor has the shape of `amax`, or one element if there is no `amax`.
    """
    x, rule = x.detach(), spec.scale_rule
    if rule in (rules.ASYMMETRIC, rules.SYMMETRIC, rules.ABS_MAX, *rules.WIDE_RULES):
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
