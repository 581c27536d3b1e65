"""Layer norm's passes one at a time. `torch_ops.lowlevel` has what they share."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, contiguous_format, empty_like

from torch_ops._core import native, workspace
from torch_ops._core.buffers import mark_written, on_stream, single_pass, take_buffers
from torch_ops._core.checks import (
    check_allocated,
    check_strided,
    check_tensor,
    compute_dtype,
    reject,
)
from torch_ops._ops.norm import checks
from torch_ops._ops.norm.passes import packed

Triple = tuple[Tensor, Tensor, Tensor]


def _check(
    op: str, eps: float, weight: Tensor | None, bias: Tensor | None, **tensors: Tensor
) -> None:
    for name, tensor in tensors.items():
        check_tensor(op, name, tensor)
    checks.check_tensors(op, tensors["input"], weight=weight, bias=bias)
    check_strided(op, weight=weight, bias=bias, **tensors)
    checks.check_numbers(op, eps)
    if tensors["input"].ndim == 0:
        reject(op, "input must have at least one dimension")


def _contiguous(op: str, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    check_allocated(op, mean=mean, var=var)
    return mean.contiguous(), var.contiguous()


def _like(input: Tensor) -> Callable[[], Tensor]:
    return lambda: empty_like(input, memory_format=contiguous_format)


@single_pass
def layer_norm_forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    out: Sequence[Tensor | None] | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Triple:
    """Normalizes `input` over its last dimension, and returns `(output, mean, var)`.

    `mean` and `var` have the input's shape with a last dimension of 1. They are float32, or float64
    for a float64 input. `var` is the biased variance, without `eps`.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        weight: A factor for each column, or None.
        bias: An offset for each column, or None.
        eps: Added to the variance. It must not be negative.
        out: A buffer or None for each result. That of `output` may be `input` itself.
        stream: The CUDA stream to run and allocate on, in place of the current one.
    """
    op = "layer_norm_forward"
    _check(op, eps, weight, bias, input=input)

    def moment() -> Tensor:
        return input.new_empty((*input.shape[:-1], 1), dtype=compute_dtype(input.dtype))

    with on_stream(op, input, stream):
        output, mean, var = results = take_buffers(
            op, out, output=_like(input), mean=moment, var=moment
        )
        operands = (input, packed(weight), packed(bias), eps)
        workspace.run(native.layer_norm_forward_into, input, None, *operands, *results)
        if input.shape[-1] == 0:
            mean.fill_(math.nan)
            var.fill_(math.nan)
    mark_written(results)
    return output, mean, var


@single_pass
def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    *,
    out: Sequence[Tensor | None] | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Triple:
    """Returns `(grad_input, grad_weight, grad_bias)`, from what `layer_norm_forward` returned.

    Args:
        grad: The output's gradient.
        input: That of the forward pass.
        weight: Likewise. With None, the parameters' gradients are those of a weight of ones in the
            input's dtype.
        mean: From the forward pass.
        var: From the forward pass.
        eps: That of the forward pass.
        out: A buffer or None for each result. They are overwritten, not added to. That of
            `grad_input` may be `grad` itself.
        stream: The CUDA stream to run and allocate on, in place of the current one.
    """
    op = "layer_norm_backward"
    _check(op, eps, weight, None, input=input, grad=grad, mean=mean, var=var)

    def parameter() -> Tensor:
        return input.new_empty(input.shape[-1], dtype=(input if weight is None else weight).dtype)

    with on_stream(op, input, stream):
        grad_input, grad_weight, grad_bias = results = take_buffers(
            op, out, grad_input=_like(input), grad_weight=parameter, grad_bias=parameter
        )
        if not (mean.is_contiguous() and var.is_contiguous()):
            mean, var = _contiguous(op, mean, var)
        operands = (grad, input, packed(weight), mean, var, eps)
        scratch = workspace.for_parameter_grads(input, input.shape[-1])
        workspace.run(native.layer_norm_backward_into, input, scratch, *operands, *results)
        if input.numel() == 0:
            grad_weight.zero_()
            grad_bias.zero_()
    mark_written(results)
    return grad_input, grad_weight, grad_bias


@single_pass
def layer_norm_inference(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    *,
    out: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Tensor:
    """Normalizes `input` with the given `mean` and `var`, which it only reads.

    Ordinary evaluation wants `torch_ops.layer_norm`: a layer norm has no running statistics, and
    measures each row even at inference time.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        weight: A factor for each column, or None.
        bias: An offset for each column, or None.
        mean: In the shape and dtype that `layer_norm_forward` gives it.
        var: Likewise.
        eps: Added to the variance. It must not be negative.
        out: A buffer for the result, which may be `input` itself.
        stream: The CUDA stream to run and allocate on, in place of the current one.
    """
    op = "layer_norm_inference"
    _check(op, eps, weight, bias, input=input, mean=mean, var=var)
    with on_stream(op, input, stream):
        (output,) = take_buffers(op, [out], output=_like(input))
        if not (mean.is_contiguous() and var.is_contiguous()):
            mean, var = _contiguous(op, mean, var)
        operands = (input, packed(weight), packed(bias), eps, output, mean, var)
        workspace.run(native.layer_norm_inference_into, input, None, *operands)
    mark_written([output])
    return output
