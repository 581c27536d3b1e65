"""Checks the arguments of a gated activation, and implements the op for each route."""

from typing import NamedTuple

from torch import Tensor

from torch_ops._core import checks, fx
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.activation import passes, reference
from torch_ops._ops.activation.passes import OP
from torch_ops._ops.activation.reference import ACTIVATIONS, Options


class Call(NamedTuple):
    input: Tensor  # the gate, or if `up` is None both factors
    up: Tensor | None
    options: Options


def _check(call: Call, route: Route) -> None:
    input, up = call.input, call.up
    name = "input" if up is None else "gate"
    checks.check_floating(OP, name, input.dtype)
    if not input.is_nested:  # Torch's ops check the shapes of nested tensors themselves.
        checks.check_strided(OP, **{name: input}, up=up)
        if up is not None:
            checks.check_shape(OP, "up", up, tuple(input.shape))
    if up is None:
        passes.check_halves(OP, input)
    else:
        checks.check_beside(OP, "up", up, input, "gate")
        checks.check_dtype(OP, "up", up, input.dtype)


def _on_shards(call: Call) -> Tensor:
    input, up, options = call
    if up is not None:
        shards = Shards(input)
        return shards.join(serve(ACT_AND_MUL, Call(shards.local(input), shards.local(up), options)))
    shards = Shards(input, [input.ndim - 1])
    output = serve(ACT_AND_MUL, Call(shards.local(input), None, options))
    return shards.join(output.contiguous(), (*input.shape[:-1], input.shape[-1] // 2))


ACT_AND_MUL: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.up,),
    check=_check,
    on_kernels=lambda call, is_eager: passes.FORWARD(passes.Forward(*call), is_eager)["output"],
    reference=lambda call: reference.act_and_mul(*call),
    stock=lambda call: reference.act_and_mul(*call),  # Torch has no fused op of its own.
    on_shards=_on_shards,
)


def _options(activation: str, gate_first: bool) -> Options:
    checks.check_activation(OP, activation, tuple(ACTIVATIONS))
    checks.check_flag(OP, "gate_first", gate_first)
    return Options(ACTIVATIONS[activation], gate_first)


def multiply(
    gate: Tensor, up: Tensor, activation: str = "silu", route: Route | None = None
) -> Tensor:
    """Serves `torch_ops.act_and_mul` in Python."""
    if fx.has_proxy(gate, up):
        recorded: Tensor = fx.record_call(OP, gate, up, activation=activation)
        return recorded
    checks.check_tensor(OP, "gate", gate)
    checks.check_tensor(OP, "up", up)
    return serve(ACT_AND_MUL, Call(gate, up, _options(activation, True)), route)


def multiply_halves(input: Tensor, activation: str, gate_first: bool) -> Tensor:
    """Serves `act_and_mul_halves` in Python."""
    checks.check_tensor(OP, "input", input)
    return serve(ACT_AND_MUL, Call(input, None, _options(activation, gate_first)))
