"""Checks the arguments of static fake quantization, and collects them in a `QParams`."""

import math

import torch
from torch import Tensor

from torch_ops._core import checks
from torch_ops._ops.quant.static.options import CONVENTIONS, FRACTIONAL, TORCH, Observation, QParams

OP = "fake_quantize"

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def resolve_axis(input: Tensor, axis: int, name: str = "axis") -> int:
    """Checks that `axis` is a dimension of `input`, and returns its non-negative form."""
    if not isinstance(axis, checks.INTEGERS):
        checks.reject_type(OP, name, "an integer", axis)
    if not -input.ndim <= axis < input.ndim:
        raise IndexError(
            f"torch_ops.{OP}: {name} {axis} is out of range for an input with {input.ndim} "
            "dimensions"
        )
    return axis % input.ndim


def check_input(input: Tensor) -> None:
    checks.check_tensor(OP, "input", input)
    checks.check_strided(OP, input=input)
    checks.check_floating(OP, "input", input.dtype)


def check_grad_factor(grad_factor: float) -> None:
    if not isinstance(grad_factor, checks.NUMBERS):
        checks.reject_type(OP, "grad_factor", "a number", grad_factor)
    if not -math.inf < grad_factor < math.inf:
        checks.reject(OP, f"grad_factor must be finite, got {grad_factor}")


def general_qparams(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    group_size: int | None = None,
    convention: str = "torch",
) -> QParams:
    """Checks the arguments of `fake_quantize`. `check_operands` checks the tensors later."""
    checks.check_tensor(OP, "input", input)
    _check_numbers(input, scale, zero_point, quant_min, quant_max)
    if not isinstance(convention, str):
        checks.reject_type(OP, "convention", "a string", convention)
    if convention not in CONVENTIONS:
        checks.reject(OP, f"convention must be one of {list(CONVENTIONS)}, got {convention!r}")
    if group_size is not None:
        if not isinstance(group_size, checks.INTEGERS):
            checks.reject_type(OP, "group_size", "an integer or None", group_size)
        if not 0 < group_size < 2**63:
            checks.reject(OP, f"group_size must be positive and fit in 64 bits, got {group_size}")
        if input.ndim == 0:
            checks.reject(OP, "group_size needs an input with at least one dimension")
    scale_tensor, scale_number = _split(scale)
    zero_tensor, zero_number = _split(zero_point)
    return QParams(
        scale_tensor,
        zero_tensor,
        scale_number,
        zero_number,
        None,
        quant_min,
        quant_max,
        group_size,
        CONVENTIONS[convention],
    )


def per_tensor_qparams(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | float, quant_min: int, quant_max: int
) -> QParams:
    """Checks the arguments of `fake_quantize_per_tensor_affine`."""
    qparams = general_qparams(input, scale, zero_point, quant_min, quant_max)
    check_one_element("scale", qparams.scale)
    check_one_element("zero_point", qparams.zero_point)
    return qparams


def per_channel_qparams(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> QParams:
    """Checks the arguments of `fake_quantize_per_channel_affine`."""
    checks.check_tensor(OP, "input", input)
    checks.check_tensor(OP, "scale", scale)
    checks.check_tensor(OP, "zero_point", zero_point)
    axis = resolve_axis(input, axis)
    _check_numbers(input, scale, zero_point, quant_min, quant_max)
    rounding = torch_rounding(zero_point, axis)
    return QParams(scale, zero_point, 0.0, 0.0, axis, quant_min, quant_max, None, rounding)


def torch_rounding(zero_point: Tensor, axis: int | None) -> int:
    """Returns the rounding rule of torch's op for these arguments.

    Torch's per-channel op adds a floating zero point before it rounds. In every other case torch
    rounds first.
    """
    return FRACTIONAL if axis is not None and zero_point.is_floating_point() else TORCH


def _split(parameter: Tensor | float) -> tuple[Tensor | None, float]:
    """Returns a scale or a zero point as the tensor and the number that `QParams` has for it."""
    return (parameter, 0.0) if isinstance(parameter, Tensor) else (None, float(parameter))


def check_one_element(name: str, tensor: Tensor | None) -> None:
    if tensor is not None and tensor.numel() != 1:
        checks.reject(OP, f"{name} must have one element, got shape {list(tensor.shape)}")


def _check_numbers(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | float, quant_min: int, quant_max: int
) -> None:
    """Checks the arguments that are numbers. Reading a tensor's values would stall the GPU."""
    for name, bound in (("quant_min", quant_min), ("quant_max", quant_max)):
        if not isinstance(bound, checks.INTEGERS):
            checks.reject_type(OP, name, "an integer", bound)
        if not -(2**63) <= bound < 2**63:
            checks.reject(OP, f"{name} ({bound}) must fit in 64 bits")
    if quant_min > quant_max:
        checks.reject(OP, f"quant_min ({quant_min}) must not exceed quant_max ({quant_max})")
    if not isinstance(scale, Tensor):
        if not isinstance(scale, checks.NUMBERS):
            checks.reject_type(OP, "scale", "a number or a tensor", scale)
        dtype = checks.compute_dtype(input.dtype)
        # Within these limits, a scale and its reciprocal are both finite.
        if not torch.finfo(dtype).tiny <= scale <= torch.finfo(dtype).max:
            checks.reject(OP, f"scale must be positive and finite (a normal {dtype}), got {scale}")
    if not isinstance(zero_point, Tensor):
        if not isinstance(zero_point, checks.NUMBERS):
            checks.reject_type(OP, "zero_point", "a number or a tensor", zero_point)
        if not quant_min <= zero_point <= quant_max:
            checks.reject(
                OP,
                f"zero_point ({zero_point}) must lie between quant_min ({quant_min}) and "
                f"quant_max ({quant_max})",
            )


def check_operands(input: Tensor, qparams: QParams) -> None:
    """Checks the layouts, devices, dtypes and shapes of the input, the scale and the zero point."""
    check_input(input)
    for name, parameter in (("scale", qparams.scale), ("zero_point", qparams.zero_point)):
        if parameter is None:
            continue
        checks.check_strided(OP, **{name: parameter})
        checks.check_beside(OP, name, parameter, input)
        if name == "scale":
            checks.check_floating(OP, name, parameter.dtype)
        elif parameter.dtype not in _INTEGER_DTYPES + checks.FLOATING_DTYPES:
            checks.reject(OP, f"{name} has an unsupported dtype, {parameter.dtype}")
        if qparams.axis is not None:
            checks.check_shape(OP, name, parameter, (input.shape[qparams.axis],))
        elif parameter.numel() != 1:
            _check_broadcast(name, parameter, input, qparams.group_size)


def _check_broadcast(name: str, parameter: Tensor, input: Tensor, group_size: int | None) -> None:
    """Checks that `parameter` broadcasts to the input, or with `group_size` to its groups."""
    segments = list(input.shape)
    if group_size is not None:
        segments[-1] = (segments[-1] + group_size - 1) // group_size
    padded = [1] * (parameter.ndim - input.ndim) + segments
    sizes = zip(reversed(parameter.shape), reversed(padded), strict=False)
    if any(size != 1 and size != expected for size, expected in sizes):
        whose = "the input's" if group_size is None else "the input's groups"
        cause = f"which does not broadcast to {whose}, {segments}"
        checks.reject(OP, f"{name} has shape {list(parameter.shape)}, {cause}")


def check_observation(input: Tensor, step: Observation) -> None:
    """Checks the dtypes, devices and shapes of an observer's buffers."""
    for name in ("eps", "scale", "min_val", "max_val"):
        checks.check_floating(OP, name, getattr(step, name).dtype)
    if step.zero_point.dtype not in _INTEGER_DTYPES:
        checks.check_floating(OP, "a non-integer zero_point", step.zero_point.dtype)
    for name in ("scale", "zero_point", "min_val", "max_val"):
        state = getattr(step, name)
        checks.check_beside(OP, name, state, input)
        if step.axis is None:
            check_one_element(name, state)
        else:
            checks.check_shape(OP, name, state, (input.shape[step.axis],))
