"""The passes of a norm whose fused add has a gate, so that its sum is `residual + input * gate`.

The residual has the sum's dtype, and the gate broadcasts against the input by torch's rules. Where
no fused kernel takes a call, a pass runs the kernels of the gated add and of the plain norm.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_dtype, check_residual, compute_dtype
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.gated_add import passes as add
from torch_ops._ops.gated_add.reference import sum_dtype
from torch_ops._ops.norm import dtypes
from torch_ops._ops.norm import passes as plain
from torch_ops._ops.norm.options import Options
from torch_ops._ops.norm.passes import like_parameter, new_like, packed, to_save

INPUTS = "input", "gate", "residual", "weight", "bias"
_PARAMETERS = "gate", "weight", "bias"


class Forward(NamedTuple):
    input: Tensor
    gate: Tensor
    residual: Tensor
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options


class Saved(NamedTuple):
    input: Tensor | None  # is None if the sum can take its place, as in the gated add
    gate: Tensor
    summed: Tensor
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor
    options: Options


class Backward(NamedTuple):
    grad_output: Tensor
    grad_summed: Tensor | None
    input: Tensor
    gate: Tensor
    summed: Tensor
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor
    wanted: Sequence[bool]  # whether to compute the gradients of the gate, the weight and the bias
    options: Options


def _may_fuse(input: Tensor, options: Options) -> bool:
    """Tells whether the normalized dimensions are the last ones, as the fused kernels require."""
    return options.dim in (-options.dims, input.ndim - options.dims)


def _forward_results(args: Forward) -> Allocators:
    input, options = args.input, args.options
    return {
        "output": lambda: new_like(input, options, args.out_dtype),
        "summed": lambda: new_like(input, options, args.residual.dtype),
        "moments": lambda: plain.new_moments(input, options),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, gate, residual, weight, bias, out_dtype, options = args
    output, summed = results["output"], results["summed"]
    if _may_fuse(input, options):
        terms = input, packed(gate, input), residual
        parameters = packed(weight, input), packed(bias, input)
        written = output, summed, results.get("moments")
        if native.gated_add_norm_into(*terms, *parameters, *options.native()[1:], *written) == 0:
            return
    native.gated_add_into(input, gate, residual, summed)
    if summed.dtype is not input.dtype:  # Alone, a float32 tensor takes no 16-bit parameters.
        weight, bias = dtypes.cast(weight, summed.dtype), dtypes.cast(bias, summed.dtype)
    others = {name: result for name, result in results.items() if name != "summed"}
    plain.FORWARD.launch(plain.Forward(summed, None, weight, bias, out_dtype, options), others)


def _explain_forward(op: str, args: Forward) -> None:
    plain.check_dims(op, args.input, args.options)
    check_residual(op, args.input, args.residual)
    check_dtype(op, "residual", args.residual, sum_dtype(args.input, args.residual))


FORWARD = Pass("_gated_add_norm", Forward, _forward_results, _launch_forward, _explain_forward)


def _backward_results(args: Backward) -> Allocators:
    summed, wanted, options = args.summed, args.wanted, args.options
    check_wanted("_gated_add_norm_backward", wanted)
    # The kernels always write the gradients of both the input and the residual.
    return {
        "input": lambda: new_like(summed, options, args.input.dtype),
        "residual": lambda: new_like(summed, options, summed.dtype),
        "gate": wanted[0] and like_parameter(args.gate),
        "weight": wanted[1] and like_parameter(args.weight),
        "bias": wanted[2] and like_parameter(args.bias),
    }


def _compose_backward(args: Backward, results: Tensors) -> None:
    """Runs the plain norm's backward pass, and then that of the gated add.

    The sum's gradient passes between the two in the compute dtype, so that each result is rounded
    only once. It is also the residual's gradient, of which the norm writes a 16-bit copy.
    """
    real, of_norm = compute_dtype(args.summed.dtype), dict(results)
    summed, grad_residual, narrow_dtype = args.summed.to(real), results["residual"], None
    of_norm["input"] = grad_residual
    if grad_residual.dtype is not real:
        narrow_dtype = grad_residual.dtype
        of_norm |= {"input": new_like(summed, args.options, real), "narrow": grad_residual}
    operands = plain.Backward(
        grad_output=args.grad_output,
        grad_summed=dtypes.cast(args.grad_summed, real),
        input=summed,
        weight=args.weight,
        bias=args.bias,
        moments=args.moments,
        narrow_dtype=narrow_dtype,
        wanted=(True, *args.wanted[1:]),
        options=args.options,
    )
    plain.BACKWARD.launch(operands, of_norm)
    add.launch_backward(of_norm["input"], args.input, args.gate, results)


def _launch_backward(args: Backward, results: Tensors) -> None:
    input, moments, options = args.input, args.moments, args.options
    if _may_fuse(input, options) and input.numel():
        scratch = plain.workspace_for(results, input, moments, _PARAMETERS)
        saved = input, packed(args.gate, input), args.summed, packed(args.weight, input), moments
        written = results["input"], results["residual"], *map(results.get, _PARAMETERS)
        operands = args.grad_output, args.grad_summed, *saved, *options.native()[1:], *written
        if workspace.run(native.gated_add_norm_backward_into, input, scratch, *operands):
            return
    _compose_backward(args, results)


BACKWARD = Pass(
    "_gated_add_norm_backward",
    Backward,
    _backward_results,
    _launch_backward,
    explain=lambda op, args: plain.check_moments(op, args.moments),
)


def _save(args: Forward, results: Tensors) -> Saved:
    return Saved(
        input=add.input_to_save(args.input, args.gate, results["summed"]),
        gate=args.gate,
        summed=results["summed"],
        weight=to_save(args.weight),
        bias=to_save(args.bias),
        moments=results["moments"],
        options=args.options,
    )


def _backward_in_turn(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    """Differentiates the norm, and then the gated add."""
    of_norm = [name for name in needs if name not in add.INPUTS]
    needs_sum = len(of_norm) < len(needs)
    norm = plain.Saved(
        saved.summed, saved.weight, saved.bias, saved.moments, saved.options, None, False
    )
    computed = plain.GRADIENT.backward(norm, grads, [*of_norm, "input"] if needs_sum else of_norm)
    of_add = add.Saved(saved.input, saved.gate)
    grad_sum = [("output", computed.get("input"))]
    terms = add.GRADIENT.compute(of_add, grad_sum, [name for name in needs if name in add.INPUTS])
    return {**computed, **terms}


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, grad_summed = grads.get("output"), grads.get("summed")
    if grad is None or ("input" not in needs and "gate" not in needs):
        return _backward_in_turn(saved, grads, needs)
    route = routing.route_backward(grad, grad_summed)
    if route is Route.REFERENCE:
        return _backward_in_turn(saved, grads, needs)
    args = Backward(
        grad_output=grad,
        grad_summed=grad_summed,
        input=saved.summed if saved.input is None else saved.input,
        gate=saved.gate,
        summed=saved.summed,
        weight=saved.weight,
        bias=saved.bias,
        moments=saved.moments.contiguous(),  # A saved-tensor hook may hand back any strides.
        wanted=[name in needs for name in _PARAMETERS],
        options=saved.options,
    )
    return BACKWARD(args, route is Route.EAGER)


GRADIENT = Gradient(INPUTS, {"output": INPUTS, "summed": add.INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
