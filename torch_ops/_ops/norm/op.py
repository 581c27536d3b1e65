"""Checks the arguments of a layer norm or an RMS norm, and implements the op for each route."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ops._core import fx, routing
from torch_ops._core.checks import check_allocated, check_flag, check_residual, compute_dtype
from torch_ops._core.router import Op, serve
from torch_ops._core.routing import Route
from torch_ops._core.sharding import Shards
from torch_ops._ops.gated_add.op import check_gate
from torch_ops._ops.gated_add.reference import gated_add as gated_sum
from torch_ops._ops.norm import checks, dtypes, from_output, gated_add, passes, reference
from torch_ops._ops.norm.checks import Shape
from torch_ops._ops.norm.options import Options

# The output, and for a call with a residual the sum that was normalized.
Result = tuple[Tensor, Tensor | None]
# A function with the arguments of `reference.norm`.
PlainNorm = Callable[[Tensor, Tensor | None, Tensor | None, Options, torch.dtype], Tensor]


class Call(NamedTuple):
    name: str  # of the public function, for error messages
    input: Tensor
    residual: Tensor | None
    gate: Tensor | None  # only with a residual
    shape: tuple[int, ...]
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options
    save_output: bool


def _check(call: Call, route: Route) -> None:
    if call.gate is not None and not call.input.is_nested:
        check_gate(call.name, call.input, call.gate)
        checks.check_parameter_shapes(call.name, call.input, call.options, gate=call.gate)
    if route is Route.STOCK:  # Torch's op checks its own arguments.
        return
    if call.residual is not None:
        check_residual(call.name, call.input, call.residual)
    checks.check_operands(call.name, call.input, call.weight, call.bias, call.options)


def _needs_float64_input(call: Call) -> bool:
    """Tells whether the input must be cast: only a float64 input is normalized in float64."""
    return call.out_dtype is torch.float64 and call.input.dtype is not torch.float64


def _unfused(call: Call, norm: PlainNorm, sets_strides: bool = True) -> Result:
    """Serves a call with `norm`, and leaves the add and the casts to torch's ops."""
    x, weight, bias, summed = call.input, call.weight, call.bias, None
    if call.residual is not None:
        if call.gate is None:
            summed = x + call.residual
        else:
            summed = gated_sum(x, reference.lined_up(call.gate, x, call.options), call.residual)
        if sets_strides and not call.options.keeps_format(x):
            summed = summed.contiguous()
        x = summed
    if _needs_float64_input(call):
        x = x.to(dtypes.common_dtype(torch.float64, weight, bias))
        weight, bias = dtypes.cast(weight, x.dtype), dtypes.cast(bias, x.dtype)
    output = norm(x, weight, bias, call.options, dtypes.kernel_dtype(x, None, call.out_dtype))
    return output if output.dtype is call.out_dtype else output.to(call.out_dtype), summed


def _kernel_norm(
    is_eager: bool,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
) -> Tensor:
    args = passes.Forward(input, None, weight, bias, dtype, options)
    return passes.FORWARD(args, is_eager)["output"]


def _with_gate(call: Call, gate: Tensor, residual: Tensor, dtype: torch.dtype) -> gated_add.Forward:
    """Returns the operands of a fused add with a gate, in the form that its pass needs."""
    input, options = call.input, call.options
    real = compute_dtype(input.dtype)
    gate = gate if gate.dtype is input.dtype else gate.to(real)
    if options.broadcasts(gate):
        # The fused kernels need each normalized dimension in full. The backward pass of `expand` is
        # a sum, and the cast keeps its terms from being rounded to 16 bits.
        axes = options.axes(input)
        shape = [input.shape[i] if i in axes else size for i, size in enumerate(gate.shape)]
        gate = gate if shape == list(gate.shape) else gate.to(real).expand(shape)
    gate = reference.lined_up(gate, input, options)
    residual = residual.to(torch.promote_types(input.dtype, residual.dtype))
    return gated_add.Forward(input, gate, residual, call.weight, call.bias, dtype, options)


def _on_kernels(call: Call, is_eager: bool) -> Result:
    input, residual, weight, bias = call.input, call.residual, call.weight, call.bias
    if is_eager and call.gate is not None:
        check_allocated(call.name, residual=residual, gate=call.gate)
    if _needs_float64_input(call):
        if is_eager:
            check_allocated(call.name, input=input, residual=residual, weight=weight, bias=bias)
        return _unfused(call, functools.partial(_kernel_norm, is_eager))
    dtype = dtypes.kernel_dtype(input, residual, call.out_dtype)
    if call.save_output and dtype is call.out_dtype:
        saving_output = from_output.Forward(input, weight, bias, dtype, call.options)
        if from_output.applies(saving_output, is_eager):
            if is_eager:
                check_allocated(call.name, weight=weight, bias=bias)
            return from_output.normalize(saving_output, is_eager), None
    if call.gate is not None and residual is not None:
        results = gated_add.FORWARD(_with_gate(call, call.gate, residual, dtype), is_eager)
    else:
        args = passes.Forward(input, residual, weight, bias, dtype, call.options)
        results = passes.FORWARD(args, is_eager)
    output = results["output"]
    return output if dtype is call.out_dtype else output.to(call.out_dtype), results.get("summed")


def aten_norm(
    shape: tuple[int, ...],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
) -> Tensor:
    """Normalizes with torch's op, which needs one dtype, and the normalized dimensions last."""
    real = dtypes.common_dtype(compute_dtype(input.dtype), weight, bias)
    # Torch's ops take no parameters that broadcast, and its RMS norm takes no bias.
    has_rms_bias = bias is not None and not options.centered
    if has_rms_bias or options.broadcasts(weight) or options.broadcasts(bias):
        normalized = aten_norm(shape, input.to(real), None, None, options, real)
        return reference.affine(normalized, weight, bias, options)
    has_offset = weight is not None and options.weight_offset != 0
    if has_offset or any(t is not None and t.dtype is not dtype for t in (input, weight, bias)):
        input, weight, bias = input.to(real), dtypes.cast(weight, real), dtypes.cast(bias, real)
    if has_offset and weight is not None:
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


def _stock(call: Call) -> Result:
    return _unfused(call, functools.partial(aten_norm, call.shape), sets_strides=False)


def _on_shards(call: Call) -> Result:
    options, axes = call.options, call.options.axes(call.input)
    shards = Shards(call.input, axes)
    first_dim = 0 if options.broadcasts(call.weight) or options.broadcasts(call.bias) else axes[0]
    local = call._replace(
        input=shards.local(call.input),
        residual=None if call.residual is None else shards.local(call.residual),
        gate=shards.parameter(call.gate, 0 if options.broadcasts(call.gate) else axes[0]),
        weight=shards.parameter(call.weight, first_dim),
        bias=shards.parameter(call.bias, first_dim),
    )
    output, summed = serve(NORM, local)
    return shards.join(output), None if summed is None else shards.join(summed)


NORM: Op[Call, Result] = Op(
    other_tensors=lambda call: (call.residual, call.gate, call.weight, call.bias),
    check=_check,
    on_kernels=_on_kernels,
    reference=lambda call: _unfused(call, reference.norm),
    stock=_stock,
    on_shards=_on_shards,
)


def avoid_kernels(route: Route) -> Route:
    """Returns the route for a negative `eps`, which torch accepts and the kernels do not."""
    return Route.REFERENCE if route in (Route.EAGER, Route.REGISTERED) else route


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
    gate: Tensor | None = None,
    route: Route | None = None,
) -> Any:
    """Serves the public function `name`. Returns the output, and with a residual also the sum."""
    centered = name.endswith("layer_norm")
    if fx.has_proxy(input, residual, gate, weight, bias):
        terms = [input] if residual is None else [input, residual]
        rest = [weight, bias, eps] if centered else [weight, eps]
        keywords: dict[str, object] = {
            "dim": dim,
            "out_dtype": out_dtype,
            "weight_offset": weight_offset,
        }
        keywords |= {"save_output": save_output} if save_output else {}
        keywords |= {} if gate is None else {"gate": gate}
        return fx.record_call(name, *terms, normalized_shape, *rest, **keywords)
    checks.check_tensors(name, input, residual=residual, gate=gate, weight=weight, bias=bias)
    check_flag(name, "save_output", save_output)
    if eps is None and not centered:
        eps = dtypes.default_eps(input.dtype)
    eps = checks.check_numbers(name, eps, weight_offset)
    route = routing.route(input, residual, gate, weight, bias) if route is None else route
    route = avoid_kernels(route) if eps < 0 else route
    out_dtype = dtypes.result_dtype(name, input, out_dtype, centered)
    weight, bias = dtypes.settle_parameters(input, weight, bias, centered)
    shape = checks.as_shape(name, normalized_shape)
    # Torch's op checks the shape itself, and a nested tensor has none to compare with.
    is_unchecked = route is Route.STOCK and dim is None
    first = -len(shape) if is_unchecked else checks.locate(name, input, shape, dim)
    options = Options(first, len(shape), eps, weight_offset, centered, dim is None)
    weight, bias = checks.broadcast_parameters(name, input, weight, bias, options)
    call = Call(name, input, residual, gate, shape, weight, bias, out_dtype, options, save_output)
    output, summed = serve(NORM, call, route)
    return output if summed is None else (output, summed)
