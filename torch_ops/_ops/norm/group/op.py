"""Checks the arguments of a group norm, and implements the op for each route."""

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
from torch_ops._ops.norm.op import avoid_kernels


class Call(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options

    def in_dtype(self, dtype: torch.dtype) -> "Call":
        """Returns the same call with its tensors cast to `dtype`."""
        dtype = dtypes.common_dtype(dtype, self.weight, self.bias)
        weight, bias = dtypes.cast(self.weight, dtype), dtypes.cast(self.bias, dtype)
        return Call(self.input.to(dtype), weight, bias, self.out_dtype, self.options)


def _check(call: Call, route: Route) -> None:
    if route is Route.STOCK:  # Torch's op checks its own arguments.
        return
    input, weight, bias = call.input, call.weight, call.bias
    checks.check_strided(OP, input=input, weight=weight, bias=bias)
    passes.check_groups(OP, input, call.options.num_groups)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.check_shape(OP, name, parameter, (input.shape[1],))
    norm_checks.check_parameters(OP, input, weight, bias)


def _on_kernels(call: Call, is_eager: bool) -> Tensor:
    if call.out_dtype is torch.float64:  # The kernels compute in float64 only for such an input.
        if is_eager:
            checks.check_allocated(OP, input=call.input, weight=call.weight, bias=call.bias)
        call = call.in_dtype(torch.float64)
    dtype = dtypes.kernel_dtype(call.input, None, call.out_dtype)
    args = passes.Forward(call.input, call.weight, call.bias, dtype, call.options)
    output = passes.FORWARD(args, is_eager)["output"]
    return output if dtype is call.out_dtype else output.to(call.out_dtype)


def _reference(call: Call) -> Tensor:
    call = call.in_dtype(torch.float64) if call.out_dtype is torch.float64 else call
    return reference.group_norm(call.input, call.weight, call.bias, call.options, call.out_dtype)


def _stock(call: Call) -> Tensor:
    options, tensors = call.options, (call.input, call.weight, call.bias)
    # Torch's op needs one dtype throughout, and in 16 bits it would round before the activation.
    if options.silu or any(t is not None and t.dtype is not call.out_dtype for t in tensors):
        widest = torch.promote_types(call.input.dtype, call.out_dtype)
        call = call.in_dtype(checks.compute_dtype(widest))
    # Only the functional form gives per-sample gradients, but it refuses a single value per group.
    per_sample = routing.is_expanded(call.weight) or routing.is_expanded(call.bias)
    group_norm = torch.nn.functional.group_norm if per_sample else torch.group_norm
    output = group_norm(call.input, options.num_groups, call.weight, call.bias, options.eps)
    output = torch.nn.functional.silu(output) if options.silu else output
    return output if output.dtype is call.out_dtype else output.to(call.out_dtype)


def _on_shards(call: Call) -> Tensor:
    shards = Shards(call.input, range(1, call.input.ndim))
    weight, bias = shards.parameter(call.weight, 1), shards.parameter(call.bias, 1)
    local = call._replace(input=shards.local(call.input), weight=weight, bias=bias)
    return shards.join(serve(GROUP_NORM, local))


GROUP_NORM: Op[Call, Tensor] = Op(
    other_tensors=lambda call: (call.weight, call.bias),
    check=_check,
    on_kernels=_on_kernels,
    reference=_reference,
    stock=_stock,
    on_shards=_on_shards,
)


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
    """Serves `torch_ops.group_norm` in Python."""
    if fx.has_proxy(input, weight, bias):
        keywords = {"activation": activation, "out_dtype": out_dtype}
        recorded: Tensor = fx.record_call(OP, input, num_groups, weight, bias, eps, **keywords)
        return recorded
    norm_checks.check_tensors(OP, input, weight=weight, bias=bias)
    if not isinstance(num_groups, checks.INTEGERS) or isinstance(num_groups, bool):
        checks.reject_type(OP, "num_groups", "an integer", num_groups)
    checks.check_activation(OP, activation, (None, "silu"))
    eps = norm_checks.check_numbers(OP, eps)
    route = routing.route(input, weight, bias) if route is None else route
    route = avoid_kernels(route) if eps < 0 else route
    out_dtype = dtypes.result_dtype(OP, input, out_dtype, True)
    weight, bias = dtypes.settle_parameters(input, weight, bias, True)
    options = Options(num_groups, eps, activation is not None)
    return serve(GROUP_NORM, Call(input, weight, bias, out_dtype, options), route)
