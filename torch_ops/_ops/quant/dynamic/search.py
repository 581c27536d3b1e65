"""Defines the search for a group's scale in plain torch. csrc/quant/dynamic/search.inl is its twin.

Cheap trials pick one scale, the challenger. It replaces the plain rule's scale if its output has
less squared error, weighted by each element's importance. A last bit can decide between two scales,
so every product is either exact or rounded by itself, and every sum has a fixed order. The last
dimension of `x` holds one group.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import scales
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scales import QParams
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.precision import product, quotient

_RUN, _CHAINS, _TOTALS = 32, 4, 32
# The trials work on short numbers, so that all their products are exact. Elements become whole
# numbers of up to `_TRIAL_RANGE`, and importances keep `_IMPORTANCE_BITS` bits.
_TRIAL_RANGE, _IMPORTANCE_BITS = 4096, 5
# An integer trial puts the largest magnitude this many steps beyond the code farthest from zero.
_OFFSETS = (-0.875, -0.125, 0.375, 1.0, 3.625)
# A trial for NVFP4 puts the largest magnitude at one of these numbers.
_REACHES = (4.0, 5.5, 6.75)


def _cut(terms: Tensor, most: int) -> Tensor:
    """Pads the last dimension with zeros, and cuts it into pieces of 2^n, up to `most`."""
    size = most
    while size // 2 >= terms.shape[-1]:
        size //= 2
    return torch.unflatten(pad(terms, (0, -terms.shape[-1] % size)), -1, (-1, size))


def _add_up(terms: Tensor, chains: int) -> Tensor:
    """Adds the terms in turn to a number of sums, and then adds those by halves."""
    sums, *others = _cut(terms, chains).unbind(-2)
    for more in others:
        sums = sums + more
    while sums.shape[-1] > 1:
        first, second = sums.chunk(2, -1)
        sums = first + second
    return sums


def _sum(terms: Tensor) -> Tensor:
    """Sums each group in the order that `kSearchRun` of csrc/quant/dynamic/args.h describes."""
    return _add_up(_add_up(_cut(terms, _RUN), _CHAINS).squeeze(-1), _TOTALS)


def _shortened(x: Tensor, size: Tensor, bits: int) -> Tensor:
    """Rounds `x` to the last place that `size` has as a number of this many bits."""
    lift = size * (2.0 ** (1 - bits) / torch.finfo(x.dtype).eps)
    return x + lift - lift


def _trial_levels(whole: Tensor, spec: Spec) -> Tensor:
    """Stacks the levels of all trials. NVFP4's are doubled, which makes them whole numbers."""
    if spec.exponent_bits == 0:
        units = torch.stack([whole * ((d - spec.quant_min) / _TRIAL_RANGE) for d in _OFFSETS])
        return units.round().clamp(spec.quant_min, spec.quant_max)
    units = torch.stack([whole * (2 * reach / _TRIAL_RANGE) for reach in _REACHES])
    return _shortened(units, units.clamp(min=2), 2)


def _best_fit(
    x: Tensor,
    importance: Tensor,
    spec: Spec,
    peak: Tensor,
    factor: Tensor | float,
    fallback: Tensor,
    storable: Callable[[Tensor], Tensor],
) -> Tensor:
    """Fits a scale to the levels of each trial by least squares, and returns the best.

    `peak` is the largest magnitude with the scale's sign. Each fit is multiplied by `factor` and
    rounded by `storable`. A group for which no fit is of any use gets `fallback`.
    """
    whole = (x * quotient(torch.full_like(peak, _TRIAL_RANGE), peak)).round()
    levels = _trial_levels(whole, spec)
    weighted = levels * _shortened(importance, importance, _IMPORTANCE_BITS)
    correlation = product(_sum(weighted * whole), peak * factor * (1 / _TRIAL_RANGE))
    energy = _sum(weighted * levels)
    fits = storable(quotient(correlation, energy))
    # The gain is what a scale takes off the weighted sum of the elements' squares.
    gains = fits * (correlation + correlation - product(fits, energy))
    best, best_gain = fallback, torch.zeros_like(peak)
    for fit, gain in zip(fits.unbind(), gains.unbind(), strict=True):
        is_better = gain > best_gain
        best, best_gain = torch.where(is_better, fit, best), torch.where(is_better, gain, best_gain)
    return best


def _integer_challenger(x: Tensor, importance: Tensor, spec: Spec, plain: QParams) -> QParams:
    wide = x.to(compute_dtype(x.dtype))
    low, high = wide.amin(-1, True), wide.amax(-1, True)
    peak = torch.maximum(-low, high)
    if spec.quant_min < -spec.quant_max:  # The negative codes reach farther.
        peak = torch.where(high > -low, -peak, peak)

    def storable(fit: Tensor) -> Tensor:
        return scales.near(fit, x, spec).scale.to(wide.dtype)

    scale = _best_fit(wide, importance, spec, peak, 1.0, plain.scale.to(wide.dtype), storable)
    return QParams(scale.to(plain.scale.dtype))


def _nvfp4_challenger(sizes: Tensor, importance: Tensor, spec: Spec, plain: QParams) -> QParams:
    block, global_scale = plain.block_scale, plain.global_scale
    assert block is not None and global_scale is not None
    divides, two = spec.scale_rule == rules.GLOBAL_DIVISOR, torch.full_like(global_scale, 2)
    factor = two * global_scale if divides else quotient(two, global_scale)

    def storable(fit: Tensor) -> Tensor:
        # A block scale at most doubles, so that the global scale's headroom is at most halved.
        return scales.to_block_scale(fit.minimum(2 * block), 2.0**-9 if divides else 2.0**-6)

    best = _best_fit(sizes, importance, spec, sizes.amax(-1, True), factor, block, storable)
    return scales.of_block(best, global_scale, spec)


def _mx_challenger(
    sizes: Tensor, spec: Spec, plain: QParams, improves: Callable[[QParams, QParams], Tensor]
) -> QParams:
    """Returns twice the plain scale where that clips the largest magnitude, and otherwise half.

    Only the rule that rounds down clips so often that it pays to compare the two.
    """
    assert plain.inverse is not None
    largest = sizes.amax(-1, True)
    if spec.scale_rule == rules.POWER_FLOOR:
        doubles = improves(scales.find(largest * 0.5, spec), scales.find(largest * 2, spec))
    else:
        top = scales.round_to_float(largest * plain.inverse, spec.exponent_bits, spec.mantissa_bits)
        doubles = top > spec.quant_max
    return scales.find(torch.where(doubles, largest * 2, largest * 0.5), spec)


def find(
    x: Tensor,
    spec: Spec,
    amax: Tensor | None,
    importance: Tensor | None,
    round_with: Callable[[QParams], Tensor],
) -> QParams:
    """Returns the best qparams of each group. `round_with` gives the output for some qparams."""
    x, real = x.detach(), compute_dtype(x.dtype)
    wide = x.to(real)
    weights = x.new_ones((), dtype=real) if importance is None else importance

    def improves(first: QParams, second: QParams) -> Tensor:
        # The squared errors differ by (x - a)^2 - (x - b)^2 = (b - a) (2x - a - b).
        a, b = round_with(first).to(real), round_with(second).to(real)
        gain = _sum(product((a - b) * (a - 2 * wide + b), weights))
        return (gain > 0) & gain.isfinite()

    plain = scales.find(x, spec, amax)
    if spec.exponent_bits == 0:
        challenger = _integer_challenger(x, weights, spec, plain)
    elif spec.scale_rule in rules.GLOBAL_RULES:
        challenger = _nvfp4_challenger(wide.abs(), weights, spec, plain)
    else:
        challenger = _mx_challenger(wide.abs(), spec, plain, improves)
    wins = improves(plain, challenger)
    return plain._replace(
        scale=torch.where(wins, challenger.scale, plain.scale),
        inverse=_where(wins, challenger.inverse, plain.inverse),
        block_scale=_where(wins, challenger.block_scale, plain.block_scale),
    )


def _where(condition: Tensor, chosen: Tensor | None, other: Tensor | None) -> Tensor | None:
    return None if chosen is None or other is None else torch.where(condition, chosen, other)
