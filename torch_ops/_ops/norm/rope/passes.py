"""The forward and the backward pass of the RMS norm with RoPE on the kernels.

Where no fused kernel takes a call, a pass runs the kernels of the plain norm and of RoPE. The
tensor between the two has the compute dtype, so the result is still rounded only once.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_shape, compute_dtype
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.routing import Route
from torch_ops._ops.norm import passes as plain
from torch_ops._ops.norm.options import RopeOptions
from torch_ops._ops.norm.passes import like_parameter, packed, to_save
from torch_ops._ops.norm.reference import norm
from torch_ops._ops.norm.rope import reference
from torch_ops._ops.rope.reference import table_grads

INPUTS = "input", "cos", "sin", "weight"


class Forward(NamedTuple):
    input: Tensor
    cos: Tensor
    sin: Tensor
    weight: Tensor | None
    out_dtype: torch.dtype
    options: RopeOptions


class Saved(NamedTuple):
    input: Tensor
    cos: Tensor
    sin: Tensor
    weight: Tensor | None
    moments: Tensor
    options: RopeOptions


class Backward(NamedTuple):
    grad_output: Tensor
    input: Tensor
    cos: Tensor
    sin: Tensor
    weight: Tensor | None
    moments: Tensor
    with_weight: bool  # whether to compute the weight's gradient
    options: RopeOptions


def _new_intermediate(input: Tensor) -> Tensor:
    return torch.empty_like(input, dtype=compute_dtype(input.dtype))


def _forward_results(args: Forward) -> Allocators:
    return {
        "output": lambda: torch.empty_like(args.input, dtype=args.out_dtype),
        "moments": lambda: plain.new_moments(args.input, args.options.norm),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, cos, sin, weight, _, options = args
    written = results["output"], results.get("moments")
    if native.rms_norm_rope_into(input, cos, sin, packed(weight), *options, *written) == 0:
        return
    normalized = _new_intermediate(input)
    plain.FORWARD.launch(
        plain.Forward(input, None, weight, None, normalized.dtype, options.norm),
        {**results, "output": normalized},
    )
    native.rope_into(normalized, cos, sin, *options.rope, results["output"])


FORWARD = Pass(
    "_rms_norm_rope",
    Forward,
    _forward_results,
    _launch_forward,
    explain=lambda op, args: plain.check_trailing_dims(op, args.input, args.options.dims),
)


def _backward_results(args: Backward) -> Allocators:
    # The kernels always write the input's gradient.
    return {
        "input": lambda: torch.empty_like(args.input),
        "weight": args.with_weight and like_parameter(args.weight),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    grad, input, cos, sin, weight, moments, with_weight, options = args
    if input.numel():
        scratch = plain.workspace_for(results, input, moments)
        written = results["input"], results.get("weight")
        operands = grad, input, cos, sin, packed(weight), moments, *options, *written
        if workspace.run(native.rms_norm_rope_backward_into, input, scratch, *operands):
            return
    check_shape("rms_norm_rope_backward", "grad_output", grad, tuple(input.shape))
    unrotated, wanted = _new_intermediate(input), (True, with_weight, False)
    native.rope_into(grad, cos, sin, *options.rope.for_backward(), unrotated)
    plain.BACKWARD.launch(
        plain.Backward(unrotated, None, input, weight, None, moments, None, wanted, options.norm),
        results,
    )


BACKWARD = Pass(
    "_rms_norm_rope_backward",
    Backward,
    _backward_results,
    _launch_backward,
    explain=lambda op, args: plain.check_moments(op, args.moments),
)


def _save(args: Forward, results: Tensors) -> Saved:
    weight, moments = to_save(args.weight), results["moments"]
    return Saved(args.input, args.cos, args.sin, weight, moments, args.options)


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, input, weight, options = grads["output"], saved.input, saved.weight, saved.options
    of_tables = {}
    if "cos" in needs or "sin" in needs:
        normalized = norm(input, weight, None, options.norm, compute_dtype(input.dtype))
        of_tables = table_grads(grad, normalized, saved.cos, options.rope)
    with_weight = "weight" in needs
    if "input" not in needs and not with_weight:
        return of_tables
    tensors = grad, input, saved.cos, saved.sin, weight
    route = routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        return {**of_tables, **reference.backward(*tensors, options, with_weight)}
    moments = saved.moments.contiguous()  # A saved-tensor hook may hand back any strides.
    args = Backward(*tensors, moments, with_weight, options)
    return {**of_tables, **BACKWARD(args, route is Route.EAGER)}


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
