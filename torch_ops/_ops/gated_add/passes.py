"""The forward and the backward pass of the gated add on the kernels."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_residual
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.gated_add import reference

INPUTS = "input", "gate", "residual"


class Forward(NamedTuple):
    input: Tensor
    gate: Tensor
    residual: Tensor


class Saved(NamedTuple):
    input: Tensor | None  # See `input_to_save`.
    gate: Tensor


class Backward(NamedTuple):
    grad_output: Tensor
    input: Tensor
    gate: Tensor
    wanted: Sequence[bool]  # whether to compute the gradients of the input and the gate


def _forward_results(args: Forward) -> Allocators:
    input, dtype = args.input, reference.sum_dtype(args.input, args.residual)
    return {"output": lambda: input.new_empty(input.shape, dtype=dtype)}


def _launch_forward(args: Forward, results: Tensors) -> None:
    native.gated_add_into(*args, results["output"])


FORWARD = Pass(
    "_gated_add",
    Forward,
    _forward_results,
    _launch_forward,
    explain=lambda op, args: check_residual(op, args.input, args.residual),
    inlines=lambda _: True,
)


def _backward_results(args: Backward) -> Allocators:
    grad, input, gate = args.grad_output, args.input, args.gate
    check_wanted("_gated_add_backward", args.wanted, 2)
    return {
        "input": args.wanted[0] and (lambda: grad.new_empty(input.shape, dtype=input.dtype)),
        "gate": args.wanted[1] and (lambda: grad.new_empty(gate.shape, dtype=gate.dtype)),
    }


def launch_backward(grad_output: Tensor, input: Tensor, gate: Tensor, results: Tensors) -> None:
    """Writes whichever of the gradients "input" and "gate" are in `results`."""
    operands = grad_output, input, gate, results.get("input"), results.get("gate")
    workspace.run(native.gated_add_backward_into, input, None, *operands)


BACKWARD = Pass(
    "_gated_add_backward",
    Backward,
    _backward_results,
    lambda args, results: launch_backward(args.grad_output, args.input, args.gate, results),
)


def input_to_save(input: Tensor, gate: Tensor, summed: Tensor) -> Tensor | None:
    """Returns the input, or None if the backward pass can do without it.

    Only the gate's gradient needs the input's values. If the gate is frozen, any tensor with the
    input's shape and dtype can take its place, such as the sum or the sum's gradient.
    """
    return input if gate.requires_grad or input.dtype is not summed.dtype else None


def _save(args: Forward, results: Tensors) -> Saved:
    return Saved(input_to_save(args.input, args.gate, results["output"]), args.gate)


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, wanted = grads["output"], ["input" in needs, "gate" in needs]
    if not any(wanted):
        return {"residual": grad}
    input, route = grad if saved.input is None else saved.input, routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        computed = reference.backward(grad, input, saved.gate, "gate" in needs)
    else:
        computed = BACKWARD(Backward(grad, input, saved.gate, wanted), route is Route.EAGER)
    return {**computed, "residual": grad}


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
