"""The inputs and the comparisons from which each `Replacement.compare` is built."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Mismatch(Exception):
    """A replacement disagrees with the stock `forward`. The argument names the result."""


class Results(NamedTuple):
    """The results of one forward and backward pass."""

    output: Tensor
    grad_input: Tensor
    grads: dict[str, Tensor]  # of the parameters and of any further inputs, by name


def magnitudes(dtype: torch.dtype) -> list[float]:
    """Returns the powers of ten whose squares and reciprocals stay well within `dtype`'s range."""
    lowest, highest = (-2, 2) if dtype is torch.float16 else (-8, 6)
    return [10.0**exponent for exponent in range(lowest, highest + 1)]


def random_rows(
    sizes: Sequence[float], shape: Sequence[int], dtype: torch.dtype, seed: int = 1
) -> Tensor:
    """Returns a tensor of `[len(sizes), *shape]` in which row i has values of about `sizes[i]`.

    Signs alternate along every dimension, so that even a narrow row is far from constant.
    """
    shape, generator = (len(sizes), *shape), torch.Generator().manual_seed(seed)
    values = torch.rand(shape, generator=generator, dtype=torch.float32) + 0.25
    for dim in range(len(shape)):
        values.movedim(dim, 0)[::2].neg_()
    factors = torch.tensor(sizes, dtype=torch.float32).view(-1, *[1] * (len(shape) - 1))
    return ((values + 0.125) * factors).to(dtype)


def random_grad(output: Tensor) -> Tensor:
    """Returns a gradient for `output`, which is the same for all outputs of one shape."""
    generator = torch.Generator().manual_seed(2)
    return torch.randn(output.shape, generator=generator, dtype=torch.float32).to(output.dtype)


def backward(output: Tensor, grad: Tensor, x: Tensor, leaves: dict[str, Tensor]) -> Results:
    """Differentiates `output`. A leaf that it does not depend on gets a gradient of zeros."""
    inputs = [x, *leaves.values()]
    if output.requires_grad:
        grad_input, *grads = torch.autograd.grad(output, inputs, grad, materialize_grads=True)
    else:
        grad_input, *grads = map(torch.zeros_like, inputs)
    return Results(output.detach(), grad_input, dict(zip(leaves, grads, strict=True)))


def step(
    forward: Callable[..., Tensor],
    module: object,
    x: Tensor,
    parameters: Sequence[str] = (),
    **other_inputs: Tensor,
) -> Results:
    """Runs `forward` and its backward pass, with gradients for the named `parameters` too."""
    x = x.clone().requires_grad_()
    others = {name: other.clone().requires_grad_() for name, other in other_inputs.items()}
    leaves = {name: vars(module)[name].requires_grad_() for name in parameters}
    output = forward(module, x, *others.values())
    return backward(output, random_grad(output), x, leaves | others)


def relative_tolerance(*dtypes: torch.dtype) -> float:
    """Allows for a few roundings in the narrowest of `dtypes`, and for long sums in float32."""
    return max([64 * torch.finfo(torch.float32).eps, *(4 * torch.finfo(d).eps for d in dtypes)])


def row_amax(tensor: Tensor) -> Tensor:
    """Returns the largest finite magnitude in each row, in a shape that broadcasts."""
    finite = tensor.detach().double().abs().nan_to_num(0, 0)
    return finite.amax(list(range(1, tensor.ndim)), keepdim=True)


def check(name: str, ours: Tensor, stock: Tensor, tolerance: Tensor | float = 0.0) -> None:
    """Raises `Mismatch` unless the two agree within an absolute tolerance.

    Elements whose stock value is not finite are ignored. The manual says what ours are there.
    """
    if ours.dtype is not stock.dtype or ours.shape != stock.shape:
        raise Mismatch(f"{name}'s dtype or shape")
    if not (((ours.double() - stock.double()).abs() <= tolerance) | ~stock.isfinite()).all():
        raise Mismatch(name)


def check_parameter_grads(ours: Results, stock: Results, rtol: float) -> None:
    """Compares `grads` relative to each one's largest element, since the terms of a sum cancel."""
    for name, expected in stock.grads.items():
        largest = expected.double().abs().nan_to_num(0, 0).max().item()
        check(f"gradient of {name}", ours.grads[name], expected, rtol * largest)
