"""The forward and the backward pass of the layer norm and the RMS norm on the kernels.

The fused norms and the group norm share the helpers at the top of this file.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, contiguous_format, empty_like, preserve_format

from torch_ops._core import native, routing, workspace
from torch_ops._core.checks import (
    check_allocated,
    check_residual,
    check_shape,
    compute_dtype,
    reject,
)
from torch_ops._core.passes import Allocator, Allocators, Gradient, Grads, Pass, Tensors
from torch_ops._core.registration import check_wanted
from torch_ops._core.routing import Route
from torch_ops._ops.norm import checks, reference
from torch_ops._ops.norm.options import Options


def _has_packed_rows(parameter: Tensor, input: Tensor | None) -> bool:
    """Tells whether a parameter has one contiguous, aligned row for each sample of the batch.

    A chunk of a wider modulation tensor is such a parameter.
    """
    if input is None or not parameter.ndim == input.ndim > 2:
        return False
    rows, *_, width = parameter.shape
    is_matrix = width > 1 and parameter.numel() == rows * width
    return is_matrix and parameter.stride(-1) == 1 and parameter.stride(0) % 8 == 0


def packed(parameter: Tensor | None, input: Tensor | None = None) -> Tensor | None:
    """Returns a weight or a bias as the kernels can read it, which may take a copy.

    They need it to be contiguous and to start at a multiple of 16 bytes. A parameter that
    broadcasts against `input` may have gaps between its rows.
    """
    if parameter is None:
        return None
    if not parameter.storage_offset() % 8 and (
        parameter.is_contiguous() or _has_packed_rows(parameter, input)
    ):
        return parameter
    # Copying a tensor whose storage was freed would crash. The native op refuses it.
    if not parameter.untyped_storage().nbytes():
        return parameter
    return parameter.clone(memory_format=contiguous_format)


def run_fused(launch: Callable[..., bool], *tensors: Tensor | None) -> bool:
    """Tries `launch(*tensors)`, and then contiguous copies. Tells whether a kernel ran."""
    if launch(*tensors):
        return True
    copies = [t if t is None else t.contiguous() for t in tensors]
    return any(copy is not t for copy, t in zip(copies, tensors, strict=True)) and launch(*copies)


def new_like(input: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    """Allocates a tensor of the input's shape, with the strides that the norm's results have."""
    format = preserve_format if options.keeps_format(input) else contiguous_format
    return empty_like(input, dtype=dtype, memory_format=format)


def new_moments(input: Tensor, options: Options) -> Tensor:
    """Allocates the mean and the variance of each row, or for an RMS norm its mean square."""
    real = compute_dtype(input.dtype)
    return input.new_empty(1 + options.centered, options.count_rows(input), dtype=real)


def like_parameter(parameter: Tensor | None) -> Allocator:
    """Returns the allocator of a parameter's gradient."""
    return parameter is not None and (lambda: parameter.new_empty(parameter.shape))


def workspace_for(
    results: Tensors, input: Tensor, moments: Tensor, parameters: Sequence[str] = ("weight", "bias")
) -> Tensor | None:
    """Allocates the workspace that a backward pass needs for the parameters' gradients."""
    if not any(name in results for name in parameters):
        return None
    return workspace.for_parameter_grads(input, input.numel() // moments.shape[1])


def to_save(parameter: Tensor | None) -> Tensor | None:
    """Returns the tensor to save for a parameter: an alias if it is frozen, or else itself.

    DeepSpeed empties a parameter after the forward pass, and an alias keeps the values. Activation
    checkpointing makes its own alias of a parameter that requires grad.
    """
    return parameter if parameter is None or parameter.requires_grad else parameter.detach()


def check_dims(op: str, input: Tensor, options: Options) -> None:
    dim, dims = options.dim, options.dims
    if not 1 <= dims <= input.ndim - checks.check_dim(op, input, dim):
        reject(op, f"input of shape {list(input.shape)} has no {dims} dims from dim {dim}")


def check_trailing_dims(op: str, input: Tensor, dims: int) -> None:
    if not 1 <= dims <= input.ndim:
        reject(op, f"input of shape {list(input.shape)} has no {dims} dims")


def check_moments(op: str, moments: Tensor) -> None:
    if moments.ndim != 2 or moments.numel() == 0:
        reject(op, f"moments must have a column for each row, got shape {list(moments.shape)}")


class Forward(NamedTuple):
    input: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    out_dtype: torch.dtype
    options: Options


def _forward_results(args: Forward) -> Allocators:
    input, residual, options = args.input, args.residual, args.options

    def new_sum(residual: Tensor) -> Tensor:
        check_residual(options.name, input, residual)
        return new_like(input, options, torch.promote_types(input.dtype, residual.dtype))

    return {
        "output": lambda: new_like(input, options, args.out_dtype),
        "summed": residual is not None and (lambda: new_sum(residual)),
        "moments": lambda: new_moments(input, options),
    }


def _launch_forward(args: Forward, results: Tensors) -> None:
    input, residual, options = args.input, args.residual, args.options
    terms = input, residual
    if residual is not None:
        # The native op takes the wider term first, so its own message could name the wrong one.
        check_allocated(options.name, input=input, residual=residual)
        terms = (residual, input) if residual.itemsize > input.itemsize else terms
    parameters = packed(args.weight, input), packed(args.bias, input)
    output, summed, moments = results["output"], results.get("summed"), results.get("moments")
    rest = *parameters, *options.native(), output, summed, moments
    if not run_fused(
        lambda *read: workspace.run(native.norm_into, input, None, *read, *rest), *terms
    ):
        # No kernel applies these parameters, which broadcast, on this layout. Torch's ops do.
        normalized = new_like(input, options, compute_dtype(input.dtype))
        plain = *terms, None, None, *options.native(), normalized, summed, moments
        workspace.run(native.norm_into, input, None, *plain)
        output.copy_(reference.affine(normalized, args.weight, args.bias, options))


FORWARD = Pass(
    "_norm",
    Forward,
    _forward_results,
    _launch_forward,
    explain=lambda op, args: check_dims(op, args.input, args.options),
)


class Backward(NamedTuple):
    grad_output: Tensor
    grad_summed: Tensor | None
    input: Tensor  # the tensor that was normalized, which after a fused add is the sum
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor
    narrow_dtype: torch.dtype | None  # asks for "narrow", a 16-bit copy of the input's gradient
    wanted: Sequence[bool]  # whether to compute the gradients of input, weight and bias
    options: Options


def _backward_results(args: Backward) -> Allocators:
    input, narrow_dtype, wanted, options = args.input, args.narrow_dtype, args.wanted, args.options
    check_wanted("_norm_backward", wanted)
    return {
        "input": wanted[0] and (lambda: new_like(input, options, input.dtype)),
        "narrow": wanted[0]
        and narrow_dtype is not None
        and (lambda: new_like(input, options, narrow_dtype)),
        "weight": wanted[1] and like_parameter(args.weight),
        "bias": wanted[2] and like_parameter(args.bias),
    }


def _launch_backward(args: Backward, results: Tensors) -> None:
    grad, grad_summed, input = args.grad_output, args.grad_summed, args.input
    weight, moments, options = args.weight, args.moments, args.options
    if input.numel() == 0:
        check_shape("norm_backward", "grad_output", grad, tuple(input.shape))
        for result in results.values():
            result.zero_()
        return
    scratch = workspace_for(results, input, moments)
    input_grads = results.get("input"), results.get("narrow")
    parameter_grads = results.get("weight"), results.get("bias")

    def launch(*tensors: Tensor | None, sums: Sequence[Tensor | None] = parameter_grads) -> bool:
        arguments = *tensors, moments, *options.native(), *input_grads, *sums
        return workspace.run(native.norm_backward_into, input, scratch, *arguments)

    if run_fused(lambda *read: launch(*read, packed(weight, input)), grad, grad_summed, input):
        return
    # As in the forward pass, the kernel runs without the parameters, and torch's ops do the rest.
    grad = grad.to(compute_dtype(input.dtype))
    if "input" in results:
        launch(reference.weigh(grad, weight, options), grad_summed, input, None, sums=(None, None))
    if "weight" in results:
        normalized = FORWARD.run(Forward(input, None, None, None, grad.dtype, options))["output"]
        results["weight"].copy_(reference.over_rows(normalized.mul_(grad), weight, options))
    if "bias" in results:
        results["bias"].copy_(reference.over_rows(grad, results["bias"], options))


BACKWARD = Pass(
    "_norm_backward",
    Backward,
    _backward_results,
    _launch_backward,
    explain=lambda op, args: check_moments(op, args.moments),
)

INPUTS = "input", "residual", "weight", "bias"


class Saved(NamedTuple):
    normalized: Tensor  # the input, or after a fused add the sum
    weight: Tensor | None
    bias: Tensor | None
    moments: Tensor
    options: Options
    # A fused add may have a float32 and a 16-bit term. The kernel then writes the gradient of the
    # 16-bit term in that dtype, which spares autograd a cast.
    narrow_term: int | None  # the index of that term in `INPUTS`
    narrow_is_bfloat16: bool


def _save(args: Forward, results: Tensors) -> Saved:
    input, residual = args.input, args.residual
    narrow_term, is_bfloat16 = None, False
    if residual is not None and residual.dtype is not input.dtype:
        narrow_term = INPUTS.index("input" if input.itemsize == 2 else "residual")
        is_bfloat16 = torch.bfloat16 in (input.dtype, residual.dtype)
    normalized, weight, bias = (
        results.get("summed", input),
        to_save(args.weight),
        to_save(args.bias),
    )
    return Saved(
        normalized, weight, bias, results["moments"], args.options, narrow_term, is_bfloat16
    )


def _backward(saved: Saved, grads: Tensors, needs: Collection[str]) -> Grads:
    input, weight, bias, options = saved.normalized, saved.weight, saved.bias, saved.options
    grad, grad_summed = grads.get("output"), grads.get("summed")
    if grad is None:
        return {"input": grad_summed, "residual": grad_summed}
    wanted = "input" in needs or "residual" in needs, "weight" in needs, "bias" in needs
    route = routing.route_backward(grad, grad_summed)
    if route is Route.REFERENCE:
        total, grad_weight, grad_bias = reference.norm_backward(
            grad, input, weight, options, wanted, bias
        )
        if total is not None and grad_summed is not None:
            total = total + grad_summed
        return {"input": total, "residual": total, "weight": grad_weight, "bias": grad_bias}
    narrow_name, narrow_dtype = None, None
    if saved.narrow_term is not None and INPUTS[saved.narrow_term] in needs:
        narrow_name = INPUTS[saved.narrow_term]
        narrow_dtype = torch.bfloat16 if saved.narrow_is_bfloat16 else torch.float16
    moments = saved.moments.contiguous()  # A saved-tensor hook may hand back any strides.
    args = Backward(grad, grad_summed, input, weight, bias, moments, narrow_dtype, wanted, options)
    computed = BACKWARD(args, route is Route.EAGER)
    named = {**computed, "residual": computed.get("input")}
    if narrow_name is not None:
        named[narrow_name] = computed["narrow"]
    return named


GRADIENT = Gradient(INPUTS, {"output": INPUTS, "summed": ("input", "residual")}, Saved, _backward)
FORWARD.differentiate_by(GRADIENT, _save)
