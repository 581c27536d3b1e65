"""The group norm's two passes on the kernels: what they allocate, launch and save."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_allocated, check_shape, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.norm.group import reference
from torch_ops._ops.norm.group.reference import SCHEMA, Options
from torch_ops._ops.norm.passes import like_parameter, packed, to_save

OP = "group_norm"


def check_groups(op: str, input: Tensor, num_groups: int, **_: Any) -> None:
    """The messages end as torch's begin, for callers that match on those."""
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


def _format_for(input: Tensor) -> torch.memory_format:
    if not reference.is_channels_last(input):
        return torch.contiguous_format
    return torch.channels_last if input.ndim == 4 else torch.channels_last_3d


def _readable(input: Tensor, format: torch.memory_format) -> Tensor:
    """The kernels take gaps between images and channels, but none between pixels."""
    if input.is_contiguous(memory_format=format):
        return input
    check_allocated(OP, input=input)
    return input if input[0, 0].is_contiguous() else input.contiguous()


def _results(
    input: Tensor, weight: Any, bias: Any, dtype: torch.dtype, options: Options
) -> Allocators:
    check_groups(OP, input, options.num_groups)
    return {
        "output": lambda: torch.empty_like(input, dtype=dtype, memory_format=_format_for(input)),
        "statistics": lambda: input.new_empty(
            input.shape[0], options.num_groups, 3, dtype=compute_dtype(input.dtype)
        ),
    }


def _launch(to: Tensors, input: Tensor, weight: Any, bias: Any, _: Any, options: Options) -> None:
    format = _format_for(input)
    operands = _readable(input, format), packed(weight), packed(bias), *options
    results = to["output"], to["statistics"]
    workspace.run(
        native.group_norm_into,
        input,
        None,
        *operands,
        format is not torch.contiguous_format,
        *results,
    )


FORWARD = Pass(
    f"_group_norm(Tensor input, Tensor? weight, Tensor? bias, ScalarType out_dtype, {SCHEMA})",
    Options,
    _results,
    _launch,
    check_groups,
)


def _gradients(grad: Tensor, input: Tensor, weight: Any, bias: Any, *rest: Any) -> Allocators:
    check_wanted("_group_norm_backward", wanted := rest[1])
    return {
        "input": wanted[0] and (lambda: torch.empty_like(input, memory_format=_format_for(input))),
        "weight": wanted[1] and like_parameter(weight),
        "bias": wanted[2] and like_parameter(bias),
    }


def _launch_backward(
    to: Tensors, grad: Tensor, input: Tensor, weight: Any, bias: Any, *rest: Any
) -> None:
    statistics, _, options = rest
    check_shape("group_norm_backward", "grad_output", grad, tuple(input.shape))
    if math.prod(input.shape) == 0:
        for result in to.values():
            result.zero_()
        return
    check_allocated("group_norm_backward", grad_output=grad)
    format = _format_for(input)
    tensors = (
        grad.contiguous(memory_format=format),
        _readable(input, format),
        packed(weight),
        packed(bias),
    )
    operands = *tensors, statistics, *options, format is not torch.contiguous_format
    workspace.run(native.group_norm_backward_into, input, None, *operands, *map(to.get, _INPUTS))


BACKWARD = Pass(
    "_group_norm_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor? bias, "
    f"Tensor statistics, bool[] wanted, {SCHEMA})",
    Options,
    _gradients,
    _launch_backward,
    check_groups,
)


def _save(results: Tensors, input: Tensor, weight: Any, bias: Any, _: Any, options: Options) -> Any:
    return (input, to_save(weight), to_save(bias), results["statistics"]), (options,)


def _backward(
    grads: Grads,
    needs: set[str],
    input: Tensor,
    weight: Any,
    bias: Any,
    statistics: Tensor,
    fields: Sequence[Any],
) -> Grads:
    grad: Any = grads["output"]
    options, wanted = Options(*fields), [name in needs for name in _INPUTS]
    route = routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        found = reference.group_norm_backward(grad, input, weight, bias, options, wanted)
        return dict(zip(_INPUTS, found, strict=True))
    # A saved-tensor hook may hand back any strides.
    return BACKWARD(
        route is Route.EAGER, grad, input, weight, bias, statistics.contiguous(), wanted, options
    )


_INPUTS = "input", "weight", "bias"
FORWARD.differentiate_by(Gradient(_INPUTS, {"output": _INPUTS}, _save, _backward))
