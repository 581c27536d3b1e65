"""Implements RoPE for each route."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import fx
from torch_ops._core.checks import check_allocated, check_out_dtype, compute_dtype
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._core.strides import output_strides
from torch_ops._ops.rope import checks, passes, reference
from torch_ops._ops.rope.reference import Options

OP = "rope"


class Call(NamedTuple):
    input: Tensor
    cos: Tensor
    sin: Tensor
    options: Options
    out_dtype: torch.dtype


def kernel_dtype(input: Tensor, out_dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the kernel writes. If it is not `out_dtype`, the caller must cast."""
    return out_dtype if out_dtype is input.dtype else compute_dtype(input.dtype)


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    input = call.input
    if is_eager:
        check_allocated(OP, input=input, cos=call.cos, sin=call.sin)
    cos, sin = checks.for_kernels(call.cos, input.dtype), checks.for_kernels(call.sin, input.dtype)
    dtype = kernel_dtype(input, call.out_dtype)
    args = passes.Forward(input, cos, sin, dtype, output_strides(input), call.options)
    return passes.FORWARD(args, is_eager)["output"].to(call.out_dtype)


def _on_shards(call: Call) -> Tensor:
    shards = Shards(call.input, [call.input.ndim - 1])
    local = call._replace(
        input=shards.local(call.input),
        cos=shards.parameter(call.cos),
        sin=shards.parameter(call.sin),
    )
    return shards.join(serve(ROPE, local))


ROPE: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.cos, call.sin),
    check=lambda call, route: checks.check_tables(OP, call.input, call.cos, call.sin, call.options),
    on_kernels=_on_kernels,
    reference=lambda call: reference.rope(*call),
    stock=lambda call: reference.rope(*call),  # Torch has no op of its own for RoPE.
    on_shards=_on_shards,
)


def rotate(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    per_pair: bool = False,
    out_dtype: torch.dtype | None = None,
    route: Route | None = None,
) -> Tensor:
    """Serves `torch_ops.rope` in Python."""
    if fx.has_proxy(input, cos, sin):
        recorded: Tensor = fx.record_call(
            OP, input, cos, sin, interleaved=interleaved, out_dtype=out_dtype
        )
        return recorded
    options = Options(interleaved, per_pair, False)
    checks.check_types(OP, input, cos, sin, options)
    out_dtype = input.dtype if out_dtype is None else check_out_dtype(OP, out_dtype)
    if out_dtype is torch.float64:  # Only a float64 input is rotated in float64.
        input = input.to(out_dtype)
    return serve(ROPE, Call(input, cos, sin, options, out_dtype), route)
