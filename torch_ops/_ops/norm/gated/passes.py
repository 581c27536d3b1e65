"""The forward and the backward pass of the gated RMS norm on the kernels.

Where no fused kernel takes a layout, a pass runs the reference with the plain norm's kernels in it.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_shape
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.routing import Route
from torch_ops._ops.norm import passes as plain
from torch_ops._ops.norm.gated import reference
from torch_ops._ops.norm.options import GateOptions, Options
from torch_ops._ops.norm.passes import like_parameter, packed, run_fused, to_save

OP = "gated_rms_norm"
INPUTS = "input", "gate", "weight"


class Forward(NamedTuple):
    input: Tensor
    gate: Tensor
    weight: Tensor | None
    out_dtype: torch.dtype
    options: GateOptions


class Saved(NamedTuple):
    input: Tensor
    gate: Tensor
    weight: Tensor | None
    moments: Tensor
    options: GateOptions


class Backward(NamedTuple):
    grad_output: Tensor
    input: Tensor
    gate: Tensor
    weight: Tensor | None
    moments: Tensor
    with_weight: bool  # whether to compute the weight's gradient
    options: GateOptions


def _plain_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    dtype: torch.dtype,
    moments: Tensor | None = None,
) -> Tensor:
    """Computes `reference.norm` on the kernels, and fills in `moments` if that is given."""
    results = plain.FORWARD.run(plain.Forward(input, None, weight, bias, dtype, options))
    if moments is not None:
        moments.copy_(results["moments"])
    return results["output"]


def _forward_results(args: Forward) -> Allocators:
    input = args.input
    return {
        "output": lambda: input.new_empty(input.shape, dtype=args.out_dtype),
        "moments": lambda: plain.new_moments(input, args.options.norm),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, gate, options = args.input, args.gate, args.options
    weight, output, moments = packed(args.weight, input), results["output"], results.get("moments")
    rest = weight, *options, output, moments
    if not run_fused(lambda *read: native.gated_norm_into(*read, *rest) == 0, input, gate):
        norm = functools.partial(_plain_norm, moments=moments)
        output.copy_(reference.gated(input, gate, weight, options, args.out_dtype, norm))


FORWARD = Pass(
    "_gated_norm",
    Forward,
    _forward_results,
    _launch_forward,
    explain=lambda op, args: plain.check_trailing_dims(op, args.input, args.options.dims),
)


def _backward_results(args: Backward) -> Allocators:
    grad, input = args.grad_output, args.input
    # The kernels always write the gradients of both the input and the gate.
    return {
        "input": lambda: grad.new_empty(input.shape, dtype=input.dtype),
        "gate": lambda: grad.new_empty(input.shape, dtype=input.dtype),
        "weight": args.with_weight and like_parameter(args.weight),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    grad, input, gate, moments = args.grad_output, args.input, args.gate, args.moments
    if input.numel() == 0:
        check_shape(f"{OP}_backward", "grad_output", grad, tuple(input.shape))
        for result in results.values():
            result.zero_()
        return
    scratch = plain.workspace_for(results, input, moments)
    rest = packed(args.weight, input), moments, *args.options, *map(results.get, INPUTS)

    def launch(*read: Tensor) -> bool:
        return workspace.run(native.gated_norm_backward_into, input, scratch, *read, *rest)

    if run_fused(launch, grad, input, gate):
        return

    def plain_backward(
        grad: Tensor, x: Tensor, weight: Tensor | None, options: Options, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        computed = plain.BACKWARD.run(
            plain.Backward(grad, None, x, weight, None, moments, None, wanted, options)
        )
        return [computed["input"], computed.get("weight"), None]

    in_order = reference.gated_backward(
        grad, input, gate, args.weight, args.options, args.with_weight, _plain_norm, plain_backward
    )
    for result, value in zip(results.values(), in_order, strict=False):
        assert value is not None
        result.copy_(value)


BACKWARD = Pass(
    "_gated_norm_backward",
    Backward,
    _backward_results,
    _launch_backward,
    explain=lambda op, args: plain.check_moments(op, args.moments),
)


def _save(args: Forward, results: Tensors) -> Saved:
    return Saved(args.input, args.gate, to_save(args.weight), results["moments"], args.options)


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    input, gate, weight, options = saved.input, saved.gate, saved.weight, saved.options
    grad, with_weight = grads["output"], "weight" in needs
    route = routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        in_order = reference.gated_backward(grad, input, gate, weight, options, with_weight)
        return dict(zip(INPUTS, in_order, strict=True))
    moments = saved.moments.contiguous()  # A saved-tensor hook may hand back any strides.
    args = Backward(grad, input, gate, weight, moments, with_weight, options)
    return BACKWARD(args, route is Route.EAGER)


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
