"""Settles a group norm's arguments, and describes the op to the router."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import checks, fx, routing
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.norm import checks as norm_checks
from torch_ops._ops.norm import dtypes
from torch_ops._ops.norm.group import passes, reference
from torch_ops._ops.norm.group.passes import OP
from torch_ops._ops.norm.group.reference import Options


class Call(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options

    def in_dtype(self, dtype: torch.dtype) -> "Call":
        dtype = dtypes.common_dtype(dtype, self.weight, self.bias)
        weight, bias = dtypes.cast(self.weight, dtype), dtypes.cast(self.bias, dtype)
        return Call(self.input.to(dtype), weight, bias, self.out_dtype, self.options)


def _check(call: Call, route: Route) -> None:
    if route is Route.STOCK:  # which has checks of its own
        return
    input, weight, bias, _, options = call
    checks.check_strided(OP, input=input, weight=weight, bias=bias)
    passes.check_groups(OP, input, options.num_groups)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.check_shape(OP, name, parameter, (input.shape[1],))
    norm_checks.check_parameters(OP, input, weight, bias)


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    if call.out_dtype is torch.float64:  # which the kernels compute in only for such an input
        if is_eager:
            checks.check_allocated(OP, input=call.input, weight=call.weight, bias=call.bias)
        call = call.in_dtype(torch.float64)
    dtype = dtypes.kernel_dtype(call.input, None, call.out_dtype)
    output = passes.FORWARD(is_eager, *call[:3], dtype, call.options)["output"]
    return output if dtype is call.out_dtype else output.to(call.out_dtype)


def _reference(call: Call) -> Tensor:
    call = call.in_dtype(torch.float64) if call.out_dtype is torch.float64 else call
    return reference.group_norm(*call[:3], call.options, call.out_dtype)


def _stock(call: Call) -> Tensor:
    """ATen's op, which wants one dtype throughout, and would round before the activation."""
    num_groups, eps, silu = call.options
    if silu or any(t is not None and t.dtype is not call.out_dtype for t in call[:3]):
        call = call.in_dtype(
            checks.compute_dtype(torch.promote_types(call.input.dtype, call.out_dtype))
        )
    # Only the functional form gives per-sample gradients, but it refuses a single value per group.
    per_sample = routing.is_expanded(call.weight) or routing.is_expanded(call.bias)
    group_norm = torch.nn.functional.group_norm if per_sample else torch.group_norm
    output = group_norm(call.input, num_groups, call.weight, call.bias, eps)
    output = torch.nn.functional.silu(output) if silu else output
    return output if output.dtype is call.out_dtype else output.to(call.out_dtype)


def _on_shards(call: Call) -> Tensor:
    shards = Shards(call.input, range(1, call.input.ndim))
    parameters = shards.parameter(call.weight, 1), shards.parameter(call.bias, 1)
    return shards.join(serve(GROUP_NORM, Call(shards.local(call.input), *parameters, *call[3:])))


GROUP_NORM = Op(lambda call: call[1:3], _check, _on_kernels, _reference, _stock, _on_shards)


def normalize(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    route: Route | None = None,
) -> Tensor:
    if fx.has_proxy(input, weight, bias):
        keywords = {"activation": activation, "out_dtype": out_dtype}
        recorded: Tensor = fx.record_call(OP, input, num_groups, weight, bias, eps, **keywords)
        return recorded
    norm_checks.check_tensors(OP, input, weight=weight, bias=bias)
    if not isinstance(num_groups, checks.INTEGERS) or isinstance(num_groups, bool):
        checks.reject_type(OP, "num_groups", "an integer", num_groups)
    norm_checks.check_activation(OP, activation, (None, "silu"))
    eps = norm_checks.check_numbers(OP, eps)
    route = routing.route(input, weight, bias) if route is None else route
    if eps < 0 and route in (Route.EAGER, Route.REGISTERED):  # torch allows it; the kernels do not
        route = Route.REFERENCE
    out_dtype = dtypes.result_dtype(OP, input, out_dtype, True)
    parameters = dtypes.settle_parameters(input, weight, bias, True)
    options = Options(num_groups, eps, activation is not None)
    output: Tensor = serve(GROUP_NORM, Call(input, *parameters, out_dtype, options), route)
    return output
