"""Picks what serves a fake-quantization call."""

import torch
from torch import Tensor

from torch_ops._core import compat, nested, routing
from torch_ops._core.checks import reject
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards, unsharded
from torch_ops.quant import checks, ops, reference
from torch_ops.quant.autograd import apply_learned, apply_straight_through
from torch_ops.quant.options import FRACTIONAL, TORCH, QParams


def fake_quantize(
    input: Tensor, qparams: QParams, grad_factor: float | None = None, route: Route | None = None
) -> Tensor:
    """Without a `grad_factor`, the scale and the zero point get no gradient."""
    scale, zero_point = qparams.scale, qparams.zero_point
    learning_factor = grad_factor if grad_factor is not None and _can_learn(qparams) else None
    output: Tensor

    if route is None:
        if routing.runs_eagerly(input, scale, zero_point):
            if learning_factor is not None:
                output = apply_learned(input, scale, zero_point, qparams, learning_factor)
            elif input.requires_grad and torch.is_grad_enabled():
                output = apply_straight_through(input, qparams)
            else:
                output, _ = ops.forward(input, qparams, False)
            return output
        route = routing.route(input, scale, zero_point)

    if input.is_nested:
        return _on_components(input, qparams, grad_factor)
    checks.check_operands(input, qparams)
    if route is Route.SHARDED:
        return _on_shards(input, qparams, grad_factor)
    if route is Route.REFERENCE:  # a tangent does not show in `requires_grad`
        return reference.fake_quantize(input, qparams, grad_factor)
    if route is Route.STOCK:
        # A trace is checked against a second one without grad, and so must not depend on that.
        factor = grad_factor if compat.is_jit_tracing() else learning_factor
        if factor is not None or not _has_stock_op(input, qparams):
            return reference.fake_quantize(input, qparams, factor)
        return reference.if_enabled(qparams, _stock(input, qparams), input)
    strides = torch.empty_like(input, device="meta").stride()
    if learning_factor is not None:
        output = ops.registered_learned_forward(input, strides, learning_factor, *qparams)
    else:
        output, _ = ops.registered_forward(input, strides, *_detached(qparams))
    return output


def _on_components(input: Tensor, qparams: QParams, grad_factor: float | None) -> Tensor:
    if qparams.axis is not None:
        spans_components = qparams.axis < 2
        qparams = qparams._replace(axis=qparams.axis - 1)
    else:
        leading = (t.shape[: max(0, t.ndim - input.ndim + 2)] for t in qparams[:2] if t is not None)
        spans_components = any(size != 1 for sizes in leading for size in sizes)
    if spans_components:
        reject(
            checks.OP,
            "scale and zero_point must not vary along a nested input's first two dimensions",
        )
    return nested.map_components(lambda x: fake_quantize(x, qparams, grad_factor), input)


def _on_shards(input: Tensor, qparams: QParams, grad_factor: float | None) -> Tensor:
    shards = Shards(input, group_size=qparams.group_size)
    scale, zero_point = (shards.parameter(tensor, qparams.axis) for tensor in qparams[:2])
    local = QParams._make((scale, zero_point, *qparams[2:-1], unsharded(qparams.enabled)))
    return shards.join(fake_quantize(shards.local(input), local, grad_factor))


def _can_learn(qparams: QParams) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in qparams[:2])


def _detached(qparams: QParams) -> QParams:
    scale, zero_point = (
        t.detach() if t is not None and t.requires_grad else t for t in qparams[:2]
    )
    return QParams(scale, zero_point, *qparams[2:])


def _has_stock_op(input: Tensor, qparams: QParams) -> bool:
    if compat.is_exporting():  # torch's ops take no dynamic size
        for size in input.shape:
            if not torch.fx.experimental.symbolic_shapes.has_static_value(size):
                return False
    if qparams.axis is None:
        return qparams.rounding == TORCH and all(t is None or t.numel() == 1 for t in qparams[:2])
    return True


def _stock(input: Tensor, qparams: QParams) -> Tensor:
    """ATen's ops, which want a float32 scale and an int32 zero point, or two numbers."""
    scale, zero_point, scale_number, zero_number, axis = _detached(qparams)[:5]
    bounds = qparams.quant_min, qparams.quant_max
    if scale is None and zero_point is None:
        return torch.fake_quantize_per_tensor_affine(
            input, scale_number, round(zero_number), *bounds
        )
    scale = (
        input.new_full((), scale_number, dtype=torch.float32) if scale is None else scale.float()
    )
    if zero_point is None:
        zero_point = torch.full_like(scale, zero_number)
    if qparams.rounding == FRACTIONAL:
        zero_point = zero_point.float()
    else:
        zero_point = (zero_point.round() if zero_point.is_floating_point() else zero_point).int()
    if axis is None:
        return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, *bounds)
    return torch.fake_quantize_per_channel_affine(input, scale, zero_point, axis, *bounds)
