"""RoPE on the kernels. One pass serves both directions, because the op is linear in its input.

The output's strides are an operand. The input's gradient thus gets the layout of the input,
whatever that of the incoming gradient is, and the views that made the input need no copy of it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ops._core import native, routing
from torch_ops._core.checks import FLOATING_DTYPES, check_floating, compute_dtype, reject
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.routing import Route
from torch_ops._core.strides import check_dense
from torch_ops._ops.rope import reference
from torch_ops._ops.rope.reference import Options

INPUTS = "input", "cos", "sin"


class Forward(NamedTuple):
    input: Tensor
    cos: Tensor
    sin: Tensor
    out_dtype: torch.dtype
    strides: Sequence[int]  # of the output
    options: Options


class Saved(NamedTuple):
    input: Tensor | None  # is saved only if a table requires a gradient
    cos: Tensor
    sin: Tensor
    input_dtype: int  # an index into `FLOATING_DTYPES`
    strides: Sequence[int]
    options: Options


def _results(args: Forward) -> Allocators:
    input, dtype = args.input, args.out_dtype
    return {"output": lambda: input.new_empty_strided(input.shape, args.strides, dtype=dtype)}


def _launch(args: Forward, results: Tensors) -> None:
    native.rope_into(args.input, args.cos, args.sin, *args.options, results["output"])


def _explain(op: str, args: Forward) -> None:
    check_dense(op, args.input.shape, args.strides)
    check_floating(op, "input", args.input.dtype)
    if compute_dtype(args.out_dtype) is not compute_dtype(args.input.dtype):
        reject(op, f"out_dtype cannot be {args.out_dtype} beside an input of {args.input.dtype}")


FORWARD = Pass("_rope", Forward, _results, _launch, _explain, inlines=lambda args: True)


def _save(args: Forward, results: Tensors) -> Saved:
    input = args.input if args.cos.requires_grad or args.sin.requires_grad else None
    dtype = FLOATING_DTYPES.index(args.input.dtype)
    return Saved(input, args.cos, args.sin, dtype, args.strides, args.options)


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    grad, cos, sin = grads["output"], saved.cos, saved.sin
    computed = {}
    if saved.input is not None and ("cos" in needs or "sin" in needs):
        computed = reference.table_grads(grad, saved.input, cos, saved.options)
    if "input" not in needs:
        return computed
    dtype, options = FLOATING_DTYPES[saved.input_dtype], saved.options.for_backward()
    route = routing.route_backward(grad, None)
    if route is Route.REFERENCE:
        return {**computed, "input": reference.rope(grad, cos, sin, options, dtype)}
    args = Forward(grad, cos, sin, dtype, saved.strides, options)
    return {**computed, "input": FORWARD(args, route is Route.EAGER)["output"]}


GRADIENT = Gradient(INPUTS, {"output": INPUTS}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
