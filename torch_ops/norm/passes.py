"""The norms' two passes on the kernels: what they allocate, launch and save."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, contiguous_format, empty_like, preserve_format

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_allocated, check_shape, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops.norm import checks, reference
from torch_ops.norm.options import SCHEMA, Options

Optional = Tensor | None


def packed(parameter: Optional) -> Optional:
    """A weight or a bias that is contiguous and starts at a multiple of 16 bytes."""
    if parameter is None or (parameter.is_contiguous() and not parameter.storage_offset() % 8):
        return parameter
    if not parameter.untyped_storage().nbytes():  # the native op refuses it; a copy would crash
        return parameter
    return parameter.clone(memory_format=contiguous_format)


def _like(input: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    format = preserve_format if options.keeps_format(input) else contiguous_format
    return empty_like(input, dtype=dtype, memory_format=format)


def _results(
    input: Tensor, residual: Any, weight: Any, bias: Any, dtype: torch.dtype, options: Options
) -> Allocators:
    def moments() -> Tensor:
        sizes = *input.shape[: options.dim], *input.shape[options.dim :][options.dims :]
        real = compute_dtype(input.dtype)
        return input.new_empty(1 + options.centered, math.prod(sizes), dtype=real)

    def summed() -> Tensor:
        checks.check_residual(options.name, input, residual)
        return _like(input, options, torch.promote_types(input.dtype, residual.dtype))

    return {
        "output": lambda: _like(input, options, dtype),
        "summed": residual is not None and summed,
        "moments": moments,
    }


def _launch(
    to: Tensors, input: Tensor, residual: Any, weight: Any, bias: Any, _: Any, options: Options
) -> None:
    terms = input, residual
    if residual is not None:  # the native op takes the wider one first, and so cannot name them
        check_allocated(options.name, input=input, residual=residual)
        terms = (residual, input) if residual.itemsize > input.itemsize else terms
    results = to["output"], to.get("summed"), to.get("moments")
    operands = *terms, packed(weight), packed(bias), *options[:-1]
    workspace.run(native.norm_into, input, None, *operands, *results)


def _explain(op: str, input: Tensor, dim: int, dims: int, **_: Any) -> None:
    if not 1 <= dims <= input.ndim - checks.check_dim(op, input, dim):
        reject(op, f"input of shape {list(input.shape)} has no {dims} dims from dim {dim}")


FORWARD = Pass(
    "_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, ScalarType out_dtype, "
    f"{SCHEMA})",
    Options,
    _results,
    _launch,
    _explain,
)


def _gradients(_: Any, __: Any, input: Tensor, weight: Any, bias: Any, *rest: Any) -> Allocators:
    """`input` is what was normalized. "narrow" is a copy of its gradient for a 16-bit term."""
    _, narrow_dtype, wanted, options = rest
    check_wanted("_norm_backward", wanted)

    def like(parameter: Optional) -> Any:
        return parameter is not None and (lambda: parameter.new_empty(parameter.shape))

    return {
        "input": wanted[0] and (lambda: _like(input, options, input.dtype)),
        "narrow": wanted[0] and narrow_dtype and (lambda: _like(input, options, narrow_dtype)),
        "weight": wanted[1] and like(weight),
        "bias": wanted[2] and like(bias),
    }


def _launch_backward(
    to: Tensors, grad: Tensor, grad_summed: Any, input: Tensor, *rest: Any
) -> None:
    weight, _, moments, _, _, options = rest
    if input.numel() == 0:
        check_shape("norm_backward", "grad_output", grad, tuple(input.shape))
        for result in to.values():
            result.zero_()
        return
    scratch = None
    if "weight" in to or "bias" in to:
        scratch = workspace.for_parameter_grads(input, input.numel() // moments.shape[1])
    operands = grad, grad_summed, input, packed(weight), moments, *options[:-1]
    results = map(to.get, ("input", "narrow", "weight", "bias"))
    workspace.run(native.norm_backward_into, input, scratch, *operands, *results)


def _explain_backward(op: str, moments: Tensor, **_: Any) -> None:
    if moments.ndim != 2 or moments.numel() == 0:
        reject(op, f"moments must have a column for each row, got shape {list(moments.shape)}")


BACKWARD = Pass(
    "_norm_backward(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor? weight, "
    f"Tensor? bias, Tensor moments, ScalarType? narrow_dtype, bool[] wanted, {SCHEMA})",
    Options,
    _gradients,
    _launch_backward,
    _explain_backward,
)


def _save(
    results: Tensors, input: Tensor, residual: Any, weight: Any, bias: Any, _: Any, options: Options
) -> tuple[Sequence[Optional], Sequence[Any]]:
    # DeepSpeed empties a parameter after its pass. Checkpointing has an alias of one that trains.
    parameters = (p if p is None or p.requires_grad else p.detach() for p in (weight, bias))
    normalized, terms = results.get("summed", input), {"input": input, "residual": residual}
    narrow = [
        (n, t.dtype) for n, t in terms.items() if t is not None and t.dtype != normalized.dtype
    ]
    return (normalized, *parameters, results["moments"]), (options, *narrow)


def _backward(
    grads: Grads,
    needs: set[str],
    input: Tensor,
    weight: Optional,
    bias: Optional,
    moments: Tensor,
    fields: Sequence[Any],
    narrow: tuple[str, torch.dtype | None] = ("", None),
) -> Grads:
    """`narrow` is a term with fewer bits than the sum. Autograd rounds what has too many."""
    grad, grad_summed, options = grads["output"], grads.get("summed"), Options(*fields)
    if grad is None:
        return {"input": grad_summed, "residual": grad_summed}
    wanted = "input" in needs or "residual" in needs, "weight" in needs, "bias" in needs
    route = routing.route_backward(grad, grad_summed)
    if route is Route.REFERENCE:
        total, of_weight, of_bias = reference.norm_backward(grad, input, weight, options, wanted)
        if total is not None and grad_summed is not None:
            total = total + grad_summed
        return {"input": total, "residual": total, "weight": of_weight, "bias": of_bias}
    # A saved-tensor hook may hand back any strides.
    tensors = grad, grad_summed, input, weight, bias, moments.contiguous()
    narrow_dtype = narrow[1] if narrow[0] in needs else None
    found = BACKWARD(route is Route.EAGER, *tensors, narrow_dtype, wanted, options)
    return {**found, "residual": found.get("input"), narrow[0]: found.get("narrow")}


_INPUTS = "input", "residual", "weight", "bias"
FORWARD.differentiate_by(
    Gradient(_INPUTS, {"output": _INPUTS, "summed": _INPUTS[:2]}, _save, _backward)
)
