"""Assigns a value to a tensor that `torch.nn.utils.parametrize` computes from another."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._core import checks

_NEWTON_STEPS = 100


def _solve(parametrizations: Any, target: Tensor) -> Tensor:
    """Returns the original tensor that the parametrizations map to `target`, by Newton's method.

    They must be elementwise functions, like the `exp` or `softplus` that keeps a scale positive.
    """
    with torch.inference_mode(False), torch.enable_grad():
        original, target = parametrizations.original.detach().clone(), target.clone()
        for _ in range(_NEWTON_STEPS):
            value = original = original.detach().requires_grad_()
            for parametrization in parametrizations:
                value = parametrization(value)
            (slope,) = torch.autograd.grad(value.sum(), original)
            limit = original.abs().clamp(min=1)  # a longer step could make an exponential overflow
            original = original + ((target - value) / slope).nan_to_num(0).clamp(-limit, limit)
    solution: Tensor = original.detach()
    return solution


def assign_parametrized(op: str, module: Any, name: str, value: Tensor) -> None:
    """Changes the original tensors behind `module.<name>`, so that it evaluates to `value`.

    They are written in place, because an optimizer, FSDP or a CUDA graph may hold their memory.
    """
    parametrizations = module.parametrizations[name]
    originals = [*parametrizations.parameters(False), *parametrizations.buffers(False)]
    if all(hasattr(parametrization, "right_inverse") for parametrization in parametrizations):
        solution = value
        for parametrization in reversed(parametrizations):
            solution = parametrization.right_inverse(solution)
        # The first parametrization may take several tensors, and then its inverse returns as many.
        solutions = [solution] if isinstance(solution, Tensor) else solution
        for original, values in zip(originals, solutions, strict=True):
            original.copy_(values)
        return
    before = originals[0].clone()
    originals[0].copy_(_solve(parametrizations, value))
    tolerance = max(8 * torch.finfo(value.dtype).eps, 1e-3)
    if not torch.allclose(parametrizations(), value, rtol=tolerance, atol=0):
        originals[0].copy_(before)
        checks.reject(
            op,
            f"the parametrization of {name} does not reach the observer's value. Give it a "
            f"right_inverse, or set {name} yourself and call disable_observer",
        )
