"""Checks the arguments of a gated add, and implements the op for each route."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import checks
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.gated_add import passes, reference

OP = "gated_add"


class Call(NamedTuple):
    input: Tensor
    gate: Tensor
    residual: Tensor


def check_gate(op: str, input: Tensor, gate: Tensor) -> None:
    """Checks everything about a gate but its shape."""
    checks.check_strided(op, gate=gate)
    checks.check_beside(op, "gate", gate, input)
    if gate.dtype not in (input.dtype, torch.float32):
        also = "" if input.dtype is torch.float32 else ", or torch.float32"
        checks.reject(
            op, f"gate must have the input's dtype, {input.dtype}{also}, got {gate.dtype}"
        )


def _check(call: Call, route: Route) -> None:
    input, gate, residual = call
    if input.is_nested:  # Torch's ops check nested tensors themselves.
        return
    checks.check_residual(OP, input, residual)
    check_gate(OP, input, gate)
    if not checks.broadcasts_to(gate.shape, input.shape):
        checks.reject(
            OP,
            f"gate of shape {list(gate.shape)} does not broadcast against input, whose shape is "
            f"{list(input.shape)}",
        )


def _on_shards(call: Call) -> Tensor:
    shards = Shards(call.input)
    local = call._replace(
        input=shards.local(call.input),
        gate=shards.parameter(call.gate),
        residual=shards.local(call.residual),
    )
    return shards.join(serve(GATED_ADD, local))


GATED_ADD: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.gate, call.residual),
    check=_check,
    on_kernels=lambda call, is_eager: passes.FORWARD(passes.Forward(*call), is_eager)["output"],
    reference=lambda call: reference.gated_add(*call).contiguous(),
    stock=lambda call: reference.gated_add(*call),
    on_shards=_on_shards,
)


def add(input: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    """Serves `gated_add` in Python."""
    for name, tensor in (("input", input), ("gate", gate), ("residual", residual)):
        checks.check_tensor(OP, name, tensor)
    return serve(GATED_ADD, Call(input, gate, residual))
