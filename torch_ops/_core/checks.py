"""Argument checks that several ops share. Their messages match those of the native ops.

`op` is always the name of the public function, which starts the message.
"""

import numbers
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


def check_shape(op: str, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        reject(op, f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_beside(op: str, name: str, tensor: Tensor, input: Tensor) -> None:
    """Checks that `tensor` is on the same device as `input`."""
    if tensor.device != input.device:
        reject(op, f"{name} is on {tensor.device}, but input is on {input.device}")
