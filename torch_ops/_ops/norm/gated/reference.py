"""Defines the gated norm in plain torch operations, which also run wherever no kernel can.

Both functions take the plain norm as an argument. A caller can pass one that runs on the plain
kernels, for layouts that have no fused kernel, or one that calls ATen's op, for export.
"""

from collections.abc import Callable, Sequence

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
    """Returns the output of the gated norm. `norm` takes the arguments of the reference norm."""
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
    norm_backward: Callable[..., Sequence[Tensor | None]] = norm_backward,
) -> list[Tensor | None]:
    """Returns the gradients of the input, the gate and the weight, in the compute dtype.

    The weight's gradient is None unless `with_weight` is set.
    """
    real, wanted = compute_dtype(input.dtype), (True, with_weight, False)
    activated, slope = activate(gate.to(real), options.activation)
    x, weight = input.to(real), None if weight is None else weight.to(real)
    if options.gate_first:
        grad_product, grad_weight, _ = norm_backward(
            grad_output, x * activated, weight, options.norm, wanted
        )
        assert grad_product is not None
        return [grad_product * activated, grad_product * x * slope, grad_weight]
    grad_input, grad_weight, _ = norm_backward(
        grad_output * activated, x, weight, options.norm, wanted
    )
    grad_gate = grad_output * norm(x, weight, None, options.norm, real) * slope
    return [grad_input, grad_gate, grad_weight]
