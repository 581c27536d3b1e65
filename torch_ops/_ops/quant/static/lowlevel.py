"""Fake quantization's passes one at a time. `torch_ops.lowlevel` has what they share."""

import torch
from torch import Tensor

from torch_ops._core import native
from torch_ops._core.buffers import mark_written, on_stream, single_pass, take_buffers
from torch_ops._core.checks import check_strided, check_tensor
from torch_ops._ops.quant.static import checks


@single_pass
def fake_quantize_forward(
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    *,
    group_size: int | None = None,
    convention: str = "torch",
    out: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Tensor:
    """What `torch_ops.fake_quantize` returns.

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a floating tensor that broadcasts to `input`.
        zero_point: A number in the quantized range, or a tensor that broadcasts to `input`.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.
        group_size: As in `torch_ops.fake_quantize`.
        convention: "torch", "onnx" or "megengine".
        out: A buffer for the result, which may be `input` itself.
        stream: The CUDA stream to run and allocate on, in place of the current one.
    """
    op = "fake_quantize_forward"
    qparams = checks.general_qparams(
        input, scale, zero_point, quant_min, quant_max, group_size, convention
    )
    check_strided(op, input=input, scale=qparams.scale, zero_point=qparams.zero_point)
    with on_stream(op, input, stream):
        (output,) = take_buffers(op, [out], output=lambda: torch.empty_like(input))
        native.fake_quantize_into(input, *qparams, output, None)
    mark_written([output])
    return output


@single_pass
def fake_quantize_backward(
    grad: Tensor,
    input: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    quant_min: int,
    quant_max: int,
    *,
    group_size: int | None = None,
    convention: str = "torch",
    out: Tensor | None = None,
    stream: torch.cuda.Stream | None = None,
) -> Tensor:
    """The input's gradient: `grad` where `input` is not clipped, and zero elsewhere.

    It needs nothing from the forward pass.

    Args:
        grad: The output's gradient.
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a floating tensor that broadcasts to `input`.
        zero_point: A number in the quantized range, or a tensor that broadcasts to `input`.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.
        group_size: As in `torch_ops.fake_quantize`.
        convention: "torch", "onnx" or "megengine".
        out: A buffer for the result, which may be `grad` itself.
        stream: The CUDA stream to run and allocate on, in place of the current one.
    """
    op = "fake_quantize_backward"
    check_tensor(op, "grad", grad)
    qparams = checks.general_qparams(
        input, scale, zero_point, quant_min, quant_max, group_size, convention
    )
    check_strided(op, grad=grad, input=input, scale=qparams.scale, zero_point=qparams.zero_point)
    with on_stream(op, input, stream):
        (grad_input,) = take_buffers(op, [out], grad_input=lambda: torch.empty_like(input))
        native.fake_quantize_grads_into(grad, input, *qparams, 1.0, grad_input, None, None, None)
    mark_written([grad_input])
    return grad_input
