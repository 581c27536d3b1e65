"""Decides which dtypes a norm reads and writes, given autocast and `out_dtype`."""

import torch
from torch import Tensor

from torch_ops._core import checks, compat, routing


def cast(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Casts a floating parameter. Any other is returned unchanged, so that the checks reject it."""
    if parameter is None or parameter.dtype is dtype or not parameter.is_floating_point():
        return parameter
    return parameter.to(dtype)


def common_dtype(wanted: torch.dtype, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """Returns the dtype to cast a norm's operands to, which is normally `wanted`.

    Torch wraps a parameter in an `ExpandedWeight` to compute per-sample gradients. Such a parameter
    cannot be cast, so the other operands take its dtype instead.
    """
    for parameter in (weight, bias):
        if parameter is not None and routing.is_expanded(parameter):
            return parameter.dtype
    return wanted


def default_eps(dtype: torch.dtype) -> float:
    """Returns what `eps=None` means in torch's `rms_norm`: the epsilon of the compute dtype."""
    return 2.0**-52 if dtype is torch.float64 else 2.0**-23


def result_dtype(
    op: str, input: Tensor, out_dtype: torch.dtype | None, centered: bool
) -> torch.dtype:
    """Checks `out_dtype`, and returns the output's dtype. `centered` is False for an RMS norm."""
    checks.check_floating(op, "input", input.dtype)
    if out_dtype is not None:
        return checks.check_out_dtype(op, out_dtype)
    return torch.float32 if _autocasts(input, centered) else input.dtype


def _autocasts(input: Tensor, centered: bool) -> bool:
    """Returns whether autocast would run torch's own norm in float32."""
    return (
        input.is_cuda
        and input.dtype is not torch.float64
        and (centered or compat.AUTOCASTS_RMS_NORM)
        and torch.is_autocast_enabled("cuda")
    )


def settle_parameters(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, centered: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Casts parameters whose dtype torch accepts and the kernels do not.

    The kernels take parameters in the input's dtype or in float32, and convert them as they read.
    """
    dtypes = [p.dtype for p in (weight, bias) if p is not None]
    if all(dtype is input.dtype for dtype in dtypes):
        return weight, bias
    # Torch's rms_norm takes a weight of any floating dtype. Under autocast, its layer_norm takes
    # any floating dtype but float64.
    if not centered or (_autocasts(input, centered) and torch.float64 not in dtypes):
        dtype = common_dtype(checks.compute_dtype(input.dtype), weight, bias)
        return cast(weight, dtype), cast(bias, dtype)
    return weight, bias


def kernel_dtype(input: Tensor, residual: Tensor | None, out_dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the kernel writes. If it is not `out_dtype`, the caller must cast.

    A kernel converts only between float32 and one 16-bit type.
    """
    narrowest = input.dtype if residual is None or input.itemsize == 2 else residual.dtype
    if narrowest in (out_dtype, torch.float32):
        return out_dtype
    return checks.compute_dtype(narrowest)
