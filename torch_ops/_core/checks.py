"""Argument checks that several ops share. The messages follow those of the native ops."""

import numbers
from typing import NoReturn

import torch
from torch import Tensor

FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The built-in types come first because the abstract ones, there for NumPy's scalars, test slowly.
INTEGERS = (int, numbers.Integral, torch.SymInt)
NUMBERS = (float, int, numbers.Real, torch.SymFloat, torch.SymInt)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` is done."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def is_integer(value: object) -> bool:
    """A bool does not count."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def reject(op: str, message: str) -> NoReturn:
    """Raises the type that torch's op raises, so that a caller's handler goes on working."""
    raise RuntimeError(f"torch_ops.{op}: {message}")


def reject_type(op: str, name: str, expected: str, value: object) -> NoReturn:
    raise TypeError(f"torch_ops.{op}: {name} must be {expected}, got {type(value).__name__}")


def check_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        reject_type(op, name, "a tensor", value)


def check_strided(op: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_quantized):
            kind = tensor.dtype if tensor.is_quantized else tensor.layout
            reject(op, f"{name} must be an ordinary strided tensor, got a {kind} one")


def check_allocated(op: str, **tensors: Tensor | None) -> None:
    """Sharded training frees a tensor's storage, and torch's copy of such a tensor crashes."""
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
    if tensor.device != input.device:
        reject(op, f"{name} is on {tensor.device}, but input is on {input.device}")
