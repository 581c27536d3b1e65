"""Defines static fake quantization in plain torch operations.

These also run wherever no kernel can.

Here `x` is the input, `s` the scale and `z` the zero point, all in the compute dtype. LSQ is
learned step size quantization, which gives `s` and `z` their gradients.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.precision import cast, quotient, reciprocal, rounded
from torch_ops._ops.quant.static.options import FRACTIONAL, MEGENGINE, ONNX, TORCH, QParams


def _spread(parameter: Tensor | None, number: float, x: Tensor, qparams: QParams) -> Tensor:
    """Returns a scale or a zero point in the dtype of `x`, shaped to broadcast against `x`."""
    if parameter is None:
        return torch.full((), number, dtype=x.dtype, device=x.device)
    parameter = rounded(parameter).to(x.dtype)
    if qparams.axis is not None:
        return parameter.reshape((x.shape[qparams.axis],) + (1,) * (x.ndim - qparams.axis - 1))
    if parameter.ndim > x.ndim:
        parameter = parameter.reshape(parameter.shape[parameter.ndim - x.ndim :])
    if qparams.group_size is not None and parameter.ndim > 0 and parameter.shape[-1] > 1:
        return parameter.repeat_interleave(qparams.group_size, -1)[..., : x.shape[-1]]
    return parameter


def _codes(x: Tensor, s: Tensor, z: Tensor, rounding: int) -> Tensor:
    """Returns the integer codes of `x` before they are clamped."""
    if rounding == TORCH:
        return (x * reciprocal(s)).round() + z
    if rounding == FRACTIONAL:
        # This emulates a fused multiply-add: float64 holds the product of two float32 exactly.
        return (x.double() * reciprocal(s).double() + z.double()).to(x.dtype).round()
    steps = quotient(x, s)
    even = steps.round()
    if rounding == MEGENGINE:
        return torch.where((steps - even).abs() == 0.5, steps + steps.sign() / 2, even) + z
    return even + z


class _Rounded(NamedTuple):
    output: Tensor
    # Masks of the codes that lie in the range and outside it. Both are False for a NaN.
    inside: Tensor
    clipped: Tensor
    by_scale: Tensor  # the derivative of the output with respect to the scale, as LSQ defines it


def _round(x: Tensor, s: Tensor, z: Tensor, qparams: QParams) -> _Rounded:
    if qparams.rounding in (TORCH, ONNX):
        z = z.round()
    q = _codes(x, s, z, qparams.rounding)
    clamped = q.clamp(qparams.quant_min, qparams.quant_max)
    inside, clipped = clamped == q, (q < clamped) | (q > clamped)
    output = (clamped - z) * s
    if qparams.rounding == FRACTIONAL and x.is_cpu:  # Torch's CPU kernel does this in float64.
        output = ((clamped.double() - z.double()) * s.double()).to(x.dtype)
    return _Rounded(output, inside, clipped, torch.where(inside, (output - x) / s, clamped - z))


def movement(tensor: Tensor) -> Tensor:
    """Returns zeros that have the derivative of `tensor`.

    Adding them to a result attaches a gradient to it without changing its value.
    """
    return tensor - tensor.detach()


def fake_quantize(input: Tensor, qparams: QParams, grad_factor: float | None = None) -> Tensor:
    """Returns the fake-quantized input, with a straight-through gradient.

    The scale and the zero point get LSQ's gradients only if `grad_factor` is given.
    """
    x = rounded(input.detach()).to(compute_dtype(input.dtype))
    s = _spread(qparams.scale, qparams.scale_number, x, qparams)
    z = _spread(qparams.zero_point, qparams.zero_point_number, x, qparams)
    output, inside, clipped, by_scale = _round(x, s.detach(), z.detach(), qparams)
    if grad_factor is not None:
        counted = inside | clipped
        by_parameters = torch.where(counted, torch.where(counted, by_scale, 0) * movement(s), 0)
        by_parameters = by_parameters - torch.where(clipped, s * movement(z), 0)
        output = output + by_parameters * grad_factor
    output = cast(output, input.dtype) + movement(torch.where(inside, input, 0))
    return if_enabled(qparams, output, input)


def if_enabled(qparams: QParams, on: Tensor, off: Tensor | int) -> Tensor:
    """Returns `off` if the quantizer's switch is off, and else `on`, without a host sync."""
    return on if qparams.enabled is None else torch.where(qparams.enabled.reshape(()) != 0, on, off)


def backward(
    grad: Tensor, input: Tensor, qparams: QParams, grad_factor: float
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of the input, the scale and the zero point.

    This is used when the backward pass is itself differentiated or batched.
    """
    x = input.to(compute_dtype(input.dtype))
    s = _spread(qparams.scale, qparams.scale_number, x, qparams)
    z = _spread(qparams.zero_point, qparams.zero_point_number, x, qparams)
    _, inside, clipped, by_scale = _round(x.detach(), s.detach(), z.detach(), qparams)
    scaled = if_enabled(qparams, grad.to(x.dtype) * grad_factor, 0)
    at_clipped = torch.where(clipped, scaled, 0)
    counted = inside | clipped
    for_scale = torch.where(counted, scaled, 0) * torch.where(counted, by_scale, 0)
    # A clipped output is (bound - z) * s. So the scale's gradient depends on z, and the zero
    # point's on s, which a second derivative has to see.
    return (
        if_enabled(qparams, torch.where(inside, grad, 0), grad),
        _collect(for_scale - at_clipped * movement(z), qparams.scale, qparams),
        _collect(-at_clipped * s, qparams.zero_point, qparams),
    )


def _collect(values: Tensor, parameter: Tensor | None, qparams: QParams) -> Tensor | None:
    """Sums `values` over the elements that share each entry of `parameter`, undoing `_spread`."""
    if parameter is None:
        return None
    if qparams.axis is not None:
        return values.movedim(qparams.axis, -1).sum_to_size(parameter.shape)
    if qparams.group_size is not None and parameter.ndim > 0 and parameter.shape[-1] > 1:
        missing = parameter.shape[-1] * qparams.group_size - values.shape[-1]
        padded = torch.nn.functional.pad(values, (0, missing))
        values = padded.reshape(*values.shape[:-1], parameter.shape[-1], qparams.group_size).sum(-1)
    extra = max(0, parameter.ndim - values.ndim)
    return values.sum_to_size(parameter.shape[extra:]).reshape(parameter.shape)
