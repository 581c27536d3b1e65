"""The forward and the backward pass of the gated activation on the kernels.

The operand `input` is the gate. If `up` is None, `input` holds both factors instead, as the halves
of its last dimension, and the backward pass writes the halves of one gradient.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_ops._core import native, routing
from torch_ops._core.checks import reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._core.strides import output_strides
from torch_ops._ops.activation import reference
from torch_ops._ops.activation.reference import Options

OP = "act_and_mul"
INPUTS = "input", "up"


class Forward(NamedTuple):
    """The operands of the forward pass, which are also all that it saves."""

    input: Tensor
    up: Tensor | None
    options: Options


class Backward(NamedTuple):
    grad_output: Tensor
    input: Tensor
    up: Tensor | None
    wanted: Sequence[bool]  # whether to compute the gradient of each of `INPUTS`
    options: Options


def check_halves(op: str, input: Tensor) -> None:
    if input.ndim == 0 or input.size(-1) % 2:
        reject(op, f"input must have an even last dimension, got shape {list(input.shape)}")


def _new_like(like: Tensor, source: Tensor) -> Tensor:
    """Allocates a tensor that has the strides of `like` if that is dense, and else is contiguous.

    A compiler places the allocation after `source` has been computed.
    """
    if like.is_contiguous() or output_strides(like) != like.stride():
        return source.new_empty(like.shape, dtype=like.dtype)
    return source.new_empty_strided(like.shape, like.stride(), dtype=like.dtype)


def _factors(args: Forward | Backward) -> tuple[Tensor, Tensor]:
    if args.up is None:
        check_halves(OP, args.input)
    return args.options.factors(args.input, args.up)


def _forward_results(args: Forward) -> Allocators:
    return {"output": lambda: _new_like(_factors(args)[0], args.input)}


def _launch_forward(args: Forward, results: Tensors) -> None:
    native.act_and_mul_into(*_factors(args), args.options.activation, results["output"])


FORWARD = Pass("_act_and_mul", Forward, _forward_results, _launch_forward, inlines=lambda _: True)


def _backward_results(args: Backward) -> Allocators:
    check_wanted("_act_and_mul_backward", args.wanted, 2)

    def grad_of(tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: _new_like(tensor, args.grad_output)

    return {
        "input": args.wanted[0] and grad_of(args.input),
        "up": args.wanted[1] and args.up is not None and grad_of(args.up),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    factors, options = _factors(args), args.options
    grads = results.get("input"), results.get("up")
    if args.up is None and "input" in results:
        grads = options.factors(results["input"], None)
    native.act_and_mul_backward_into(args.grad_output, *factors, options.activation, *grads)


BACKWARD = Pass(
    "_act_and_mul_backward", Backward, _backward_results, _launch_backward, inlines=lambda _: True
)


def _backward(saved: Forward, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, route = grads["output"], routing.route_backward(grads["output"], None)
    if route is Route.REFERENCE:
        return reference.backward(grad, *saved)
    args = Backward(grad, saved.input, saved.up, [name in needs for name in INPUTS], saved.options)
    return BACKWARD(args, route is Route.EAGER)


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Forward, _backward)
FORWARD.differentiate_by(GRADIENT, lambda args, results: args)
