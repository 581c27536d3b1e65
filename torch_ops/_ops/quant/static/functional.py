"""The public fake-quantization functions, and their registered ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import eager, fx, scripting
from torch_ops._core.registration import define_public_op
from torch_ops._core.routing import Route
from torch_ops._ops.quant.static import checks, op

_NARROW_DTYPES = (torch.float16, torch.bfloat16)
_record: Callable[..., Tensor] = fx.record_call


def fake_quantize(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    *,
    group_size: int | None = None,
    convention: str = "torch",
    grad_factor: float = 1.0,
) -> Tensor:
    """Rounds each element of `input` to an integer code, and returns the value that it stands for.

    The result is `(clamp(round(input / scale) + zero_point, quant_min, quant_max) - zero_point) *
    scale`. The gradient passes straight through to `input` wherever nothing was clipped. A scale or
    a zero point that requires grad gets LSQ's gradient.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a floating tensor that broadcasts to `input`.
        zero_point: A number in the quantized range, or a tensor that broadcasts to `input`.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.
        group_size: With it, the last dimension of `scale` and `zero_point` counts groups of this
            many elements of the input's. The last group may be short.
        convention: Whose rounding to repeat bit for bit: "torch", "onnx" or "megengine".
        grad_factor: Multiplies the gradients of `scale` and `zero_point`.

    Returns:
        A tensor of the input's shape and dtype, and of its strides if it is dense.
    """
    if fx.has_proxy(input, scale, zero_point):
        keywords = {"group_size": group_size, "convention": convention, "grad_factor": grad_factor}
        return _record("fake_quantize", input, scale, zero_point, quant_min, quant_max, **keywords)
    return _general(
        input, scale, zero_point, quant_min, quant_max, group_size, convention, grad_factor
    )


@scripting.scripted_as(scripting.per_tensor)
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | int, quant_min: int, quant_max: int
) -> Tensor:
    """Rounds `input` to one integer grid, as `torch.fake_quantize_per_tensor_affine` does.

    The result is `(clamp(round(input / scale) + zero_point, quant_min, quant_max) - zero_point) *
    scale`. The gradient passes straight through to `input` wherever nothing was clipped.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a one-element floating tensor on the input's device.
        zero_point: An integer in the quantized range, or a one-element tensor.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.

    Returns:
        A tensor of the input's shape and dtype, and of its strides if it is dense.
    """
    arguments = input, scale, zero_point, quant_min, quant_max
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.per_tensor(*arguments)
    return _per_tensor(*arguments) if output is None else output


@scripting.scripted_as(scripting.per_channel)
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """Rounds each channel to its own grid, as `torch.fake_quantize_per_channel_affine` does.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A floating tensor of shape `(input.shape[axis],)` on the input's device.
        zero_point: A tensor of the same shape. A floating one is added before rounding.
        axis: The dimension that counts channels.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.

    Returns:
        A tensor of the input's shape and dtype, and of its strides if it is dense.
    """
    arguments = input, scale, zero_point, axis, quant_min, quant_max
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.per_channel(*arguments)
    return _per_channel(*arguments) if output is None else output


def _general(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    group_size: int | None = None,
    convention: str = "torch",
    grad_factor: float = 1.0,
    route: Route | None = None,
) -> Tensor:
    qparams = checks.general_qparams(
        input, scale, zero_point, quant_min, quant_max, group_size, convention
    )
    checks.check_grad_factor(grad_factor)
    return op.fake_quantize(input, qparams, grad_factor, route=route)


def _per_tensor(*arguments: Any, route: Route | None = None) -> Tensor:
    if fx.has_proxy(*arguments[:3]):
        return _record("fake_quantize_per_tensor_affine", *arguments)
    input, qparams = arguments[0], checks.per_tensor_qparams(*arguments)
    # CPU autocast runs torch's op in float32, but only its form with two numbers.
    if qparams.scale is qparams.zero_point is None and torch.is_autocast_enabled("cpu"):
        input = input.float() if input.is_cpu and input.dtype in _NARROW_DTYPES else input
    return op.fake_quantize(input, qparams, route=route)


def _per_channel(*arguments: Any, route: Route | None = None) -> Tensor:
    if fx.has_proxy(*arguments[:3]):
        return _record("fake_quantize_per_channel_affine", *arguments)
    return op.fake_quantize(arguments[0], checks.per_channel_qparams(*arguments), route=route)


define_public_op(
    "fake_quantize(Tensor input, Tensor scale, Tensor zero_point, int quant_min, int quant_max, *, "
    'int? group_size=None, str convention="torch", float grad_factor=1.0) -> Tensor',
    _general,
)
define_public_op(
    "fake_quantize_per_tensor_affine(Tensor input, float scale, int zero_point, int quant_min, "
    "int quant_max) -> Tensor",
    _per_tensor,
)
define_public_op(
    "fake_quantize_per_tensor_affine.tensor_qparams(Tensor input, Tensor scale, Tensor zero_point, "
    "int quant_min, int quant_max) -> Tensor",
    _per_tensor,
)
define_public_op(
    "fake_quantize_per_channel_affine(Tensor input, Tensor scale, Tensor zero_point, int axis, "
    "int quant_min, int quant_max) -> Tensor",
    _per_channel,
)
