"""Fake quantization's functions in `torch_ops.lowlevel`, which explains `out` and `stream`."""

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
    """Computes the output of `torch_ops.fake_quantize`, without recording a gradient.

        code = clamp(round(input / scale) + zero_point, quant_min, quant_max)
        output = (code - zero_point) * scale

    Args:
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a floating tensor that broadcasts to `input`.
        zero_point: A number from `quant_min` to `quant_max`, or a tensor that broadcasts to
            `input`.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.
        group_size: The number of elements that share a scale, as in `torch_ops.fake_quantize`.
        convention: The library whose rounding is reproduced: "torch", "onnx" or "megengine".
        out: A buffer for the result, which may be `input` itself.
        stream: The CUDA stream to run and allocate on. The default is the current one.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = torch.tensor([0.3, 1.1, 50.0])
        >>> torch_ops.lowlevel.fake_quantize_forward(x, 0.5, 0, -8, 7, out=x)  # in place
        tensor([0.5000, 1.0000, 3.5000])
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
    """Computes the gradient of the input of `torch_ops.fake_quantize`.

        code = round(input / scale) + zero_point
        grad_input = grad if quant_min <= code <= quant_max else 0

    The codes are computed again from `input`, so no result of the forward pass is needed.

    Args:
        grad: The gradient of the output, in the input's shape.
        input: A float16, bfloat16, float32 or float64 tensor with any strides.
        scale: A positive number, or a floating tensor that broadcasts to `input`.
        zero_point: A number from `quant_min` to `quant_max`, or a tensor that broadcasts to
            `input`.
        quant_min: The lowest integer code.
        quant_max: The highest integer code.
        group_size: The number of elements that share a scale, as in `torch_ops.fake_quantize`.
        convention: The library whose rounding is reproduced: "torch", "onnx" or "megengine".
        out: A buffer for the result, which may be `grad` itself.
        stream: The CUDA stream to run and allocate on. The default is the current one.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = torch.tensor([0.3, 1.1, 50.0])
        >>> torch_ops.lowlevel.fake_quantize_backward(torch.ones(3), x, 0.5, 0, -8, 7)
        tensor([1., 1., 0.])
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
