"""States fake quantization as ONNX's QuantizeLinear and DequantizeLinear.

The exporters translate torch's own ops to these too, but only for three ranges of codes, and torch
cannot export those ops with a dynamic size.
"""

import torch
from torch import Tensor

from torch_ops._ops.quant.static.options import ONNX, TORCH, QParams

# The ranges for which the exporters translate torch's ops.
TRANSLATED_RANGES = (0, 255), (-128, 127), (0, 127)


def code_dtype(input: Tensor, qparams: QParams) -> torch.dtype | None:
    """Returns the dtype of the codes, or None if the two nodes cannot express the call."""
    tensors = (t for t in (qparams.scale, qparams.zero_point) if t is not None)
    has_grid = qparams.axis is not None or all(t.numel() == 1 for t in tensors)
    if has_grid and qparams.rounding in (TORCH, ONNX) and input.dtype is not torch.float64:
        numbers = qparams.quant_min, qparams.quant_max, qparams.zero_point_number
        for dtype in (torch.uint8, torch.int8):
            if torch.iinfo(dtype).min <= min(numbers) and max(numbers) <= torch.iinfo(dtype).max:
                return dtype
    return None


def fake_quantize(input: Tensor, qparams: QParams, dtype: torch.dtype) -> Tensor:
    """Records the two nodes. Between them, a range that is narrower than `dtype`'s is clipped."""
    shape = () if qparams.axis is None else (-1,)

    def operand(tensor: Tensor | None, number: float, dtype: torch.dtype) -> Tensor:
        if tensor is None:
            return torch.tensor(number, dtype=dtype, device=input.device)
        is_rounded = tensor.is_floating_point() and not dtype.is_floating_point
        return (tensor.round() if is_rounded else tensor).detach().to(dtype).reshape(shape)

    scale = operand(qparams.scale, qparams.scale_number, torch.float32)
    zero_point = operand(qparams.zero_point, round(qparams.zero_point_number), dtype)

    def node(name: str, x: Tensor, result: torch.dtype) -> Tensor:
        operands = x.detach(), scale, zero_point
        return torch.onnx.ops.symbolic(
            name,
            operands,
            {} if qparams.axis is None else {"axis": qparams.axis},
            dtype=result,
            shape=input.shape,
        )

    codes = node("QuantizeLinear", input.float(), dtype)
    if (qparams.quant_min, qparams.quant_max) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        codes = codes.clamp(qparams.quant_min, qparams.quant_max)
    return node("DequantizeLinear", codes, torch.float32).to(input.dtype)
