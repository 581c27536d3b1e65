"""The forward and the backward pass of the group norm on the kernels."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_allocated, check_shape, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.norm.group import reference
from torch_ops._ops.norm.group.reference import Options
from torch_ops._ops.norm.passes import like_parameter, packed, to_save

OP = "group_norm"
INPUTS = "input", "weight", "bias"


class Forward(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options


class Saved(NamedTuple):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    statistics: Tensor  # three numbers for each group of each image
    options: Options


class Backward(NamedTuple):
    grad_output: Tensor
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    statistics: Tensor
    wanted: Sequence[bool]  # whether to compute the gradient of each of `INPUTS`
    options: Options


def check_groups(op: str, input: Tensor, num_groups: int) -> None:
    """Checks that the input's channels can be split into `num_groups` groups that are not empty.

    The messages end with the start of torch's own, because some callers match on that text.
    """
    if input.ndim < 2:
        reject(
            op,
            f"input has shape {list(input.shape)}. Expected at least 2 dimensions for input "
            f"tensor but received {input.ndim}",
        )
    if num_groups < 1:
        reject(op, f"num_groups must be positive, got {num_groups}")
    for size, what in ((input.shape[1], "number of channels"), (math.prod(input.shape[2:]), "HxW")):
        if size == 0:
            reject(
                op,
                f"input has shape {list(input.shape)}. Expected {what} to be greater than 0, got 0",
            )
    if input.shape[1] % num_groups:
        reject(
            op,
            f"num_groups is {num_groups}. Expected number of channels in input to be divisible by "
            f"num_groups, but got input of shape {list(input.shape)}",
        )


def _explain(op: str, args: Forward | Backward) -> None:
    check_groups(op, args.input, args.options.num_groups)


def _result_format(input: Tensor) -> torch.memory_format:
    if not reference.is_channels_last(input):
        return torch.contiguous_format
    return torch.channels_last if input.ndim == 4 else torch.channels_last_3d


def _readable(input: Tensor, format: torch.memory_format) -> Tensor:
    """Returns the input, or a copy if it has gaps between pixels, which the kernels cannot read."""
    if input.is_contiguous(memory_format=format):
        return input
    check_allocated(OP, input=input)
    return input if input[0, 0].is_contiguous() else input.contiguous()


def _forward_results(args: Forward) -> Allocators:
    input, dtype, num_groups = args.input, args.out_dtype, args.options.num_groups
    check_groups(OP, input, num_groups)
    return {
        "output": lambda: torch.empty_like(input, dtype=dtype, memory_format=_result_format(input)),
        "statistics": lambda: input.new_empty(
            input.shape[0], num_groups, 3, dtype=compute_dtype(input.dtype)
        ),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, format = args.input, _result_format(args.input)
    tensors = _readable(input, format), packed(args.weight), packed(args.bias)
    channels_last = format is not torch.contiguous_format
    arguments = *tensors, *args.options, channels_last, results["output"], results["statistics"]
    workspace.run(native.group_norm_into, input, None, *arguments)


FORWARD = Pass("_group_norm", Forward, _forward_results, _launch_forward, explain=_explain)


def _backward_results(args: Backward) -> Allocators:
    input, wanted = args.input, args.wanted
    check_wanted("_group_norm_backward", wanted)
    return {
        "input": wanted[0]
        and (lambda: torch.empty_like(input, memory_format=_result_format(input))),
        "weight": wanted[1] and like_parameter(args.weight),
        "bias": wanted[2] and like_parameter(args.bias),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    grad, input = args.grad_output, args.input
    check_shape("group_norm_backward", "grad_output", grad, tuple(input.shape))
    if math.prod(input.shape) == 0:
        for result in results.values():
            result.zero_()
        return
    check_allocated("group_norm_backward", grad_output=grad)
    format = _result_format(input)
    grad, channels_last = (
        grad.contiguous(memory_format=format),
        format is not torch.contiguous_format,
    )
    tensors = _readable(input, format), packed(args.weight), packed(args.bias), args.statistics
    arguments = grad, *tensors, *args.options, channels_last, *map(results.get, INPUTS)
    workspace.run(native.group_norm_backward_into, input, None, *arguments)


BACKWARD = Pass(
    "_group_norm_backward", Backward, _backward_results, _launch_backward, explain=_explain
)


def _save(args: Forward, results: Tensors) -> Saved:
    weight, bias = to_save(args.weight), to_save(args.bias)
    return Saved(args.input, weight, bias, results["statistics"], args.options)


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    input, weight, bias, options = saved.input, saved.weight, saved.bias, saved.options
    grad, wanted = grads["output"], [name in needs for name in INPUTS]
    route = routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        in_order = reference.group_norm_backward(grad, input, weight, bias, options, wanted)
        return dict(zip(INPUTS, in_order, strict=True))
    statistics = saved.statistics.contiguous()  # A saved-tensor hook may hand back any strides.
    args = Backward(grad, input, weight, bias, statistics, wanted, options)
    return BACKWARD(args, route is Route.EAGER)


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
