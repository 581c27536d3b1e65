"""Checks the arguments of a gated RMS norm, and implements the op for each route."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import fx, routing
from torch_ops._core.checks import (
    check_activation,
    check_allocated,
    check_flag,
    check_residual,
    check_tensor,
    compute_dtype,
)
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.norm import checks, dtypes
from torch_ops._ops.norm import reference as plain
from torch_ops._ops.norm.gated import passes, reference
from torch_ops._ops.norm.gated.passes import OP
from torch_ops._ops.norm.op import PlainNorm, aten_norm, avoid_kernels
from torch_ops._ops.norm.options import ACTIVATIONS, GateOptions


class Call(NamedTuple):
    input: Tensor
    gate: Tensor
    weight: Tensor | None
    out_dtype: torch.dtype
    options: GateOptions
    shape: tuple[int, ...]

    def common_dtype(self) -> torch.dtype:
        """Returns the dtype that the input and the gate are cast to."""
        if self.out_dtype is torch.float64:
            return torch.float64
        return torch.promote_types(self.input.dtype, self.gate.dtype)


def _check(call: Call, route: Route) -> None:
    if route is not Route.STOCK:  # Torch's ops check their own arguments.
        check_residual(OP, call.input, call.gate, "gate")
        checks.check_operands(OP, call.input, call.weight, None, call.options.norm)


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    input, gate, weight = call.input, call.gate, call.weight
    if is_eager:
        check_allocated(OP, input=input, gate=gate, weight=weight)
    common = call.common_dtype()
    dtype = common if call.out_dtype is common else compute_dtype(common)
    if weight is not None and weight.dtype is not dtype:
        weight = weight.to(compute_dtype(dtype))
    args = passes.Forward(input.to(common), gate.to(common), weight, dtype, call.options)
    return passes.FORWARD(args, is_eager)["output"].to(call.out_dtype)


def _unfused(call: Call, norm: PlainNorm) -> Tensor:
    input = call.input.to(call.common_dtype())
    return reference.gated(input, call.gate, call.weight, call.options, call.out_dtype, norm)


def _on_shards(call: Call) -> Tensor:
    shards = Shards(call.input, call.options.norm.axes(call.input))
    local = call._replace(
        input=shards.local(call.input),
        gate=shards.local(call.gate),
        weight=shards.parameter(call.weight),
    )
    return shards.join(serve(GATED_NORM, local))


GATED_NORM: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.gate, call.weight),
    check=_check,
    on_kernels=_on_kernels,
    reference=lambda call: _unfused(call, plain.norm),
    stock=lambda call: _unfused(call, functools.partial(aten_norm, call.shape)),
    on_shards=_on_shards,
)


def normalize(
    input: Tensor,
    gate: Tensor,
    normalized_shape: checks.Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    activation: str = "silu",
    gate_first: bool = False,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    route: Route | None = None,
) -> Tensor:
    """Serves `torch_ops.gated_rms_norm` in Python."""
    if fx.has_proxy(input, gate, weight):
        keywords = {
            "activation": activation,
            "gate_first": gate_first,
            "out_dtype": out_dtype,
            "weight_offset": weight_offset,
        }
        recorded: Tensor = fx.record_call(
            OP, input, gate, normalized_shape, weight, eps, **keywords
        )
        return recorded
    checks.check_tensors(OP, input, weight=weight)
    check_tensor(OP, "gate", gate)
    check_activation(OP, activation, ("silu", "sigmoid"))
    check_flag(OP, "gate_first", gate_first)
    eps = dtypes.default_eps(input.dtype) if eps is None else eps
    eps = checks.check_numbers(OP, eps, weight_offset)
    route = routing.route(input, gate, weight) if route is None else route
    route = avoid_kernels(route) if eps < 0 else route
    out_dtype = dtypes.result_dtype(OP, input, out_dtype, False)
    shape = checks.as_shape(OP, normalized_shape)
    if not input.is_nested:
        checks.locate(OP, input, shape, None)
    options = GateOptions(len(shape), eps, weight_offset, ACTIVATIONS[activation], gate_first)
    weight, _ = dtypes.settle_parameters(input, weight, None, False)
    weight, _ = checks.broadcast_parameters(OP, input, weight, None, options.norm)
    return serve(GATED_NORM, Call(input, gate, weight, out_dtype, options, shape), route)
