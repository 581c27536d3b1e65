"""Argument checks that several ops share. Their messages match those of the native ops.

`op` is always the name of the public function, which starts the message.
"""

import numbers
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The abstract types let NumPy's scalars pass. `isinstance` is slow for them, so the built-in types
# come first.
INTEGERS = (int, numbers.Integral, torch.SymInt)
NUMBERS = (float, int, numbers.Real, torch.SymFloat, torch.SymInt)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which arithmetic on `dtype` is done: float32, or float64 for float64."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def is_integer(value: object) -> bool:
    """Returns whether `value` is an integer other than a bool."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def reject(op: str, message: str) -> NoReturn:
    """Raises RuntimeError, as torch's own ops do, so that a caller's `except` keeps working."""
    raise RuntimeError(f"torch_ops.{op}: {message}")


def reject_type(op: str, name: str, expected: str, value: object) -> NoReturn:
    raise TypeError(f"torch_ops.{op}: {name} must be {expected}, got {type(value).__name__}")


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        reject_type(op, name, "a tensor", value)


def check_flag(op: str, name: str, flag: object) -> None:
    if not isinstance(flag, bool):
        reject_type(op, name, "a bool", flag)


def check_activation(op: str, activation: object, known: tuple[str | None, ...]) -> None:
    if not (activation is None or isinstance(activation, str)) or activation not in known:
        listed = ", ".join(map(repr, known[:-1]))
        reject(op, f"activation must be {listed} or {known[-1]!r}, got {activation!r}")


def check_strided(op: str, **tensors: Tensor | None) -> None:
    """Checks that each tensor is an ordinary one, and not sparse or quantized. None is skipped."""
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_quantized):
            kind = tensor.dtype if tensor.is_quantized else tensor.layout
            reject(op, f"{name} must be an ordinary strided tensor, got a {kind} one")


def check_allocated(op: str, **tensors: Tensor | None) -> None:
    """Checks that each tensor still has its storage. None is skipped.

    Sharded training frees the storage of parameters, and torch crashes if it copies such a tensor.
    """
    for name, tensor in tensors.items():
        if tensor is not None and tensor.numel() and not tensor.untyped_storage().nbytes():
            reject(op, f"{name} reaches past the end of its storage, which has 0 bytes")


def check_floating(op: str, name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATING_DTYPES:
        reject(op, f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_out_dtype(op: str, out_dtype: torch.dtype) -> torch.dtype:
    """Checks an `out_dtype` that is not None, and returns it."""
    if not isinstance(out_dtype, torch.dtype):
        reject_type(op, "out_dtype", "a torch.dtype or None", out_dtype)
    check_floating(op, "out_dtype", out_dtype)
    return out_dtype


def check_dtype(op: str, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        reject(op, f"{name} must have dtype {dtype}, got {tensor.dtype}")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Tells whether a tensor of this shape can be expanded to `target`."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(own == 1 or own == size for own, size in pairs)


def check_shape(op: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        reject(op, f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_beside(
    op: str, name: str, tensor: Tensor, input: Tensor, input_name: str = "input"
) -> None:
    """Checks that `tensor` is on the same device as `input`."""
    if tensor.device != input.device:
        reject(op, f"{name} is on {tensor.device}, but {input_name} is on {input.device}")


def check_residual(op: str, input: Tensor, residual: Tensor, name: str = "residual") -> None:
    """Checks that a residual, or a gate, has the input's shape and a dtype that goes with it."""
    check_strided(op, input=input, **{name: residual})
    check_floating(op, "input", input.dtype)
    check_beside(op, name, residual, input)
    check_shape(op, name, residual, tuple(input.shape))
    if residual.dtype is not input.dtype and {input.dtype, residual.dtype} not in (
        {torch.float32, torch.float16},
        {torch.float32, torch.bfloat16},
    ):
        reject(
            op,
            f"{name} must have the input's dtype, {input.dtype}, unless one is torch.float32 and "
            f"the other has 16 bits, got {residual.dtype}",
        )
