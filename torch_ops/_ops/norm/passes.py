"""The norms' two passes on the kernels: what they allocate, launch and save."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, contiguous_format, empty_like, preserve_format

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_allocated, check_shape, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.norm import checks, reference
from torch_ops._ops.norm.options import SCHEMA, Options

Optional = Tensor | None


def _has_packed_rows(parameter: Tensor, input: Optional) -> bool:
    """As a chunk of a wider tensor has, which broadcasts from the input's first dimension."""
    if input is None or not parameter.ndim == input.ndim > 2:
        return False
    rows, *_, width = parameter.shape
    is_matrix = width > 1 and parameter.numel() == rows * width
    return is_matrix and parameter.stride(-1) == 1 and parameter.stride(0) % 8 == 0


def packed(parameter: Optional, input: Optional = None) -> Optional:
    """A weight or a bias that is contiguous and starts at a multiple of 16 bytes.

    One that broadcasts against `input` may have gaps between its rows.
    """
    if parameter is None:
        return None
    if not parameter.storage_offset() % 8 and (
        parameter.is_contiguous() or _has_packed_rows(parameter, input)
    ):
        return parameter
    if not parameter.untyped_storage().nbytes():  # the native op refuses it; a copy would crash
        return parameter
    return parameter.clone(memory_format=contiguous_format)


def run_fused(launch: Callable[..., bool], *read: Any) -> bool:
    """Whether a fused kernel took the tensors that it reads, or else their contiguous copies."""
    if launch(*read):
        return True
    copies = [t if t is None else t.contiguous() for t in read]
    return any(copy is not t for copy, t in zip(copies, read, strict=True)) and launch(*copies)


def like(input: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    format = preserve_format if options.keeps_format(input) else contiguous_format
    return empty_like(input, dtype=dtype, memory_format=format)


def like_parameter(parameter: Optional) -> Any:
    return parameter is not None and (lambda: parameter.new_empty(parameter.shape))


def moments_for(input: Tensor, options: Options) -> Tensor:
    real = compute_dtype(input.dtype)
    return input.new_empty(1 + options.centered, options.count_rows(input), dtype=real)


def scratch_for(to: Tensors, input: Tensor, moments: Tensor) -> Optional:
    if "weight" not in to and "bias" not in to:
        return None
    return workspace.for_parameter_grads(input, input.numel() // moments.shape[1])


def to_save(parameter: Optional) -> Optional:
    """DeepSpeed empties a parameter after its pass. Checkpoints alias one that trains."""
    return parameter if parameter is None or parameter.requires_grad else parameter.detach()


def _results(
    input: Tensor, residual: Any, weight: Any, bias: Any, dtype: torch.dtype, options: Options
) -> Allocators:
    def summed() -> Tensor:
        checks.check_residual(options.name, input, residual)
        return like(input, options, torch.promote_types(input.dtype, residual.dtype))

    return {
        "output": lambda: like(input, options, dtype),
        "summed": residual is not None and summed,
        "moments": lambda: moments_for(input, options),
    }


def _launch(
    to: Tensors, input: Tensor, residual: Any, weight: Any, bias: Any, _: Any, options: Options
) -> None:
    terms = input, residual
    if residual is not None:  # the native op takes the wider one first, and so cannot name them
        check_allocated(options.name, input=input, residual=residual)
        terms = (residual, input) if residual.itemsize > input.itemsize else terms
    parameters, others = (
        (packed(weight, input), packed(bias, input)),
        (to.get("summed"), to.get("moments")),
    )

    def launch(*operands: Any, output: Tensor = to["output"]) -> bool:
        return workspace.run(
            native.norm_into, input, None, *operands, *options[:-1], output, *others
        )

    if not run_fused(lambda *read: launch(*read, *parameters), *terms):
        normal = like(input, options, compute_dtype(input.dtype))
        launch(*terms, None, None, output=normal)
        to["output"].copy_(reference.affine(normal, weight, bias, options))


def explain_dims(op: str, input: Tensor, dim: int, dims: int, **_: Any) -> None:
    if not 1 <= dims <= input.ndim - checks.check_dim(op, input, dim):
        reject(op, f"input of shape {list(input.shape)} has no {dims} dims from dim {dim}")


FORWARD = Pass(
    "_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, ScalarType out_dtype, "
    f"{SCHEMA})",
    Options,
    _results,
    _launch,
    explain_dims,
)


def _gradients(_: Any, __: Any, input: Tensor, weight: Any, bias: Any, *rest: Any) -> Allocators:
    """`input` is what was normalized. "narrow" is a copy of its gradient for a 16-bit term."""
    _, narrow_dtype, wanted, options = rest
    check_wanted("_norm_backward", wanted)

    return {
        "input": wanted[0] and (lambda: like(input, options, input.dtype)),
        "narrow": wanted[0] and narrow_dtype and (lambda: like(input, options, narrow_dtype)),
        "weight": wanted[1] and like_parameter(weight),
        "bias": wanted[2] and like_parameter(bias),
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
    scratch = scratch_for(to, input, moments)
    results = [to.get(name) for name in ("input", "narrow", "weight", "bias")]

    def launch(*operands: Any, results: Sequence[Optional] = results) -> bool:
        return workspace.run(
            native.norm_backward_into, input, scratch, *operands, moments, *options[:-1], *results
        )

    if run_fused(lambda *read: launch(*read, packed(weight, input)), grad, grad_summed, input):
        return
    wide = grad.to(compute_dtype(input.dtype))
    if "input" in to:
        launch(
            reference.weigh(wide, weight, options),
            grad_summed,
            input,
            None,
            results=[*results[:2], None, None],
        )
    if "weight" in to:
        normal = FORWARD.run((input, None, None, None, wide.dtype, options))["output"]
        to["weight"].copy_(reference.over_rows(normal.mul_(wide), weight, options))
    if "bias" in to:
        to["bias"].copy_(reference.over_rows(wide, to["bias"], options))


def explain_moments(op: str, moments: Tensor, **_: Any) -> None:
    if moments.ndim != 2 or moments.numel() == 0:
        reject(op, f"moments must have a column for each row, got shape {list(moments.shape)}")


BACKWARD = Pass(
    "_norm_backward(Tensor grad_output, Tensor? grad_summed, Tensor input, Tensor? weight, "
    f"Tensor? bias, Tensor moments, ScalarType? narrow_dtype, bool[] wanted, {SCHEMA})",
    Options,
    _gradients,
    _launch_backward,
    explain_moments,
)


def _save(
    results: Tensors, input: Tensor, residual: Any, weight: Any, bias: Any, _: Any, options: Options
) -> tuple[Sequence[Optional], Sequence[Any]]:
    normalized, terms = results.get("summed", input), {"input": input, "residual": residual}
    narrow = [
        (n, t.dtype) for n, t in terms.items() if t is not None and t.dtype != normalized.dtype
    ]
    return (normalized, to_save(weight), to_save(bias), results["moments"]), (options, *narrow)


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
        total, of_weight, of_bias = reference.norm_backward(
            grad, input, weight, options, wanted, bias
        )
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
