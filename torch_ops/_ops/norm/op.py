"""Settles a norm's arguments, and describes the op to the router."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops._core import fx, routing
from torch_ops._core.checks import check_allocated, compute_dtype
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.norm import checks, dtypes, from_output, passes, reference
from torch_ops._ops.norm.checks import Shape
from torch_ops._ops.norm.options import Options


class Call(NamedTuple):
    """Its result is the output, or with a residual the output and the sum."""

    name: str
    input: Tensor
    residual: Tensor | None
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options
    save_output: bool


def _check(call: Call, route: Route) -> None:
    if route is Route.STOCK:  # which has checks of its own
        return
    if call.residual is not None:
        checks.check_residual(call.name, call.input, call.residual)
    checks.check_operands(call.name, call.input, call.weight, call.bias, call.options)


def _widens(call: Call) -> bool:
    """The kernels compute in float64 only for a float64 input."""
    return call.out_dtype is torch.float64 and call.input.dtype is not torch.float64


def _unfused(call: Call, norm: Callable[..., Tensor], sets_strides: bool = True) -> Any:
    """Adds and widens by torch's ops. `norm` has the arguments of `reference.norm`."""
    x, weight, bias, summed = call.input, call.weight, call.bias, None
    if call.residual is not None:
        summed = x + call.residual
        if sets_strides and not call.options.keeps_format(x):
            summed = summed.contiguous()
        x = summed
    if _widens(call):
        x = x.to(dtypes.common_dtype(torch.float64, weight, bias))
        weight, bias = dtypes.cast(weight, x.dtype), dtypes.cast(bias, x.dtype)
    output = norm(x, weight, bias, call.options, dtypes.kernel_dtype(x, None, call.out_dtype))
    output = output if output.dtype is call.out_dtype else output.to(call.out_dtype)
    return output if summed is None else (output, summed)


def _on_kernels(call: Call, is_eager: bool) -> Any:
    name, input, residual, _, weight, bias, out_dtype, options, save_output = call
    if _widens(call):
        if is_eager:
            check_allocated(name, input=input, residual=residual, weight=weight, bias=bias)

        def norm(x: Tensor, weight: Any, bias: Any, options: Options, dtype: Any) -> Tensor:
            return passes.FORWARD(is_eager, x, None, weight, bias, dtype, options)["output"]

        return _unfused(call, norm)
    dtype = dtypes.kernel_dtype(input, residual, out_dtype)
    if save_output and dtype is out_dtype:
        saved = from_output.norm(is_eager, input, weight, bias, dtype, options)
        if saved is not None:
            return saved
    results = passes.FORWARD(is_eager, input, residual, weight, bias, dtype, options)
    output = results["output"] if dtype is out_dtype else results["output"].to(out_dtype)
    return output if residual is None else (output, results["summed"])


def aten_norm(
    shape: tuple[int, ...], input: Tensor, weight: Any, bias: Any, options: Options, dtype: Any
) -> Tensor:
    """ATen's op, which wants one dtype throughout and the normalized dimensions last."""
    real = dtypes.common_dtype(compute_dtype(input.dtype), weight, bias)
    if options.broadcasts(weight) or options.broadcasts(bias):
        return reference.affine(
            aten_norm(shape, input.to(real), None, None, options, real), weight, bias, options
        )
    offset = weight is not None and options.weight_offset != 0
    if offset or any(t is not None and t.dtype is not dtype for t in (input, weight, bias)):
        input, weight, bias = input.to(real), dtypes.cast(weight, real), dtypes.cast(bias, real)
    if offset:
        weight = weight + options.weight_offset

    axes, last = options.axes(input), list(range(input.ndim - options.dims, input.ndim))
    moved = input if options.trailing else input.movedim(axes, last)
    if options.centered:
        output = torch.nn.functional.layer_norm(moved, shape, weight, bias, options.eps)
    else:
        output = torch.nn.functional.rms_norm(moved, list(shape), weight, options.eps)
    if options.trailing:
        return output
    output = output.movedim(last, axes)
    return output.contiguous() if input.is_contiguous() else output


def _on_shards(call: Call) -> Any:
    name, input, residual, shape, weight, bias, out_dtype, options, save_output = call
    shards = Shards(input, options.axes(input))
    first = 0 if options.broadcasts(weight) or options.broadcasts(bias) else options.axes(input)[0]
    terms = shards.local(input), None if residual is None else shards.local(residual)
    parameters = shards.parameter(weight, first), shards.parameter(bias, first)
    results = serve(NORM, Call(name, *terms, shape, *parameters, out_dtype, options, save_output))
    return shards.join(results) if residual is None else tuple(map(shards.join, results))


NORM = Op(
    lambda call: (call.residual, call.weight, call.bias),
    _check,
    _on_kernels,
    lambda call: _unfused(call, reference.norm),
    lambda call: _unfused(call, functools.partial(aten_norm, call.shape), sets_strides=False),
    _on_shards,
)


def normalize(
    name: str,
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    dim: int | None,
    out_dtype: torch.dtype | None,
    weight_offset: float,
    save_output: bool = False,
    route: Route | None = None,
) -> Any:
    """For the public function `name`."""
    centered = name.endswith("layer_norm")
    if fx.has_proxy(input, residual, weight, bias):
        operands = [input] if residual is None else [input, residual]
        rest = [weight, bias, eps] if centered else [weight, eps]
        keywords = {"dim": dim, "out_dtype": out_dtype, "weight_offset": weight_offset}
        keywords |= {"save_output": save_output} if save_output else {}
        return fx.record_call(name, *operands, normalized_shape, *rest, **keywords)
    checks.check_tensors(name, input, residual=residual, weight=weight, bias=bias)
    checks.check_flag(name, "save_output", save_output)
    if eps is None and not centered:
        eps = dtypes.default_eps(input.dtype)
    eps = checks.check_numbers(name, eps, weight_offset)
    route = routing.route(input, residual, weight, bias) if route is None else route
    if eps < 0 and route in (Route.EAGER, Route.REGISTERED):  # torch allows it; the kernels do not
        route = Route.REFERENCE
    out_dtype = dtypes.result_dtype(name, input, out_dtype, centered)
    weight, bias = dtypes.settle_parameters(input, weight, bias, centered)
    shape = checks.as_shape(name, normalized_shape)
    # A nested tensor has no shape to match.
    is_unchecked = route is Route.STOCK and dim is None
    first = -len(shape) if is_unchecked else checks.locate(name, input, shape, dim)
    options = Options(first, len(shape), eps, weight_offset, centered, dim is None)
    parameters = checks.broadcast_parameters(name, input, weight, bias, options)
    return serve(
        NORM,
        Call(name, input, residual, shape, *parameters, out_dtype, options, save_output),
        route,
    )
