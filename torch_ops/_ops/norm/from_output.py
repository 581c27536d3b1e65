"""The passes of a norm that saves its output for the backward pass, and not its input.

The backward pass recovers the normalized input by undoing the weight and the bias. That loses too
much precision where a weight is near zero, so the forward pass keeps a copy of those columns.
csrc/norm/kept_columns.h describes the method.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import compute_dtype
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.norm import dtypes, kept_columns, passes, reference
from torch_ops._ops.norm.options import Options
from torch_ops._ops.norm.passes import like_parameter, packed, run_fused

# A norm with wider rows saves its input, because assigning slots to its columns would be slow.
WIDEST = 65536
INPUTS = "input", "weight", "bias"


class Forward(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options


class Saved(NamedTuple):
    output: Tensor
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor
    slots: Tensor  # for each column, its index in `kept`, or -1 if it is not kept
    kept: Tensor  # the normalized values of the kept columns
    # This result has the input's shape and dtype, but only one element of memory. It stands in for
    # the input in a backward pass that is differentiated, and passes its gradient on to the input.
    anchor: Tensor
    options: Options


class Backward(NamedTuple):
    grad_output: Tensor
    output: Tensor
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor
    slots: Tensor
    kept: Tensor
    input_dtype: torch.dtype
    wanted: Sequence[bool]  # whether to compute the gradient of each of `INPUTS`
    options: Options


def _forward_results(args: Forward) -> Allocators:
    input, dtype, options = args.input, args.out_dtype, args.options
    width = math.prod(options.shape(input))
    return {
        "output": lambda: passes.new_like(input, options, dtype),
        "anchor": lambda: input.new_empty_strided(input.shape, [0] * input.ndim),
        "moments": lambda: passes.new_moments(input, options),
        "slots": lambda: input.new_empty(width, dtype=torch.int32),
        "kept": lambda: input.new_empty(options.count_rows(input), width, dtype=dtype),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, weight, bias, options = args.input, args.weight, args.bias, args.options
    plain = passes.Forward(input, None, weight, bias, args.out_dtype, options)
    passes.FORWARD.launch(plain, results)
    tensors = input, packed(weight), packed(bias), results["moments"]
    native.keep_columns_into(*tensors, *options.native(), results["slots"], results["kept"])


FORWARD = Pass(
    "_norm_saving_output",
    Forward,
    _forward_results,
    _launch_forward,
    explain=lambda op, args: passes.check_dims(op, args.input, args.options),
)


def _recover_input(args: Backward) -> Tensor:
    """Returns the norm's input, without its mean if it is centered. The gradients are the same."""
    output, weight, bias, options = args.output, args.weight, args.bias, args.options
    x, axes = output.to(compute_dtype(output.dtype)), options.axes(output)
    x = x if bias is None else x - reference.spread(bias, x, options)
    x = x if weight is None else x / (reference.spread(weight, x, options) + options.weight_offset)
    last = list(range(x.ndim - options.dims, x.ndim))
    moved: Tensor = x.movedim(axes, last)
    rows = moved.reshape(-1, math.prod(options.shape(output)))
    normalized = torch.where(
        args.slots < 0, rows, args.kept[:, args.slots.clamp(min=0)].to(x.dtype)
    )
    deviation = (args.moments[-1, :, None] + options.eps).sqrt()
    return (normalized * deviation).view(moved.shape).movedim(last, axes)


def _backward_results(args: Backward) -> Allocators:
    output, wanted = args.output, args.wanted
    check_wanted("_norm_backward_from_output", wanted)
    # If this dtype is wider than the input's, autograd rounds the gradient.
    is_wide_enough = args.input_dtype.itemsize <= output.itemsize
    dtype = output.dtype if is_wide_enough else compute_dtype(output.dtype)
    return {
        "input": wanted[0] and (lambda: passes.new_like(output, args.options, dtype)),
        "weight": wanted[1] and like_parameter(args.weight),
        "bias": wanted[2] and like_parameter(args.bias),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    grad, output, options = args.grad_output, args.output, args.options
    scratch = passes.workspace_for(results, output, args.moments)
    tensors = packed(args.weight), packed(args.bias), args.moments, args.slots, args.kept
    rest = *tensors, *options.native(), *map(results.get, INPUTS)

    def launch(*read: Tensor) -> bool:
        return workspace.run(native.norm_backward_from_output_into, output, scratch, *read, *rest)

    if run_fused(launch, grad, output):
        return
    # No fused kernel takes this layout, so the plain backward pass runs on a recovered input.
    x, moments = _recover_input(args), args.moments.clone()
    moments[:-1] = 0  # The recovered input has a mean of zero.
    weight, bias = dtypes.cast(args.weight, x.dtype), dtypes.cast(args.bias, x.dtype)
    computed = passes.BACKWARD.run(
        passes.Backward(grad, None, x, weight, bias, moments, None, args.wanted, options)
    )
    for name, result in results.items():
        result.copy_(computed[name])


BACKWARD = Pass(
    "_norm_backward_from_output",
    Backward,
    _backward_results,
    _launch_backward,
    explain=lambda op, args: passes.check_moments(op, args.moments),
)


def _save(args: Forward, results: Tensors) -> Saved:
    return Saved(
        output=results["output"],
        weight=args.weight,
        bias=args.bias,
        moments=results["moments"],
        slots=results["slots"],
        kept=kept_columns.trim(results["kept"], results["slots"]),
        anchor=results["anchor"],
        options=args.options,
    )


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, grad_anchor = grads.get("output"), grads.get("anchor")
    if grad is None:
        return {"input": grad_anchor}
    if not is_compiling():
        kept_columns.hold(saved.kept)
    args = Backward(
        grad_output=grad,
        output=saved.output,
        weight=saved.weight,
        bias=saved.bias,
        # A saved-tensor hook may hand back any strides.
        moments=saved.moments.contiguous(),
        slots=saved.slots.contiguous(),
        kept=saved.kept.contiguous(),
        input_dtype=saved.anchor.dtype,
        wanted=[name in needs for name in INPUTS],
        options=saved.options,
    )
    route = routing.route_backward(grad, None)
    computed: Grads
    if route is Route.REFERENCE:
        real = compute_dtype(saved.output.dtype)
        x = saved.anchor.to(real, memory_format=torch.contiguous_format, copy=True)
        with torch.no_grad():
            x.copy_(_recover_input(args))
        in_order = reference.norm_backward(grad, x, saved.weight, saved.options, args.wanted)
        computed = dict(zip(INPUTS, in_order, strict=True))
    else:
        computed = BACKWARD(args, route is Route.EAGER)
    grad_input = computed.get("input")
    if grad_anchor is None or grad_input is None:
        return computed
    return {**computed, "input": grad_input + grad_anchor}


GRADIENT = Gradient(INPUTS, {"output": INPUTS, "anchor": ("input",)}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)


def applies(args: Forward, is_eager: bool) -> bool:
    """Tells whether a call can save its output. Otherwise it saves its input, or nothing."""
    input, weight, bias, options = args.input, args.weight, args.bias, args.options
    return (
        torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in (input, weight, bias))
        and not (options.broadcasts(weight) or options.broadcasts(bias))
        and input.numel() != 0
        and math.prod(options.shape(input)) <= WIDEST
        # A compiled graph could not free the unused part of `kept`, so it would save no memory.
        and (is_eager or not is_compiling())
    )


def normalize(args: Forward, is_eager: bool) -> Tensor:
    """Runs the forward pass on copies of the weight and the bias, and returns the output.

    The backward pass must undo the values that this pass applies, even if someone then writes to
    the parameters through `.data`, which autograd does not see.
    """
    weight, bias = (
        p if p is None else p.clone(memory_format=torch.contiguous_format)
        for p in (args.weight, args.bias)
    )
    return FORWARD(args._replace(weight=weight, bias=bias), is_eager)["output"]
