"""Holds a formula to the `forward` that it would replace, on small tensors on the CPU."""

import concurrent.futures
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._accelerate.formula import Formula, Objection, defining_forward
from torch_ops._accelerate.sample import Specimen
from torch_ops._accelerate.slots import stock_class
from torch_ops._core import eager

_verdicts: dict[object, Objection | None] = {}


class Mismatch(Exception):
    """Its argument names the result in which the two part."""


def forget() -> None:
    """A library may have been patched since the last trials."""
    _verdicts.clear()


def verdict(formula: Formula, module: Module) -> Objection | None:
    kind = defining_forward(stock_class(type(module)))
    specimen = Specimen(module, kind, formula.depends_on_shapes)
    key = type(formula), formula.stock, specimen.key()
    if key not in _verdicts:
        eager.load()  # now, since the trial would hide its warning
        # A new thread is outside the caller's autocast, no_grad, default device and other modes.
        with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(1) as pool:
            warnings.simplefilter("ignore")
            _verdicts[key] = pool.submit(_hold, type(formula)(formula.stock), specimen).result()
    return _verdicts[key]


def _hold(formula: Formula, specimen: Specimen) -> Objection | None:
    try:
        with torch.autograd.set_detect_anomaly(False):  # which holds for all threads
            return formula.compare(specimen)
    except Mismatch as mismatch:
        return Objection(f"in a trial its {mismatch} differed from torch_ops's", formula.advice)
    except Exception as error:  # another version of a library may differ in any way
        return Objection(f"its trial failed with {error!r}", formula.advice)


def decades(dtype: torch.dtype) -> list[float]:
    """From tiny to large, as far as squares and reciprocals stay within the dtype's range."""
    lowest, highest = (-2, 2) if dtype is torch.float16 else (-8, 6)
    return [10.0**exponent for exponent in range(lowest, highest + 1)]


def noise(
    sizes: Sequence[float], shape: Sequence[int], dtype: torch.dtype, seed: int = 1
) -> Tensor:
    """A slice of `shape` for each size. Signs alternate, so that no narrow row is near constant."""
    shape, generator = (len(sizes), *shape), torch.Generator().manual_seed(seed)
    values = torch.rand(shape, generator=generator, dtype=torch.float32) + 0.25
    for dim in range(len(shape)):
        values.movedim(dim, 0)[::2].neg_()
    factors = torch.tensor(sizes, dtype=torch.float32).view(-1, *[1] * (len(shape) - 1))
    return ((values + 0.125) * factors).to(dtype)


def like(tensor: Tensor) -> Tensor:
    """An incoming gradient for it."""
    generator = torch.Generator().manual_seed(2)
    return torch.randn(tensor.shape, generator=generator, dtype=torch.float32).to(tensor.dtype)


def gradients(output: Tensor, grad: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    if not output.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(output, leaves, grad, materialize_grads=True)


def step(
    forward: Callable[..., Any],
    module: Any,
    x: Tensor,
    learned: Sequence[str] = (),
    others: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The output, the input's gradient, and those of the `learned` tensors and the `others`."""
    others = [other.clone().requires_grad_() for other in others]
    leaves = [
        x.clone().requires_grad_(),
        *(vars(module)[name].requires_grad_() for name in learned),
        *others,
    ]
    output = forward(module, leaves[0], *others)
    return [output.detach(), *gradients(output, like(output), leaves)]


def rounding(*dtypes: torch.dtype) -> float:
    """What a few roundings in the narrowest of these add up to. Float32 also sums long rows."""
    return max([64 * torch.finfo(torch.float32).eps, *(4 * torch.finfo(d).eps for d in dtypes)])


def largest_in_rows(tensor: Tensor) -> Tensor:
    magnitudes = tensor.detach().double().abs().nan_to_num(0, 0)
    return magnitudes.amax(list(range(1, tensor.ndim)), keepdim=True)


def check(name: str, ours: Tensor, stock: Tensor, tolerance: Tensor | float = 0.0) -> None:
    """Where the stock result is not finite, the manual says what ours is."""
    if ours.dtype is not stock.dtype or ours.shape != stock.shape:
        raise Mismatch(f"{name}'s dtype or shape")
    if not (((ours.double() - stock.double()).abs() <= tolerance) | ~stock.isfinite()).all():
        raise Mismatch(name)


def check_sums(name: str, ours: Tensor, stock: Tensor, share: float) -> None:
    """Terms cancel in a parameter's gradient, so its largest element is the measure."""
    largest = stock.double().abs().nan_to_num(0, 0).max().item()
    check(f"gradient of {name}", ours, stock, share * largest)
