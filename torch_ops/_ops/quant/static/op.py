"""Describes fake quantization with given qparams to the router."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import compat, eager, nested
from torch_ops._core.checks import reject
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards, unsharded
from torch_ops._ops.quant.static import checks, passes, reference
from torch_ops._ops.quant.static.options import FRACTIONAL, TORCH, QParams


class Call(NamedTuple):
    input: Tensor
    qparams: QParams
    grad_factor: float | None


def fake_quantize(
    input: Tensor, qparams: QParams, grad_factor: float | None = None, route: Route | None = None
) -> Tensor:
    """Without a `grad_factor`, the scale and the zero point get no gradient."""
    output: Tensor | None = None
    if route is None and not is_dynamo_compiling():
        output = eager.layer.fake_quantize(input, qparams, grad_factor)
    return serve(STATIC, Call(input, qparams, grad_factor), route) if output is None else output


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    input, qparams, factor = call.input, call.qparams, _learning_factor(call)
    strides = passes.output_strides(input)
    if factor is None:
        return passes.STRAIGHT_THROUGH(is_eager, input, strides, _detached(qparams))["output"]
    return passes.LEARNED(is_eager, input, strides, factor, qparams)["output"]


def _stock(call: Call) -> Tensor:
    input, qparams = call.input, call.qparams
    # A trace is checked against a second one without grad, and so must not depend on that.
    factor = call.grad_factor if compat.is_jit_tracing() else _learning_factor(call)
    if factor is not None or not _has_stock_op(input, qparams):
        return reference.fake_quantize(input, qparams, factor)
    return reference.if_enabled(qparams, _atens_op(input, qparams), input)


def _on_components(call: Call) -> Tensor:
    input, qparams, grad_factor = call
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


def _on_shards(call: Call) -> Tensor:
    input, qparams, grad_factor = call
    shards = Shards(input, group_size=qparams.group_size)
    scale, zero_point = (shards.parameter(tensor, qparams.axis) for tensor in qparams[:2])
    local = QParams._make((scale, zero_point, *qparams[2:-1], unsharded(qparams.enabled)))
    return shards.join(fake_quantize(shards.local(input), local, grad_factor))


STATIC = Op(
    lambda call: (call.qparams.scale, call.qparams.zero_point),
    lambda call, _: checks.check_operands(call.input, call.qparams),
    _on_kernels,
    # A tangent does not show in `requires_grad`, so this takes any `grad_factor`.
    lambda call: reference.fake_quantize(*call),
    _stock,
    _on_shards,
    _on_components,
)


def _learning_factor(call: Call) -> float | None:
    learns = any(t is not None and t.requires_grad for t in call.qparams[:2])
    return call.grad_factor if learns and torch.is_grad_enabled() else None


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


def _atens_op(input: Tensor, qparams: QParams) -> Tensor:
    """They want a float32 scale and an int32 zero point, or two numbers."""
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
