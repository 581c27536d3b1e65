"""The dynamic schemes' passes on the kernels: what they allocate, launch and save.

A backward pass keeps nothing (floats and block formats), one bit an element, or else the input.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_tensor, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.routing import Route
from torch_ops._ops.quant.dynamic import reference
from torch_ops._ops.quant.dynamic.checks import check_input
from torch_ops._ops.quant.dynamic.spec import OP, SCHEMA, Spec
from torch_ops._ops.quant.static.passes import (
    INPUTS,
    check_dense,
    mask_for,
    select_by_mask,
    strided,
    sums_for,
)


def range_for(input: Tensor, amax: Tensor | None, spec: Spec) -> Tensor | None:
    """The whole tensor's, if the scheme needs it and no `amax` stands for it."""
    if needs_no_range(amax, spec):
        return None
    found = input.new_empty(2, dtype=compute_dtype(input.dtype))
    workspace.run(native.range_into, input, workspace.for_reduction(input, 1), input, found)
    return found


def _results(input: Tensor, *rest: Any) -> Allocators:
    *_, strides, with_mask, with_found, spec = rest
    check_input(OP, input, spec)

    def found(dtype: torch.dtype) -> Any:
        return with_found and (lambda: input.new_empty(spec.shape_of_scales(input), dtype=dtype))

    return {
        "output": strided(input, strides),
        "mask": with_mask and mask_for(input),
        "scale": found(spec.dtype_of_scales(input)),
        "zero_point": found(torch.int32),
    }


def _launch(to: Tensors, input: Tensor, scale: Any, zero_point: Any, amax: Any, *rest: Any) -> None:
    spec, results = rest[-1], map(to.get, ("output", "mask", "scale", "zero_point"))
    sources = range_for(input, amax, spec), amax, scale, zero_point
    native.scheme_into(input, *sources, *spec[:-1], *results)


def _gradients(grad: Tensor, input: Tensor, scale: Any, *rest: Any) -> Allocators:
    """From `grad`: a compiler would move what depends on `input` alone to the forward pass."""
    op, (*_, strides, wanted, _) = "_dynamic_fake_quantize_backward", rest
    if len(wanted) != 2:
        reject(op, f"wanted must have a flag for each of 2 gradients, got {len(wanted)}")
    if any(wanted):
        check_tensor(op, "scale", scale)
    return {
        "input": lambda: grad.new_empty_strided(input.shape, strides, dtype=input.dtype),
        "scale": wanted[0] and sums_for(grad, scale.shape),
        "zero_point": wanted[1] and sums_for(grad, scale.shape),
    }


def _launch_backward(to: Tensors, grad: Tensor, input: Tensor, *rest: Any) -> None:
    scale, zero_point, amax, *_, spec = rest
    operands = grad, input, range_for(input, amax, spec), amax, scale, zero_point
    native.scheme_backward_into(*operands, *spec[:-1], *map(to.get, INPUTS))


def _explain(op: str, input: Tensor, strides: Sequence[int], **_: Any) -> None:
    check_dense(op, input.shape, strides)


def needs_no_range(amax: Tensor | None, spec: Spec) -> bool:
    """Only then can a compiler follow a pass: the search for a range asks for its workspace."""
    return amax is not None or not spec.per_tensor


FORWARD = Pass(
    "_dynamic_fake_quantize(Tensor input, Tensor? scale, Tensor? zero_point, Tensor? amax, "
    f"SymInt[] strides, bool with_mask, bool with_found, {SCHEMA})",
    Spec,
    _results,
    _launch,
    _explain,
    inlines=lambda *arguments: needs_no_range(arguments[3], arguments[-1]),
)
BACKWARD = Pass(
    "_dynamic_fake_quantize_backward(Tensor grad, Tensor input, Tensor? scale, Tensor? zero_point, "
    f"Tensor? amax, SymInt[] strides, bool[] wanted, {SCHEMA})",
    Spec,
    _gradients,
    _launch_backward,
    _explain,
    inlines=lambda *arguments: needs_no_range(arguments[4], arguments[-1]),
)


def learns(*qparams: Tensor | None) -> bool:
    return any(t is not None and t.requires_grad for t in qparams)


def _save(results: Tensors, input: Tensor, scale: Any, zero_point: Any, *rest: Any) -> Any:
    amax, strides, *_, spec = rest
    # A graph may have been traced with parameters that did not learn yet.
    mask = None if learns(scale, zero_point) else results.get("mask")
    if mask is not None or spec.passes_every_gradient():
        return (mask, None, None, None), (strides, spec)
    return (input, scale, zero_point, amax), (strides, spec)


def _through_reference(grad: Tensor, needs: set[str], spec: Spec, *operands: Any) -> Grads:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that the operands' own hooks do not run twice.
        views: list[Any] = [t if t is None else t.view_as(t) for t in operands]
        output = reference.fake_quantize(views[0], spec, *views[1:])
    wanted = {name: view for name, view in zip(INPUTS, views, strict=False) if name in needs}
    grads = torch.autograd.grad(
        output, [*wanted.values()], grad, create_graph=create_graph, allow_unused=True
    )
    return dict(zip(wanted, grads, strict=True))


def _backward(grads: Grads, needs: set[str], kept: Tensor | None, *saved: Any) -> Grads:
    grad: Any = grads["output"]
    *given, strides, fields = saved
    if kept is None:
        return {"input": grad}
    if kept.dtype is torch.uint8:
        return select_by_mask(grads, needs, kept, strides)
    route, spec = routing.route_backward(grad, kept), Spec(*fields)
    if route is Route.REFERENCE:
        return _through_reference(grad, needs, spec, kept, *given)
    # A saved-tensor hook may hand back any strides.
    given = [t if t is None else t.contiguous() for t in given]
    wanted = [name in needs for name in INPUTS[1:]]
    return BACKWARD(route is Route.EAGER, grad, kept, *given, strides, wanted, spec)


FORWARD.differentiate_by(Gradient(INPUTS, {"output": INPUTS}, _save, _backward))
