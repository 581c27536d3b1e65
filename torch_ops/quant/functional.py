"""The fake-quantization functions: they check their numbers, and pick what serves the call."""

import torch
from torch import Tensor

from torch_ops import _checks, _routing
from torch_ops._routing import Route
from torch_ops.quant import checks, ops, reference
from torch_ops.quant.autograd import FakeQuantizeFunction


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
    return _per_tensor(input, scale, zero_point, quant_min, quant_max)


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
    return _per_channel(input, scale, zero_point, axis, quant_min, quant_max)


def _per_tensor(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    quant_min: int,
    quant_max: int,
    route: Route | None = None,
) -> Tensor:
    _checks.check_tensor(checks.OP, "input", input)
    return _fake_quantize(input, scale, zero_point, None, quant_min, quant_max, route)


def _per_channel(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    route: Route | None = None,
) -> Tensor:
    _checks.check_tensor(checks.OP, "input", input)
    _checks.check_tensor(checks.OP, "scale", scale)
    _checks.check_tensor(checks.OP, "zero_point", zero_point)
    axis = checks.resolve_axis(input, axis)
    return _fake_quantize(input, scale, zero_point, axis, quant_min, quant_max, route)


def _split(parameter: Tensor | float) -> tuple[Tensor | None, float]:
    """A tensor, or a number. As in torch, a scale or a zero point gets no gradient."""
    if not isinstance(parameter, Tensor):
        return None, float(parameter)
    return parameter.detach() if parameter.requires_grad else parameter, 0.0


def _fake_quantize(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    axis: int | None,
    quant_min: int,
    quant_max: int,
    route: Route | None,
) -> Tensor:
    checks.check_numbers(input, scale, zero_point, quant_min, quant_max)
    scale_tensor, scale_number = _split(scale)
    zero_tensor, zero_number = _split(zero_point)
    grids = ops.Grids(
        scale_tensor, zero_tensor, scale_number, zero_number, axis, quant_min, quant_max
    )
    output: Tensor

    if route is None:
        if _routing.runs_eagerly(input, scale_tensor, zero_tensor):
            if input.requires_grad and torch.is_grad_enabled():
                output = FakeQuantizeFunction.apply(input, grids)
                return output
            return ops.forward(input, grids, False)[0]
        route = _routing.route(input, scale_tensor, zero_tensor)

    checks.check_operands(input, scale_tensor, zero_tensor, axis)
    if route is Route.REFERENCE:
        return reference.fake_quantize(input, scale, zero_point, axis, quant_min, quant_max)
    if route is Route.STOCK:
        return _stock(input, grids)
    strides = torch.empty_like(input, device="meta").stride()
    output, _ = ops.registered_forward(input, strides, *grids)
    return output


def _stock(input: Tensor, grids: ops.Grids) -> Tensor:
    """ATen's ops, which want a float32 scale and an int32 zero point, or two numbers."""
    scale, zero_point, scale_number, zero_number, axis, *bounds = grids
    if scale is None and zero_point is None:
        return torch.fake_quantize_per_tensor_affine(
            input, scale_number, round(zero_number), *bounds
        )
    scale = (
        input.new_full((), scale_number, dtype=torch.float32) if scale is None else scale.float()
    )
    if zero_point is None:
        zero_point = torch.full_like(scale, zero_number)
    if not zero_point.is_floating_point():
        zero_point = zero_point.int()
    elif axis is None:
        zero_point = zero_point.round().int()
    else:
        zero_point = zero_point.float()
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, *bounds)
    return torch.fake_quantize_per_channel_affine(input, scale, zero_point, axis, *bounds)


_routing.define_public_op(
    "fake_quantize_per_tensor_affine(Tensor input, float scale, int zero_point, int quant_min, "
    "int quant_max) -> Tensor",
    _per_tensor,
)
_routing.define_public_op(
    "fake_quantize_per_tensor_affine.tensor_qparams(Tensor input, Tensor scale, Tensor zero_point, "
    "int quant_min, int quant_max) -> Tensor",
    _per_tensor,
)
_routing.define_public_op(
    "fake_quantize_per_channel_affine(Tensor input, Tensor scale, Tensor zero_point, int axis, "
    "int quant_min, int quant_max) -> Tensor",
    _per_channel,
)
