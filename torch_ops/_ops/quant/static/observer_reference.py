"""Defines one step of a min/max observer in plain torch operations.

This code also runs under export, on devices without kernels, and for observers whose state is not
float32. It never branches on a tensor's value, so it can be traced.
"""

import torch
from torch import Tensor

from torch_ops._ops.quant.precision import cast, product, quotient, rounded
from torch_ops._ops.quant.static import options
from torch_ops._ops.quant.static.options import Observation

_SMALLEST_FUSED_CPU_SCALE = 6.1e-5


def observe(input: Tensor, step: Observation) -> None:
    """Updates the observed range from `input`, and then the scale and the zero point, in place."""
    x = cast(rounded(input.detach()), step.min_val.dtype)
    rows = x.reshape(-1) if step.axis is None else x.movedim(step.axis, 0)[..., None].flatten(1)
    is_first = (step.min_val == torch.inf) & (step.max_val == -torch.inf)
    low = _updated(step.min_val, rows.amin(-1), is_first, step, lowest=True)
    high = _updated(step.max_val, rows.amax(-1), is_first, step, lowest=False)
    _assign(step.min_val, low, step.observing)
    _assign(step.max_val, high, step.observing)
    derive = fused_qparams if step.rule >= options.FUSED_AFFINE else _observer_qparams
    scale, zero_point = derive(step.min_val, step.max_val, step)
    _assign(step.scale, scale, step.deriving)
    _assign(step.zero_point, zero_point, step.deriving)


def _assign(state: Tensor, values: Tensor, flag: Tensor) -> None:
    """Copies `values` into `state` if the one-element tensor `flag` is set."""
    values = cast(values, state.dtype).reshape(state.shape)
    state.copy_(torch.where(flag.reshape(()) != 0, values, state))


def _updated(old: Tensor, new: Tensor, is_first: Tensor, step: Observation, lowest: bool) -> Tensor:
    """Returns the running minimum (if `lowest`) or maximum after a batch whose own is `new`."""
    weight = step.averaging_constant
    if weight is None:
        return torch.minimum(old, new) if lowest else torch.maximum(old, new)
    is_fused = step.rule >= options.FUSED_AFFINE
    # Torch's fused CUDA kernel uses a fused multiply-add here, and so does `add` with `alpha`.
    rounds_once = is_fused and old.is_cuda
    gap = rounded(new - old)
    averaged = rounded(old.add(gap, alpha=weight) if rounds_once else old + product(gap, weight))
    return torch.where(old.isinf() if is_fused else is_first, new, averaged)


def _observer_qparams(low: Tensor, high: Tensor, step: Observation) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point that a torch observer's `calculate_qparams` gives."""
    steps = step.quant_max - step.quant_min
    if step.rule == options.FLOAT_QPARAMS:
        scale = rounded(rounded(high - low) / steps)
        scale = torch.where(scale > step.eps, scale, 1)
        return scale, quotient(-low, scale)
    low, high = low.clamp(max=0), high.clamp(min=0)
    if step.rule == options.SYMMETRIC:
        scale = torch.maximum(rounded(torch.maximum(-low, high) / (steps / 2)), step.eps)
        return scale, torch.full_like(scale, step.symmetric_zero_point, dtype=torch.int32)
    scale = torch.maximum(rounded(rounded(high - low) / steps), step.eps)
    return scale, _in_range(step.quant_min - quotient(low, scale).round().double(), step)


def fused_qparams(low: Tensor, high: Tensor, step: Observation) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point that `torch.fused_moving_avg_obs_fake_quant` gives."""
    low, high = low.float(), high.float()
    # The divisor is a tensor, because on CUDA torch divides by a number through its reciprocal.
    steps = torch.full_like(low, step.quant_max - step.quant_min)
    is_centered = (low < 0) & (high > 0)
    if step.rule != options.FUSED_SYMMETRIC:
        is_centered = torch.zeros_like(is_centered)
    codes_above = (steps / 2).floor()
    widest = torch.maximum(quotient(-low, codes_above + 1), quotient(high, codes_above))
    low = torch.where(is_centered, -widest * (codes_above + 1), low).clamp(max=0)
    high = torch.where(is_centered, widest * codes_above, high).clamp(min=0)
    scale = ((high.double() - low.double()) / steps).float()
    scale = torch.where(scale.reciprocal() == torch.inf, 0.1, scale)
    if low.is_cpu:
        raised = scale.clamp(min=_SMALLEST_FUSED_CPU_SCALE)
        is_raised, full, growth = raised > scale, raised * steps, raised / scale
        low, high = (
            torch.where(is_raised & (high == 0), -full, low * growth),
            torch.where(is_raised & (low == 0), full, high * growth),
        )
        scale = raised
    below, above = low.double() / scale.double(), high.double() / scale.double()
    # The zero point comes from the end of the range that gives the smaller rounding error.
    from_low = abs(step.quant_min) - below < abs(step.quant_max) + above
    zero_point = torch.where(from_low, step.quant_min - below, step.quant_max - above)
    zero_point = torch.where(is_centered, (step.quant_min + step.quant_max) / 2, zero_point)
    return scale, _in_range(zero_point, step).round()


def _in_range(zero_point: Tensor, step: Observation) -> Tensor:
    return zero_point.nan_to_num(step.quant_min).clamp(step.quant_min, step.quant_max)
