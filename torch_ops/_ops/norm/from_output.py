"""The passes of a norm that saves its output. csrc/norm/kept_columns.h has the method.

Beside the moments they save each column's slot, the kept columns, and an anchor: a tensor of the
input's shape and dtype with one element, through which a second derivative reaches the input.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import compute_dtype
from torch_ops._core.passes import Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.norm import dtypes, kept_columns, passes, reference
from torch_ops._ops.norm.options import SCHEMA, Options
from torch_ops._ops.norm.passes import like_parameter, packed, run_fused, to_save

WIDEST = 65536  # beyond that, numbering the columns would show in the time
_INPUTS = "input", "weight", "bias"


def _results(
    input: Tensor, weight: Any, bias: Any, dtype: torch.dtype, options: Options
) -> Allocators:
    width = math.prod(options.shape(input))
    return {
        "output": lambda: passes.like(input, options, dtype),
        "anchor": lambda: input.new_empty_strided(input.shape, [0] * input.ndim),
        "moments": lambda: passes.moments_for(input, options),
        "slots": lambda: input.new_empty(width, dtype=torch.int32),
        "kept": lambda: input.new_empty(options.count_rows(input), width, dtype=dtype),
    }


def _launch(
    to: Tensors, input: Tensor, weight: Any, bias: Any, dtype: Any, options: Options
) -> None:
    passes.FORWARD.launch(to, input, None, weight, bias, dtype, options)
    operands = input, packed(weight), packed(bias), to["moments"], *options[:-1]
    native.keep_columns_into(*operands, to["slots"], to["kept"])


FORWARD = Pass(
    "_norm_saving_output(Tensor input, Tensor? weight, Tensor? bias, ScalarType out_dtype, "
    f"{SCHEMA})",
    Options,
    _results,
    _launch,
    passes.explain_dims,
)


def _restore(
    output: Tensor,
    weight: Any,
    bias: Any,
    moments: Tensor,
    slots: Tensor,
    kept: Tensor,
    options: Options,
) -> Tensor:
    """An input with a mean of zero, which has the same gradients."""
    x, axes, shape = (
        output.to(compute_dtype(output.dtype)),
        options.axes(output),
        options.shape(output),
    )
    x = x if bias is None else x - reference.spread(bias, x, options)
    x = x if weight is None else x / (reference.spread(weight, x, options) + options.weight_offset)
    last = list(range(x.ndim - options.dims, x.ndim))
    rows: Tensor = x.movedim(axes, last)
    apart = kept[:, slots.clamp(min=0)].to(x.dtype)
    normal = torch.where(slots < 0, rows.reshape(-1, math.prod(shape)), apart)
    return (
        (normal * (moments[-1, :, None] + options.eps).sqrt()).view(rows.shape).movedim(last, axes)
    )


def _gradients(grad: Tensor, output: Tensor, weight: Any, bias: Any, *rest: Any) -> Allocators:
    """Autograd rounds a gradient that has more bits than the input."""
    *_, input_dtype, wanted, options = rest
    check_wanted("_norm_backward_from_output", wanted)
    dtype = output.dtype if input_dtype.itemsize <= output.itemsize else compute_dtype(output.dtype)
    return {
        "input": wanted[0] and (lambda: passes.like(output, options, dtype)),
        "weight": wanted[1] and like_parameter(weight),
        "bias": wanted[2] and like_parameter(bias),
    }


def _launch_backward(
    to: Tensors, grad: Tensor, output: Tensor, weight: Any, bias: Any, *rest: Any
) -> None:
    moments, slots, kept, _, wanted, options = rest
    scratch = passes.scratch_for(to, output, moments)
    operands = (
        packed(weight),
        packed(bias),
        moments,
        slots,
        kept,
        *options[:-1],
        *map(to.get, _INPUTS),
    )
    if run_fused(
        lambda *read: workspace.run(
            native.norm_backward_from_output_into, output, scratch, *read, *operands
        ),
        grad,
        output,
    ):
        return
    x, about_zero = _restore(output, weight, bias, moments, slots, kept, options), moments.clone()
    about_zero[:-1] = 0
    parameters = dtypes.cast(weight, x.dtype), dtypes.cast(bias, x.dtype)
    found = passes.BACKWARD.run((grad, None, x, *parameters, about_zero, None, wanted, options))
    for name, result in to.items():
        result.copy_(found[name])


BACKWARD = Pass(
    "_norm_backward_from_output(Tensor grad_output, Tensor output, Tensor? weight, Tensor? bias, "
    f"Tensor moments, Tensor slots, Tensor kept, ScalarType input_dtype, bool[] wanted, {SCHEMA})",
    Options,
    _gradients,
    _launch_backward,
    passes.explain_moments,
)


def _save(results: Tensors, input: Tensor, weight: Any, bias: Any, _: Any, options: Options) -> Any:
    kept = kept_columns.trim(results["kept"], results["slots"])
    own = results["moments"], results["slots"], kept, results["anchor"]
    return (results["output"], to_save(weight), to_save(bias), *own), (options,)


def _backward(
    grads: Grads, needs: set[str], output: Tensor, weight: Any, bias: Any, *rest: Any
) -> Grads:
    moments, slots, kept, anchor, fields = rest
    grad, of_anchor, options = grads["output"], grads.get("anchor"), Options(*fields)
    if grad is None:
        return {"input": of_anchor}
    wanted: Sequence[bool] = [name in needs for name in _INPUTS]
    if not is_compiling():
        kept_columns.hold(kept)
    # A saved-tensor hook may hand back any strides.
    own = moments.contiguous(), slots.contiguous(), kept.contiguous()
    route = routing.route_backward(grad, None)
    found: dict[str, Any]
    if route is Route.REFERENCE:
        x = anchor.to(compute_dtype(output.dtype), memory_format=torch.contiguous_format, copy=True)
        with torch.no_grad():
            x.copy_(_restore(output, weight, bias, *own, options))
        found = dict(
            zip(_INPUTS, reference.norm_backward(grad, x, weight, options, wanted), strict=True)
        )
    else:
        found = BACKWARD(
            route is Route.EAGER, grad, output, weight, bias, *own, anchor.dtype, wanted, options
        )
    return (
        found
        if of_anchor is None or not wanted[0]
        else found | {"input": found["input"] + of_anchor}
    )


FORWARD.differentiate_by(
    Gradient(_INPUTS, {"output": _INPUTS, "anchor": _INPUTS[:1]}, _save, _backward)
)


def norm(
    is_eager: bool, input: Tensor, weight: Any, bias: Any, dtype: Any, options: Options
) -> Tensor | None:
    """None if the call has to save its input, or has nothing to save."""
    learns = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (input, weight, bias)
    )
    broadcasts = any(options.broadcasts(parameter) for parameter in (weight, bias))
    if not learns or broadcasts or input.numel() == 0 or math.prod(options.shape(input)) > WIDEST:
        return None
    # A compiled graph could free none of the room for kept columns, so the input costs it less.
    if not is_eager and is_compiling():
        return None
    return FORWARD(is_eager, input, weight, bias, dtype, options)["output"]
