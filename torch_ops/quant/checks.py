"""Fake quantization's argument checks. An eager call leaves its tensors to the native op's own."""

import torch
from torch import Tensor

from torch_ops import _checks

OP = "fake_quantize"

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Within these limits, a scale and its reciprocal are both finite in the compute dtype.
_SCALE_LIMITS = {
    dtype: (torch.finfo(dtype).tiny, torch.finfo(dtype).max)
    for dtype in (torch.float32, torch.float64)
}


def resolve_axis(input: Tensor, axis: int) -> int:
    """The non-negative form of `axis`."""
    if not isinstance(axis, _checks.INTEGERS):
        _checks.reject_type(OP, "axis", "an integer", axis)
    if not -input.ndim <= axis < input.ndim:
        raise IndexError(
            f"torch_ops.{OP}: axis {axis} is out of range for an input with {input.ndim} dimensions"
        )
    return axis % input.ndim


def check_numbers(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | float, quant_min: int, quant_max: int
) -> None:
    """Checks what is known on the host. Reading a tensor's values would stall the GPU."""
    for name, bound in (("quant_min", quant_min), ("quant_max", quant_max)):
        if not isinstance(bound, _checks.INTEGERS):
            _checks.reject_type(OP, name, "an integer", bound)
        if not -(2**63) <= bound < 2**63:
            _checks.reject(OP, f"{name} ({bound}) must fit in 64 bits")
    if quant_min > quant_max:
        _checks.reject(OP, f"quant_min ({quant_min}) must not exceed quant_max ({quant_max})")
    if not isinstance(scale, Tensor):
        if not isinstance(scale, _checks.NUMBERS):
            _checks.reject_type(OP, "scale", "a number or a tensor", scale)
        dtype = _checks.compute_dtype(input.dtype)
        smallest, largest = _SCALE_LIMITS[dtype]
        if not smallest <= scale <= largest:
            _checks.reject(OP, f"scale must be positive and finite (a normal {dtype}), got {scale}")
    if not isinstance(zero_point, Tensor):
        if not isinstance(zero_point, _checks.NUMBERS):
            _checks.reject_type(OP, "zero_point", "a number or a tensor", zero_point)
        if not quant_min <= zero_point <= quant_max:
            _checks.reject(
                OP,
                f"zero_point ({zero_point}) must lie between quant_min ({quant_min}) and "
                f"quant_max ({quant_max})",
            )


def check_operands(
    input: Tensor, scale: Tensor | None, zero_point: Tensor | None, axis: int | None
) -> None:
    _checks.check_strided(OP, input=input, scale=scale, zero_point=zero_point)
    _checks.check_floating(OP, "input", input.dtype)
    for name, parameter in (("scale", scale), ("zero_point", zero_point)):
        if parameter is None:
            continue
        _checks.check_beside(OP, name, parameter, input)
        if name == "scale":
            _checks.check_floating(OP, name, parameter.dtype)
        elif parameter.dtype not in _INTEGER_DTYPES + _checks.FLOATING_DTYPES:
            _checks.reject(OP, f"{name} has an unsupported dtype, {parameter.dtype}")
        if axis is not None:
            _checks.check_shape(OP, name, parameter, (input.shape[axis],))
        elif parameter.numel() != 1:
            _checks.reject(OP, f"{name} must have one element, got shape {list(parameter.shape)}")
