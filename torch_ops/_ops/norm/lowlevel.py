"""The layer norm's functions in `torch_ops.lowlevel`, which explains `out` and `stream`."""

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
    """Copies strided statistics, after checking that their storage has not been freed."""
    check_allocated(op, mean=mean, var=var)
    return mean.contiguous(), var.contiguous()


def _like(input: Tensor) -> Callable[[], Tensor]:
    """Returns a function that allocates a contiguous tensor of the input's shape and dtype."""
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
    """Normalizes `input` over its last dimension, and also returns the statistics of each row.

        output = (input - mean) / sqrt(var + eps) * weight + bias

    Args:
        input: A float16, bfloat16, float32 or float64 tensor of shape (..., N), with any strides.
        weight: A factor of shape (N,), or None.
        bias: An offset of shape (N,), or None.
        eps: A number that is added to the variance. It must not be negative.
        out: A buffer, or None, for each of the three results. The buffer for `output` may be
            `input` itself.
        stream: The CUDA stream to run and allocate on. The default is the current one.

    Returns:
        The tuple `(output, mean, var)`. `mean` and `var` have the shape (..., 1). They are float32,
        or float64 for a float64 input. `var` is the biased variance, without `eps`.

    Example:
        >>> x = torch.tensor([[1.0, 5.0]])
        >>> torch_ops.lowlevel.layer_norm_forward(x, None, None, 0.0)
        (tensor([[-1.,  1.]]), tensor([[3.]]), tensor([[4.]]))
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
    """Computes a layer norm's gradients from the statistics that `layer_norm_forward` returned.

        normal = (input - mean) / sqrt(var + eps)
        g = grad * weight
        grad_input = (g - row_mean(g) - normal * row_mean(g * normal)) / sqrt(var + eps)
        grad_weight = sum_over_rows(grad * normal)
        grad_bias = sum_over_rows(grad)

    Args:
        grad: The gradient of the output, in the input's shape.
        input: The input of the forward pass, of shape (..., N).
        weight: The weight of the forward pass. None stands for ones in the input's dtype.
        mean: The mean that the forward pass returned.
        var: The variance that the forward pass returned.
        eps: The `eps` of the forward pass.
        out: A buffer, or None, for each of the three results. Buffers are overwritten, not added
            to. The buffer for `grad_input` may be `grad` itself.
        stream: The CUDA stream to run and allocate on. The default is the current one.

    Returns:
        The tuple `(grad_input, grad_weight, grad_bias)`. The last two have the shape (N,).

    Example:
        >>> from torch_ops import lowlevel
        >>> x, weight, grad = torch.randn(4, 3), torch.ones(3), torch.ones(4, 3)
        >>> _, mean, var = lowlevel.layer_norm_forward(x, weight, None, 1e-5)
        >>> _, _, grad_bias = lowlevel.layer_norm_backward(grad, x, weight, mean, var, 1e-5)
        >>> grad_bias
        tensor([4., 4., 4.])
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
    """Normalizes `input` over its last dimension with statistics that the caller supplies.

        output = (input - mean) / sqrt(var + eps) * weight + bias

    To evaluate a model, use `torch_ops.layer_norm` instead. A layer norm has no running statistics,
    and computes each row's own even at inference time.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor of shape (..., N), with any strides.
        weight: A factor of shape (N,), or None.
        bias: An offset of shape (N,), or None.
        mean: A tensor of shape (..., 1). It is float32, or float64 for a float64 input.
        var: A tensor of the same shape and dtype as `mean`.
        eps: A number that is added to the variance. It must not be negative.
        out: A buffer for the result, which may be `input` itself.
        stream: The CUDA stream to run and allocate on. The default is the current one.

    Returns:
        A tensor of the input's shape.

    Example:
        >>> x, mean, var = torch.tensor([[2.0, 6.0]]), torch.zeros(1, 1), torch.full((1, 1), 4.0)
        >>> torch_ops.lowlevel.layer_norm_inference(x, None, None, mean, var, 0.0)
        tensor([[1., 3.]])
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
