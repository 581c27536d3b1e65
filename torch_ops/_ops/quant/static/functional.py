"""The public functions of static fake quantization, and the registered ops of the same names."""

from collections.abc import Callable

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
    """Rounds each element of `input` to an integer code, and returns the value of that code.

        code = clamp(round(input / scale) + zero_point, quant_min, quant_max)
        output = (code - zero_point) * scale

    The gradient passes straight through to `input` where the code was not clamped, and is zero
    elsewhere. A scale or a zero point that requires grad gets the gradient of learned step size
    quantization (LSQ).

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a floating tensor that broadcasts to `input`.
        zero_point: A number from `quant_min` to `quant_max`, or a tensor that broadcasts to
            `input`.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.
        group_size: If given, the input's last dimension is split into groups of this size, and the
            last dimension of `scale` and `zero_point` has one entry for each group. The last group
            may be shorter.
        convention: The library whose rounding is reproduced bit for bit: "torch", "onnx" or
            "megengine".
        grad_factor: A factor for the gradients of `scale` and `zero_point`.

    Returns:
        A tensor of the input's shape and dtype. If the input is dense, it has its strides too.

    Example:
        >>> x = torch.tensor([0.3, 0.9, 2.6, 50.0])
        >>> torch_ops.fake_quantize(x, torch.tensor([0.5, 1.0]), 0, -8, 7, group_size=2)
        tensor([0.5000, 1.0000, 3.0000, 7.0000])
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
    """Rounds `input` with a single scale, as `torch.fake_quantize_per_tensor_affine` does.

        code = clamp(round(input / scale) + zero_point, quant_min, quant_max)
        output = (code - zero_point) * scale

    The gradient passes straight through to `input` where the code was not clamped, and is zero
    elsewhere. As in torch, `scale` and `zero_point` get no gradient.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a one-element floating tensor on the input's device.
        zero_point: An integer from `quant_min` to `quant_max`, or a one-element tensor.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.

    Returns:
        A tensor of the input's shape and dtype. If the input is dense, it has its strides too.

    Example:
        >>> x = torch.tensor([-1.0, 0.3, 1.1, 200.0])
        >>> torch_ops.fake_quantize_per_tensor_affine(x, 0.5, 0, 0, 255)
        tensor([  0.0000,   0.5000,   1.0000, 127.5000])
    """
    arguments = input, scale, zero_point, quant_min, quant_max
    output: Tensor | None = None if is_dynamo_compiling() else eager.layer.per_tensor(*arguments)
    return _per_tensor(*arguments) if output is None else output


@scripting.scripted_as(scripting.per_channel)
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """Rounds each channel with its own scale, as `torch.fake_quantize_per_channel_affine` does.

    For the elements whose index along `axis` is c:

        code = clamp(round(input / scale[c]) + zero_point[c], quant_min, quant_max)
        output = (code - zero_point[c]) * scale[c]

    The gradient passes straight through to `input` where the code was not clamped, and is zero
    elsewhere. As in torch, `scale` and `zero_point` get no gradient.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A floating tensor of shape `(input.shape[axis],)` on the input's device.
        zero_point: A tensor of the same shape. If it is floating, it is added before the rounding.
        axis: The dimension of the channels.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.

    Returns:
        A tensor of the input's shape and dtype. If the input is dense, it has its strides too.

    Example:
        >>> x = torch.tensor([[0.7, 1.4], [0.7, 1.4]])
        >>> scale, zero_point = torch.tensor([0.5, 1.0]), torch.zeros(2, dtype=torch.int32)
        >>> torch_ops.fake_quantize_per_channel_affine(x, scale, zero_point, 0, -128, 127)
        tensor([[0.5000, 1.5000],
                [1.0000, 1.0000]])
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


def _per_tensor(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    route: Route | None = None,
) -> Tensor:
    arguments = input, scale, zero_point, quant_min, quant_max
    if fx.has_proxy(input, scale, zero_point):
        return _record("fake_quantize_per_tensor_affine", *arguments)
    qparams = checks.per_tensor_qparams(*arguments)
    # CPU autocast runs torch's op in float32, but only if the scale and the zero point are numbers.
    if qparams.scale is qparams.zero_point is None and torch.is_autocast_enabled("cpu"):
        input = input.float() if input.is_cpu and input.dtype in _NARROW_DTYPES else input
    return op.fake_quantize(input, qparams, route=route)


def _per_channel(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    route: Route | None = None,
) -> Tensor:
    arguments = input, scale, zero_point, axis, quant_min, quant_max
    if fx.has_proxy(input, scale, zero_point):
        return _record("fake_quantize_per_channel_affine", *arguments)
    return op.fake_quantize(input, checks.per_channel_qparams(*arguments), route=route)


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
