"""The gated norm's two passes on the kernels: what they allocate, launch and save."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import check_shape, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.routing import Route
from torch_ops._ops.norm import passes
from torch_ops._ops.norm.gated import reference
from torch_ops._ops.norm.options import GATE_SCHEMA, GateOptions, Options
from torch_ops._ops.norm.passes import like_parameter, packed, run_fused, to_save

OP = "gated_rms_norm"
_INPUTS = "input", "gate", "weight"


def _plain_norm(moments: Tensor | None = None) -> Any:
    """In the place of `reference.norm`, where a call has to be composed."""

    def norm(x: Tensor, weight: Any, bias: None, options: Options, dtype: torch.dtype) -> Tensor:
        found = passes.FORWARD.run((x, None, weight, bias, dtype, options))
        if moments is not None:
            moments.copy_(found["moments"])
        return found["output"]

    return norm


def _results(
    input: Tensor, gate: Any, weight: Any, dtype: torch.dtype, options: GateOptions
) -> Allocators:
    return {
        "output": lambda: input.new_empty(input.shape, dtype=dtype),
        "moments": lambda: passes.moments_for(input, options.norm),
    }


def _launch(
    to: Tensors, input: Tensor, gate: Tensor, weight: Any, dtype: Any, options: GateOptions
) -> None:
    weight, output, moments = packed(weight, input), to["output"], to.get("moments")
    if not run_fused(
        lambda *read: native.gated_norm_into(*read, weight, *options, output, moments) == 0,
        input,
        gate,
    ):
        output.copy_(reference.gated(input, gate, weight, options, dtype, _plain_norm(moments)))


def _explain(op: str, input: Tensor, dims: int, **_: Any) -> None:
    if not 1 <= dims <= input.ndim:
        reject(op, f"input of shape {list(input.shape)} has no {dims} dims")


FORWARD = Pass(
    f"_gated_norm(Tensor input, Tensor gate, Tensor? weight, ScalarType out_dtype, {GATE_SCHEMA})",
    GateOptions,
    _results,
    _launch,
    _explain,
)


def _gradients(grad: Tensor, input: Tensor, gate: Tensor, weight: Any, *rest: Any) -> Allocators:
    """The kernels write the gradients of both the input and the gate."""
    return {
        "input": lambda: grad.new_empty(input.shape, dtype=input.dtype),
        "gate": lambda: grad.new_empty(input.shape, dtype=input.dtype),
        "weight": rest[1] and like_parameter(weight),
    }


def _launch_backward(to: Tensors, grad: Tensor, input: Tensor, gate: Tensor, *rest: Any) -> None:
    weight, moments, with_weight, options = rest
    if input.numel() == 0:
        check_shape(f"{OP}_backward", "grad_output", grad, tuple(input.shape))
        for result in to.values():
            result.zero_()
        return
    scratch = passes.scratch_for(to, input, moments)
    operands = packed(weight, input), moments, *options, *map(to.get, _INPUTS)
    if run_fused(
        lambda *read: workspace.run(
            native.gated_norm_backward_into, input, scratch, *read, *operands
        ),
        grad,
        input,
        gate,
    ):
        return

    def norm_backward(g: Tensor, x: Tensor, weight: Any, plain: Options, wanted: Any) -> Any:
        found = passes.BACKWARD.run((g, None, x, weight, None, moments, None, wanted, plain))
        return found["input"], found.get("weight"), None

    found = reference.gated_backward(
        grad, input, gate, weight, options, with_weight, _plain_norm(), norm_backward
    )
    for result, value in zip(to.values(), found, strict=False):
        assert value is not None
        result.copy_(value)


BACKWARD = Pass(
    "_gated_norm_backward(Tensor grad_output, Tensor input, Tensor gate, Tensor? weight, "
    f"Tensor moments, bool with_weight, {GATE_SCHEMA})",
    GateOptions,
    _gradients,
    _launch_backward,
    passes.explain_moments,
)


def _save(
    results: Tensors, input: Tensor, gate: Tensor, weight: Any, _: Any, options: GateOptions
) -> Any:
    return (input, gate, to_save(weight), results["moments"]), (options,)


def _backward(
    grads: Grads,
    needs: set[str],
    input: Tensor,
    gate: Tensor,
    weight: Any,
    moments: Tensor,
    fields: Sequence[Any],
) -> Grads:
    grad: Any = grads["output"]
    options, with_weight = GateOptions(*fields), "weight" in needs
    route = routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        found = reference.gated_backward(grad, input, gate, weight, options, with_weight)
        return dict(zip(_INPUTS, found, strict=True))
    # A saved-tensor hook may hand back any strides.
    return BACKWARD(
        route is Route.EAGER, grad, input, gate, weight, moments.contiguous(), with_weight, options
    )


FORWARD.differentiate_by(Gradient(_INPUTS, {"output": _INPUTS}, _save, _backward))
