"""Defines the gated add in plain torch operations, which also run wherever no kernel can."""

import torch
from torch import Tensor

from torch_ops._core.checks import compute_dtype


def sum_dtype(input: Tensor, residual: Tensor) -> torch.dtype:
    """Returns the dtype of the sum. The gate does not widen it."""
    return torch.promote_types(input.dtype, residual.dtype)


def gated_add(input: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    """Returns `residual + input * gate`, which is rounded only once."""
    real = compute_dtype(input.dtype)
    return (input.to(real) * gate.to(real) + residual.to(real)).to(sum_dtype(input, residual))


def backward(
    grad_output: Tensor, input: Tensor, gate: Tensor, with_gate: bool
) -> dict[str, Tensor]:
    """Returns the gradients of "input" and, if `with_gate`, of "gate", in the compute dtype."""
    grad = grad_output.to(compute_dtype(grad_output.dtype))
    grads = {"input": grad * gate.to(grad.dtype)}
    if with_gate:
        grads["gate"] = (grad * input.to(grad.dtype)).sum_to_size(gate.shape)
    return grads
