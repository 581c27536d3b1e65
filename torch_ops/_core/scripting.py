"""Stand-ins that `torch.jit.script` compiles in place of the public functions.

TorchScript cannot compile the router, and a scripted model has to run without this package. So each
stand-in computes the same result with torch's own ops.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

Function = TypeVar("Function", bound=Callable[..., object])


def scripted_as(stand_in: Callable[..., object]) -> Callable[[Function], Function]:
    """Makes TorchScript compile `stand_in` in place of the decorated function."""

    def mark(function: Function) -> Function:
        vars(function)["__prepare_scriptable__"] = lambda: stand_in
        return function

    return mark


def scripted_like(stock: Callable[..., object]) -> Callable[[Function], Function]:
    """Makes TorchScript compile `stock`, which has the same signature, in place of a method."""

    def mark(method: Function) -> Function:
        vars(method)["__wrapped__"] = stock
        return method

    return mark


def _norm(
    centered: bool,
    input: Tensor,
    shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    dim: int | None,
    dtype: torch.dtype,
    weight_offset: float,
) -> Tensor:
    x = input if input.dtype == torch.float64 else input.float()
    if weight is not None:
        weight = weight.to(x.dtype) + weight_offset
    if bias is not None:
        bias = bias.to(x.dtype)
    last = [axis - len(shape) for axis in range(len(shape))]
    axes = last if dim is None else [dim + axis for axis in range(len(shape))]
    x = x.movedim(axes, last)
    # Torch's norms take no parameters that broadcast, so those are applied afterwards.
    factor: Tensor | None = None
    offset: Tensor | None = None
    if weight is not None and weight.dim() > len(shape):
        factor, weight = weight.movedim(axes, last), None
    if bias is not None and (bias.dim() > len(shape) or factor is not None):
        offset, bias = bias.movedim(axes, last) if bias.dim() > len(shape) else bias, None
    if centered and eps is not None:
        x = torch.layer_norm(x, shape, weight, bias, eps)
    else:
        x = torch.rms_norm(x, shape, weight, eps)
    if factor is not None:
        x = x * factor
    if offset is not None:
        x = x + offset
    x = x.movedim(last, axes).to(dtype)
    return x.contiguous() if input.is_contiguous() else x


def layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    save_output: bool = False,
) -> Tensor:
    dtype = input.dtype if out_dtype is None else out_dtype
    return _norm(True, input, normalized_shape, weight, bias, eps, dim, dtype, weight_offset)


def rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    save_output: bool = False,
) -> Tensor:
    dtype = input.dtype if out_dtype is None else out_dtype
    return _norm(False, input, normalized_shape, weight, None, eps, dim, dtype, weight_offset)


def _add(
    input: Tensor, residual: Tensor, gate: Tensor | None, dims: int, dim: int | None
) -> Tensor:
    if gate is None:
        return input + residual
    if dim is not None and gate.dim() == dims:
        gate = gate.reshape(list(gate.shape) + [1] * (input.dim() - dim % input.dim() - dims))
    x = input if input.dtype == torch.float64 else input.float()
    return (x * gate + residual).to(torch.promote_types(input.dtype, residual.dtype))


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    summed = _add(input, residual, gate, len(normalized_shape), dim)
    dtype = input.dtype if out_dtype is None else out_dtype
    return layer_norm(
        summed, normalized_shape, weight, bias, eps, dim, dtype, weight_offset
    ), summed


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    dim: int | None = None,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    gate: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    summed = _add(input, residual, gate, len(normalized_shape), dim)
    dtype = input.dtype if out_dtype is None else out_dtype
    return rms_norm(summed, normalized_shape, weight, eps, dim, dtype, weight_offset), summed


def gated_rms_norm(
    input: Tensor,
    gate: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    activation: str = "silu",
    gate_first: bool = False,
    out_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    if activation not in ["silu", "sigmoid"]:
        raise ValueError("torch_ops.gated_rms_norm: activation must be 'silu' or 'sigmoid'")
    x = input if input.dtype == torch.float64 else input.float()
    gate = torch.sigmoid(gate.to(x.dtype)) if activation == "sigmoid" else silu(gate.to(x.dtype))
    x = rms_norm(
        x * gate if gate_first else x, normalized_shape, weight, eps, None, None, weight_offset
    )
    return (x if gate_first else x * gate).to(input.dtype if out_dtype is None else out_dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    x = input if input.dtype == torch.float64 else input.float()
    if weight is not None:
        weight = weight.to(x.dtype)
    if bias is not None:
        bias = bias.to(x.dtype)
    x = torch.group_norm(x, num_groups, weight, bias, eps)
    if activation is not None:
        if activation != "silu":
            raise ValueError("torch_ops.group_norm: activation must be None or 'silu'")
        x = silu(x)
    return x.to(input.dtype if out_dtype is None else out_dtype)


def rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    whole, width = input if input.dtype == torch.float64 else input.float(), cos.size(-1)
    x = whole[..., :width]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    output = x * cos.to(x.dtype) + turned * sin.to(x.dtype)
    if width != input.size(-1):
        output = torch.cat([output, whole[..., width:]], -1)
    return output.to(input.dtype if out_dtype is None else out_dtype)


def rms_norm_rope(
    input: Tensor,
    cos: Tensor,
    sin: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    interleaved: bool = False,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    x = input if input.dtype == torch.float64 else input.float()
    x = rms_norm(x, normalized_shape, weight, eps, None, None, weight_offset)
    return rope(x, cos, sin, interleaved, input.dtype if out_dtype is None else out_dtype)


def act_and_mul(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    if activation not in ["silu", "gelu", "gelu_tanh"]:
        raise ValueError("torch_ops.act_and_mul: activation must be 'silu', 'gelu' or 'gelu_tanh'")
    x = gate if gate.dtype == torch.float64 else gate.float()
    if activation == "silu":
        x = silu(x)
    else:
        x = gelu(x, approximate="none" if activation == "gelu" else "tanh")
    return (x * up).to(gate.dtype)


def per_tensor(
    input: Tensor, scale: Tensor | float, zero_point: Tensor | int, quant_min: int, quant_max: int
) -> Tensor:
    if isinstance(scale, float) and isinstance(zero_point, int):
        return torch.fake_quantize_per_tensor_affine(input, scale, zero_point, quant_min, quant_max)
    one = torch.ones([1], dtype=torch.int32, device=input.device)
    scales = one * scale if isinstance(scale, float) else scale.float()
    zeros = one * zero_point if isinstance(zero_point, int) else zero_point.float().round().int()
    return torch.fake_quantize_per_tensor_affine(input, scales, zeros, quant_min, quant_max)


def per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    zero_point = zero_point.float() if zero_point.is_floating_point() else zero_point.int()
    axis = axis + input.dim() if axis < 0 else axis
    return torch.fake_quantize_per_channel_affine(
        input, scale.float(), zero_point, axis, quant_min, quant_max
    )
