"""Checks the arguments of an RMS norm with RoPE, and implements the op for each route."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import fx, routing
from torch_ops._core.checks import (
    check_allocated,
    check_out_dtype,
    check_shape,
    check_strided,
    check_tensor,
    reject,
)
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.norm import checks, dtypes
from torch_ops._ops.norm.op import aten_norm, avoid_kernels
from torch_ops._ops.norm.options import RopeOptions
from torch_ops._ops.norm.passes import check_trailing_dims
from torch_ops._ops.norm.rope import passes, reference
from torch_ops._ops.rope.checks import check_tables, check_types, for_kernels
from torch_ops._ops.rope.op import kernel_dtype

OP = "rms_norm_rope"


class Call(NamedTuple):
    input: Tensor
    cos: Tensor
    sin: Tensor
    weight: Tensor | None
    options: RopeOptions
    out_dtype: torch.dtype

    def normalized_shape(self) -> tuple[int, ...]:
        return tuple(self.input.size(dim) for dim in range(-self.options.dims, 0))


def _check(call: Call, route: Route) -> None:
    check_tables(OP, call.input, call.cos, call.sin, call.options.rope)
    if call.weight is not None:
        check_strided(OP, weight=call.weight)
        check_shape(OP, "weight", call.weight, call.normalized_shape())
        checks.check_parameters(OP, call.input, call.weight, None)


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    input = call.input
    if is_eager:
        check_allocated(OP, input=input, cos=call.cos, sin=call.sin, weight=call.weight)
    cos, sin = for_kernels(call.cos, input.dtype), for_kernels(call.sin, input.dtype)
    dtype = kernel_dtype(input, call.out_dtype)
    args = passes.Forward(input, cos, sin, call.weight, dtype, call.options)
    return passes.FORWARD(args, is_eager)["output"].to(call.out_dtype)


def _stock(call: Call) -> Tensor:
    return reference.norm_rope(*call, functools.partial(aten_norm, call.normalized_shape()))


def _on_shards(call: Call) -> Tensor:
    shards = Shards(call.input, call.options.norm.axes(call.input))
    local = call._replace(
        input=shards.local(call.input),
        cos=shards.parameter(call.cos),
        sin=shards.parameter(call.sin),
        weight=shards.parameter(call.weight),
    )
    return shards.join(serve(NORM_ROPE, local))


NORM_ROPE: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.cos, call.sin, call.weight),
    check=_check,
    on_kernels=_on_kernels,
    reference=lambda call: reference.norm_rope(*call),
    stock=_stock,
    on_shards=_on_shards,
)


def over_dims(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    dims: int,
    weight: Tensor | None,
    eps: float | None,
    weight_offset: float,
    interleaved: bool,
    per_pair: bool,
    out_dtype: torch.dtype | None,
    route: Route | None = None,
) -> Tensor:
    """Serves `normalize_and_rotate` in Python."""
    checks.check_tensors(OP, input, weight=weight)
    eps = dtypes.default_eps(input.dtype) if eps is None else eps
    eps = checks.check_numbers(OP, eps, weight_offset)
    options = RopeOptions(dims, eps, weight_offset, interleaved, per_pair)
    check_types(OP, input, cos, sin, options.rope)
    if dims not in (1, 2):
        reject(OP, f"normalized_shape must be (D,) or (heads, D), but it has {dims} dimensions")
    check_trailing_dims(OP, input, dims)
    route = routing.route(input, cos, sin, weight) if route is None else route
    route = avoid_kernels(route) if eps < 0 else route
    out_dtype = input.dtype if out_dtype is None else check_out_dtype(OP, out_dtype)
    if out_dtype is torch.float64:  # Only a float64 input is normalized in float64.
        input = input.to(out_dtype)
    weight, _ = dtypes.settle_parameters(input, weight, None, False)
    return serve(NORM_ROPE, Call(input, cos, sin, weight, options, out_dtype), route)


def over_shape(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    normalized_shape: checks.Shape,
    weight: Tensor | None = None,
    eps: float | None = None,
    weight_offset: float = 0.0,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    route: Route | None = None,
) -> Tensor:
    """Serves `torch_ops.rms_norm_rope` in Python."""
    if fx.has_proxy(input, cos, sin, weight):
        keywords = {
            "interleaved": interleaved,
            "weight_offset": weight_offset,
            "out_dtype": out_dtype,
        }
        recorded: Tensor = fx.record_call(
            OP, input, cos, sin, normalized_shape, weight, eps, **keywords
        )
        return recorded
    check_tensor(OP, "input", input)
    shape = checks.as_shape(OP, normalized_shape)
    if not input.is_nested or input.layout is torch.jagged:  # The others have no shape.
        checks.locate(OP, input, shape, None)
    rest = weight, eps, weight_offset, interleaved, False, out_dtype, route
    return over_dims(input, cos, sin, len(shape), *rest)
