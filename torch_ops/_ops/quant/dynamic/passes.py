"""The forward and the backward pass of the dynamic schemes on the kernels."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_tensor, compute_dtype
from torch_ops._core.passes import Allocator, Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._core.strides import check_dense
from torch_ops._ops.quant.dynamic import reference
from torch_ops._ops.quant.dynamic.checks import check_input
from torch_ops._ops.quant.dynamic.spec import OP, Spec
from torch_ops._ops.quant.static.passes import (
    INPUTS,
    mask_for,
    select_by_mask,
    strided,
    sums_for,
)


class Forward(NamedTuple):
    input: Tensor
    scale: Tensor | None
    zero_point: Tensor | None
    amax: Tensor | None
    importance: Tensor | None
    strides: Sequence[int]  # of the output
    with_mask: bool  # whether to return the mask of the elements that were not clipped
    with_found: bool  # whether to return the scale and the zero point of each group
    spec: Spec


class Saved(NamedTuple):
    """It holds the mask, or the input with its operands, or no tensor at all.

    The last is for floats and block formats, whose gradient passes through unchanged.
    """

    mask: Tensor | None
    input: Tensor | None
    scale: Tensor | None
    zero_point: Tensor | None
    amax: Tensor | None
    strides: Sequence[int]
    spec: Spec


class Backward(NamedTuple):
    grad: Tensor
    input: Tensor
    scale: Tensor | None
    zero_point: Tensor | None
    amax: Tensor | None
    strides: Sequence[int]
    wanted: Sequence[bool]  # whether to compute the gradients of the scale and the zero point
    spec: Spec


def needs_range(amax: Tensor | None, spec: Spec) -> bool:
    """Tells whether a pass must first find the range of the whole tensor.

    A compiler cannot trace such a pass, since Python reads how much workspace that search needs.
    """
    return spec.per_tensor and amax is None


def find_range(input: Tensor, amax: Tensor | None, spec: Spec) -> Tensor | None:
    """Returns the input's minimum and maximum, or None if the call does not need them."""
    if not needs_range(amax, spec):
        return None
    extremes = input.new_empty(2, dtype=compute_dtype(input.dtype))
    workspace.run(native.range_into, input, workspace.for_reduction(input, 1), input, extremes)
    return extremes


def native_fields(spec: Spec) -> tuple[object, ...]:
    """Returns all fields but `per_tensor`, which a native op infers from the range or `amax`."""
    return spec[:-1]


def requires_grad(scale: Tensor | None, zero_point: Tensor | None) -> bool:
    return any(t is not None and t.requires_grad for t in (scale, zero_point))


def _explain(op: str, args: Forward | Backward) -> None:
    check_dense(op, args.input.shape, args.strides)


def _forward_results(args: Forward) -> Allocators:
    input, spec = args.input, args.spec
    check_input(OP, input, spec)

    def per_group(dtype: torch.dtype) -> Allocator:
        return args.with_found and (
            lambda: input.new_empty(spec.shape_of_scales(input), dtype=dtype)
        )

    return {
        "output": strided(input, args.strides),
        "mask": args.with_mask and mask_for(input),
        "scale": per_group(spec.dtype_of_scales(input)),
        "zero_point": per_group(torch.int32),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, amax, spec = args.input, args.amax, args.spec
    tensors = input, find_range(input, amax, spec), amax, args.scale, args.zero_point
    written = map(results.get, ("output", "mask", "scale", "zero_point"))
    native.scheme_into(*tensors, args.importance, *native_fields(spec), *written)


FORWARD = Pass(
    "_dynamic_fake_quantize",
    Forward,
    _forward_results,
    _launch_forward,
    explain=_explain,
    inlines=lambda args: not needs_range(args.amax, args.spec),
)


def _backward_results(args: Backward) -> Allocators:
    op, grad, input = "_dynamic_fake_quantize_backward", args.grad, args.input
    scale, wanted = args.scale, args.wanted
    check_wanted(op, wanted, 2)
    if any(wanted):
        check_tensor(op, "scale", scale)
    # The results are allocated from `grad`. A compiler would move an allocation that depends on
    # `input` alone to the forward pass.
    return {
        "input": lambda: grad.new_empty_strided(input.shape, args.strides, dtype=input.dtype),
        "scale": wanted[0] and scale is not None and sums_for(grad, scale.shape),
        "zero_point": wanted[1] and scale is not None and sums_for(grad, scale.shape),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    input, amax, spec = args.input, args.amax, args.spec
    tensors = args.grad, input, find_range(input, amax, spec), amax, args.scale, args.zero_point
    native.scheme_backward_into(*tensors, *native_fields(spec), *map(results.get, INPUTS))


BACKWARD = Pass(
    "_dynamic_fake_quantize_backward",
    Backward,
    _backward_results,
    _launch_backward,
    explain=_explain,
    inlines=lambda args: not needs_range(args.amax, args.spec),
)


def _save(args: Forward, results: Tensors) -> Saved:
    # A graph that makes a mask may have been traced before its scale began to require grad.
    mask = None if requires_grad(args.scale, args.zero_point) else results.get("mask")
    if mask is not None or args.spec.passes_every_gradient():
        return Saved(mask, None, None, None, None, args.strides, args.spec)
    return Saved(None, args.input, args.scale, args.zero_point, args.amax, args.strides, args.spec)


def _reference_backward(input: Tensor, saved: Saved, grad: Tensor, needs: Collection[str]) -> Grads:
    """Runs the reference's forward pass, and has autograd differentiate it."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Autograd differentiates views, so that the operands' own hooks do not run twice.
        input = input.view_as(input)
        operands = saved.scale, saved.zero_point, saved.amax
        scale, zero_point, amax = [t if t is None else t.view_as(t) for t in operands]
        output = reference.fake_quantize(input, saved.spec, scale, zero_point, amax)
    views = zip(INPUTS, (input, scale, zero_point), strict=True)
    wanted = {name: view for name, view in views if view is not None and name in needs}
    grads = torch.autograd.grad(
        output, [*wanted.values()], grad, create_graph=create_graph, allow_unused=True
    )
    return dict(zip(wanted, grads, strict=True))


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, input = grads["output"], saved.input
    if saved.mask is not None:
        return {"input": select_by_mask(grad, saved.mask, saved.strides)}
    if input is None:
        return {"input": grad}
    route = routing.route_backward(grad, input)
    if route is Route.REFERENCE:
        return _reference_backward(input, saved, grad, needs)
    # A saved-tensor hook may hand back any strides.
    operands = saved.scale, saved.zero_point, saved.amax
    scale, zero_point, amax = [t if t is None else t.contiguous() for t in operands]
    wanted = ["scale" in needs, "zero_point" in needs]
    args = Backward(grad, input, scale, zero_point, amax, saved.strides, wanted, saved.spec)
    return BACKWARD(args, route is Route.EAGER)


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
