"""Implements fake quantization with a given scale and zero point for each route."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import compat, eager, nested, routing
from torch_ops._core.checks import reject
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards, unsharded
from torch_ops._core.strides import output_strides
from torch_ops._ops.quant.static import checks, onnx_nodes, passes, reference
from torch_ops._ops.quant.static.options import FRACTIONAL, TORCH, QParams


class Call(NamedTuple):
    input: Tensor
    qparams: QParams
    grad_factor: float | None


def fake_quantize(
    input: Tensor, qparams: QParams, grad_factor: float | None = None, route: Route | None = None
) -> Tensor:
    """Rounds to `qparams`. Without a `grad_factor`, scale and zero point get no gradient."""
    if route is None and not is_dynamo_compiling():
        output = eager.layer.fake_quantize(input, qparams, grad_factor)
        if output is not None:
            return output
    return serve(STATIC, Call(input, qparams, grad_factor), route)


def _given_tensors(qparams: QParams) -> list[Tensor]:
    """Returns the scale and the zero point, as far as they are tensors and not numbers."""
    return [tensor for tensor in (qparams.scale, qparams.zero_point) if tensor is not None]


def _active_grad_factor(call: Call) -> float | None:
    """Returns the call's `grad_factor`, or None if no scale or zero point needs a gradient."""
    learns = any(tensor.requires_grad for tensor in _given_tensors(call.qparams))
    return call.grad_factor if learns and torch.is_grad_enabled() else None


def _detached(qparams: QParams) -> QParams:
    tensors = qparams.scale, qparams.zero_point
    scale, zero_point = [t.detach() if t is not None and t.requires_grad else t for t in tensors]
    return qparams.with_tensors(scale, zero_point, qparams.enabled)


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    input, qparams, grad_factor = call.input, call.qparams, _active_grad_factor(call)
    strides = output_strides(input)
    if grad_factor is not None:
        learned = passes.LearnedForward(input, strides, grad_factor, qparams)
        return passes.LEARNED(learned, is_eager)["output"]
    args = passes.Forward(input, strides, _detached(qparams))
    return passes.STRAIGHT_THROUGH(args, is_eager)["output"]


def _has_aten_op(input: Tensor, qparams: QParams) -> bool:
    if compat.is_exporting():  # Torch's ops cannot be exported with a dynamic size.
        for size in input.shape:
            if not torch.fx.experimental.symbolic_shapes.has_static_value(size):
                return False
    if routing.is_exporting_to_onnx():
        is_translated = (qparams.quant_min, qparams.quant_max) in onnx_nodes.TRANSLATED_RANGES
        if not is_translated or qparams.rounding == FRACTIONAL:
            return False
    if qparams.axis is None:
        return qparams.rounding == TORCH and all(t.numel() == 1 for t in _given_tensors(qparams))
    return True


def _aten_fake_quantize(input: Tensor, qparams: QParams) -> Tensor:
    """Calls torch's op, which needs two numbers, or a float32 scale and a zero point tensor."""
    qparams = _detached(qparams)
    scale, zero_point = qparams.scale, qparams.zero_point
    bounds = qparams.quant_min, qparams.quant_max
    if scale is None and zero_point is None:
        numbers = qparams.scale_number, round(qparams.zero_point_number)
        return torch.fake_quantize_per_tensor_affine(input, *numbers, *bounds)
    if scale is None:
        scale = input.new_full((), qparams.scale_number, dtype=torch.float32)
    else:
        scale = scale.float()
    if zero_point is None:
        zero_point = torch.full_like(scale, qparams.zero_point_number)
    if qparams.rounding == FRACTIONAL:
        zero_point = zero_point.float()
    else:
        zero_point = (zero_point.round() if zero_point.is_floating_point() else zero_point).int()
    if qparams.axis is None:
        return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, *bounds)
    return torch.fake_quantize_per_channel_affine(input, scale, zero_point, qparams.axis, *bounds)


def _stock(call: Call) -> Tensor:
    input, qparams = call.input, call.qparams
    # torch.jit.trace compares its trace with a second one that it takes without grad, so the choice
    # of ops must not depend on the grad mode there.
    grad_factor = call.grad_factor if compat.is_jit_tracing() else _active_grad_factor(call)
    if grad_factor is None and _has_aten_op(input, qparams):
        return reference.if_enabled(qparams, _aten_fake_quantize(input, qparams), input)
    takes_nodes = routing.is_exporting_to_onnx() and not compat.is_jit_tracing()
    if takes_nodes and (dtype := onnx_nodes.code_dtype(input, qparams)):
        return reference.if_enabled(qparams, onnx_nodes.fake_quantize(input, qparams, dtype), input)
    return reference.fake_quantize(input, qparams, grad_factor)


def _on_components(call: Call) -> Tensor:
    input, qparams = call.input, call.qparams
    if qparams.axis is not None:
        spans_components = qparams.axis < 2
        qparams = qparams._replace(axis=qparams.axis - 1)
    else:
        leading = (t.shape[: max(0, t.ndim - input.ndim + 2)] for t in _given_tensors(qparams))
        spans_components = any(size != 1 for sizes in leading for size in sizes)
    if spans_components:
        reject(
            checks.OP,
            "scale and zero_point must not vary along a nested input's first two dimensions",
        )
    return nested.map_components(lambda x: fake_quantize(x, qparams, call.grad_factor), input)


def _on_shards(call: Call) -> Tensor:
    qparams = call.qparams
    shards = Shards(call.input, group_size=qparams.group_size)
    local = qparams.with_tensors(
        scale=shards.parameter(qparams.scale, qparams.axis),
        zero_point=shards.parameter(qparams.zero_point, qparams.axis),
        enabled=unsharded(qparams.enabled),
    )
    return shards.join(fake_quantize(shards.local(call.input), local, call.grad_factor))


STATIC: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.qparams.scale, call.qparams.zero_point),
    check=lambda call, route: checks.check_operands(call.input, call.qparams),
    on_kernels=_on_kernels,
    # `requires_grad` does not show a forward-mode tangent, so the reference always gets the factor.
    reference=lambda call: reference.fake_quantize(call.input, call.qparams, call.grad_factor),
    stock=_stock,
    on_shards=_on_shards,
    on_components=_on_components,
)
