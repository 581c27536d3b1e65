"""Defines the search for a group's scale in plain torch. csrc/quant/dynamic/search.inl is its twin.

The search tries several scales, and keeps the one with the least squared error, weighted by each
element's importance. A last bit can decide between two candidates, so every product is rounded by
itself and every sum has a fixed order. The last dimension of `x` holds one group.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import scales
from torch_ops._ops.quant.dynamic import spec as rules
from torch_ops._ops.quant.dynamic.scales import QParams
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops._ops.quant.precision import product, quotient

_RUN = _TOTALS = 32
# An integer trial puts the largest magnitude this many steps beyond the code farthest from zero.
_OFFSETS = (-1.0, -0.25, 0.5, 1.25, 2.0)
# A float format applies its own rule to these multiples of the largest magnitude.
_NVFP4_FACTORS = tuple(6 / level for level in (4, 4.5, 5, 5.5, 6.5, 7))
_MX_FACTORS = (0.5, 2.0)


def _cut(terms: Tensor, most: int) -> Tensor:
    """Pads the last dimension with zeros, and cuts it into pieces of 2^n, up to `most`."""
    size = most
    while size // 2 >= terms.shape[-1]:
        size //= 2
    return torch.unflatten(pad(terms, (0, -terms.shape[-1] % size)), -1, (-1, size))


def _add_halves(terms: Tensor) -> Tensor:
    while terms.shape[-1] > 1:
        first, second = terms.chunk(2, -1)
        terms = first + second
    return terms


def _sum(terms: Tensor) -> Tensor:
    """Sums each group in the order that `kSearchRun` of csrc/quant/dynamic/args.h describes."""
    runs = _add_halves(_cut(terms, _RUN)).squeeze(-1)
    totals, *others = _cut(runs, _TOTALS).unbind(-2)
    for more in others:
        totals = totals + more
    return _add_halves(totals)


def _fitted_scale(x: Tensor, importance: Tensor, spec: Spec) -> Tensor:
    """Fits a scale to the integer codes of each trial by least squares, and returns the best."""
    low, high = x.amin(-1, True), x.amax(-1, True)
    largest = torch.maximum(-low, high)
    best = best_gain = torch.zeros_like(largest)
    for offset in _OFFSETS:
        reach = torch.full_like(largest, offset - spec.quant_min)
        inverse = quotient(reach, largest).clamp(max=torch.finfo(x.dtype).max)
        if spec.quant_min < -spec.quant_max:  # The negative codes reach farther.
            inverse = torch.where(high > -low, -inverse, inverse)
        codes = (x * inverse).clamp(spec.quant_min, spec.quant_max).round()
        weighted = codes * importance
        correlation = _sum(product(weighted, x))
        fit = quotient(correlation, _sum(product(weighted, codes)))
        # The gain is what the fit takes off the weighted sum of the elements' squares.
        gain = fit * correlation
        is_better = gain > best_gain
        best, best_gain = torch.where(is_better, fit, best), torch.where(is_better, gain, best_gain)
    return best


def _candidates(
    x: Tensor, importance: Tensor, spec: Spec, amax: Tensor | None
) -> Iterator[QParams]:
    wide = x.to(compute_dtype(x.dtype))
    if spec.exponent_bits == 0:
        yield scales.near(_fitted_scale(wide, importance, spec), x, spec)
        return
    largest = wide.abs().amax(-1, True)
    if spec.per_tensor and amax is None:
        amax = largest.reshape(-1).amax(0, True)
    for factor in _NVFP4_FACTORS if spec.scale_rule in rules.GLOBAL_RULES else _MX_FACTORS:
        yield scales.find(largest * factor, spec, amax)


def find(
    x: Tensor,
    spec: Spec,
    amax: Tensor | None,
    importance: Tensor | None,
    round_with: Callable[[QParams], Tensor],
) -> QParams:
    """Returns the best qparams of each group. `round_with` gives the output for some qparams.

    The plain rule gives the first candidate. Another replaces it only if its error is less.
    """
    x, real = x.detach(), compute_dtype(x.dtype)
    weights = x.new_ones((), dtype=real) if importance is None else importance

    def error_with(qparams: QParams) -> Tensor:
        error = x.to(real) - round_with(qparams).to(real)
        return _sum(product(error * error, weights))

    best = scales.find(x, spec, amax)
    least = error_with(best)
    for candidate in _candidates(x, weights, spec, amax):
        error = error_with(candidate)
        is_better = error < least
        least = torch.where(is_better, error, least)
        best = best._replace(
            scale=torch.where(is_better, candidate.scale, best.scale),
            inverse=_where(is_better, candidate.inverse, best.inverse),
            block_scale=_where(is_better, candidate.block_scale, best.block_scale),
        )
    return best


def _where(condition: Tensor, chosen: Tensor | None, other: Tensor | None) -> Tensor | None:
    return None if chosen is None or other is None else torch.where(condition, chosen, other)
