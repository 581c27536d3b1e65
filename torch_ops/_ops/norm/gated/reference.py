"""The gated norm in torch primitives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype
from torch_ops._ops.norm.options import SILU, GateOptions
from torch_ops._ops.norm.reference import activate, norm, norm_backward


def gated(
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    options: GateOptions,
    out_dtype: torch.dtype,
    norm: Callable[..., Tensor] = norm,
) -> Tensor:
    """Another `norm` composes it from kernels, or from ATen's op."""
    real = compute_dtype(input.dtype)
    gate = gate.to(real)
    activated = torch.nn.functional.silu(gate) if options.activation == SILU else gate.sigmoid()
    weight = None if weight is None else weight.to(real)
    if options.gate_first:
        output = norm(input * activated, weight, None, options.norm, real)
    else:
        output = norm(input, weight, None, options.norm, real) * activated
    return output.to(out_dtype).contiguous()


def gated_backward(
    grad_output: Tensor,
    input: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    options: GateOptions,
    with_weight: bool,
    norm: Callable[..., Tensor] = norm,
    norm_backward: Callable[..., Any] = norm_backward,
) -> list[Any]:
    """The gradients of input, gate and weight, as `norm_backward` gives them."""
    real, wanted = compute_dtype(input.dtype), (True, with_weight, False)
    activated, slope = activate(gate.to(real), options.activation)
    x, weight = input.to(real), None if weight is None else weight.to(real)
    if options.gate_first:
        of_product, of_weight, _ = norm_backward(
            grad_output, x * activated, weight, options.norm, wanted
        )
        return [of_product * activated, of_product * x * slope, of_weight]
    of_input, of_weight, _ = norm_backward(grad_output * activated, x, weight, options.norm, wanted)
    return [of_input, grad_output * norm(x, weight, None, options.norm, real) * slope, of_weight]
