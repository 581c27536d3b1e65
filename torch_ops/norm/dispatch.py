"""Settles a norm's arguments, and picks what serves the call."""

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torch_ops._core import fx, routing
from torch_ops._core.checks import check_allocated, check_strided, compute_dtype
from torch_ops._core.compat import may_autocast
from torch_ops._core.routing import Route, runs_eagerly
from torch_ops._core.sharding import Shards
from torch_ops.norm import autograd, checks, dtypes, ops, reference
from torch_ops.norm.checks import Shape
from torch_ops.norm.options import Options

_CENTERED = frozenset({"layer_norm", "add_layer_norm"})


@functools.lru_cache(maxsize=64)
def _usual_options(eps: float, weight_offset: float, centered: bool, trailing: bool) -> Options:
    """Looking them up takes less time than building them, which every eager call would pay."""
    return Options(-1, 1, eps, weight_offset, centered, trailing)


def _is_like(residual: Tensor, input: Tensor) -> bool:
    return (
        residual.dtype is input.dtype
        and residual.shape == input.shape
        and residual.device == input.device
    )


def _eager(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    out_dtype: torch.dtype,
) -> Any:
    """The output, or with a residual the output and the sum."""
    if is_grad_enabled() and (
        input.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    ):
        return autograd.apply(input, residual, weight, bias, options, out_dtype)
    results = ops.forward(input, residual, weight, bias, options, out_dtype, False)
    return results[0] if residual is None else results[:2]


def _stock(
    op: str,
    input: Tensor,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
) -> Tensor:
    """ATen's op, which wants one dtype throughout and the normalized dimensions last."""
    offset = weight is not None and options.weight_offset != 0
    if offset or any(t is not None and t.dtype is not dtype for t in (input, weight, bias)):
        dtype = compute_dtype(input.dtype)
        input, weight, bias = input.to(dtype), dtypes.cast(weight, dtype), dtypes.cast(bias, dtype)
    if offset and weight is not None:
        weight = weight + options.weight_offset

    axes, last = options.axes(input), list(range(input.ndim - options.dims, input.ndim))
    moved = input if options.trailing else input.movedim(axes, last)
    shape = checks.as_shape(op, normalized_shape)
    if options.centered:
        output = torch.nn.functional.layer_norm(moved, shape, weight, bias, options.eps)
    else:
        output = torch.nn.functional.rms_norm(moved, list(shape), weight, options.eps)
    if options.trailing:
        return output
    output = output.movedim(last, axes)
    return output.contiguous() if input.is_contiguous() else output


def normalize(
    op: str,
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    dim: int | None,
    out_dtype: torch.dtype | None,
    weight_offset: float,
    route: Route | None = None,
) -> Any:
    """The output, or with a residual the output and the sum."""
    centered = op in _CENTERED
    eager = route is None and runs_eagerly(input, weight, bias, residual)
    if eps is None and not centered and isinstance(input, Tensor):
        eps = dtypes.default_eps(input.dtype)
    # The usual call needs no further look: the native op checks what is left.
    if (
        eager
        and (dim is None or (type(dim) is int and dim == -1))
        and type(eps) is float
        and eps >= 0
        and type(weight_offset) is float
        and input.ndim
        and normalized_shape == (input.shape[-1],)
        and (residual is None or _is_like(residual, input))
    ):
        dtype = input.dtype
        if out_dtype is None and not may_autocast():
            is_usual = centered or weight is None or weight.dtype is dtype
        else:
            dtype = dtypes.result_dtype(op, input, out_dtype, centered)
            is_usual = dtypes.need_no_cast(input.dtype, weight, bias, dtype)
        if is_usual:
            options = _usual_options(eps, weight_offset, centered, dim is None)
            return _eager(input, residual, weight, bias, options, dtype)

    if not eager:
        if fx.has_proxy(input, residual) or fx.has_proxy(weight, bias):
            operands = [input] if residual is None else [input, residual]
            rest = (
                [normalized_shape, weight, bias, eps]
                if centered
                else [normalized_shape, weight, eps]
            )
            keywords = {"dim": dim, "out_dtype": out_dtype, "weight_offset": weight_offset}
            return fx.record_call(op, *operands, *rest, **keywords)
        checks.check_tensors(op, input, residual=residual, weight=weight, bias=bias)
        if route is None:
            route = routing.route(input, residual, weight, bias)
    eps = checks.check_numbers(op, eps, weight_offset)
    if eps < 0 and (eager or route is Route.REGISTERED):  # torch allows it; the kernels do not
        eager, route = False, Route.REFERENCE
    out_dtype = dtypes.result_dtype(op, input, out_dtype, centered)
    weight, bias = dtypes.settle_parameters(input, weight, bias, centered)
    if route is Route.STOCK and dim is None:  # a nested tensor has no shape to match
        dims = len(checks.as_shape(op, normalized_shape))
        first = -dims
    else:
        first, dims = checks.locate(op, input, normalized_shape, dim)
    options = Options(first, dims, eps, weight_offset, centered, dim is None)
    # Kernels compute in float64 only for a float64 input.
    widens = out_dtype is torch.float64 and input.dtype is not torch.float64
    if route is not Route.STOCK:
        if residual is not None:
            checks.check_residual(op, input, residual)
        if not eager or residual is not None or widens:
            checks.check_operands(op, input, weight, bias, options)

    if route is Route.SHARDED:
        shards = Shards(input, options.axes(input))
        terms = shards.local(input), None if residual is None else shards.local(residual)
        weight, bias = (shards.parameter(p, options.axes(input)[0]) for p in (weight, bias))
        results = normalize(
            op, *terms, normalized_shape, weight, bias, eps, dim, out_dtype, weight_offset
        )
        return shards.join(results) if residual is None else tuple(map(shards.join, results))

    if widens and eager:
        check_strided(op, input=input, weight=weight, bias=bias)
        check_allocated(op, input=input, residual=residual, weight=weight, bias=bias)
    summed = None
    if residual is not None and (widens or route in (Route.STOCK, Route.REFERENCE)):
        summed = input + residual
        if route is not Route.STOCK and not options.keeps_format(input):
            summed = summed.contiguous()
        input, residual = summed, None
    if widens:
        input, weight, bias = (
            input.double(),
            dtypes.cast(weight, out_dtype),
            dtypes.cast(bias, out_dtype),
        )
    dtype = dtypes.kernel_dtype(input, residual, out_dtype)

    if eager:
        results = _eager(input, residual, weight, bias, options, dtype)
        output, summed = (results, summed) if residual is None else results
    elif route is Route.REGISTERED:
        results = ops.registered_forward(input, residual, weight, bias, dtype, *options)
        output, summed = results[0], summed if residual is None else results[1]
    elif route is Route.STOCK:
        output = _stock(op, input, normalized_shape, weight, bias, options, dtype)
    else:
        output = reference.norm(input, weight, bias, options, dtype)
    if output.dtype is not out_dtype:
        output = output.to(out_dtype)
    return output if summed is None else (output, summed)
