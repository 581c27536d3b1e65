"""The trial of torchao's quantizers, which spares the differences that the manual lists."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.formula import Formula
from torch_ops._accelerate.sample import ANY_WIDTH, Specimen
from torch_ops._ops.quant.dynamic.spec import SCALE_DTYPES, Spec


def compare(formula: Formula, specimen: Specimen, spec: Spec) -> None:
    for dtype in SCALE_DTYPES:
        width = 4 * (spec.group_size or ANY_WIDTH)
        largest = trial.decades(spec.dtype_of_scales(torch.empty(0, dtype=dtype)))[-1]
        sizes = [size for size in trial.decades(dtype) if size <= largest]
        # A scale for the whole tensor sees the tiny rows only if they come alone.
        for rows in (sizes, sizes[:2]):
            modules = _uncalibrated(specimen), _uncalibrated(specimen)
            first, second = (trial.noise(rows, [width], dtype, seed) for seed in (1, 3))
            second[:, 1] *= 8  # which a static scale clips
            for x in (first, second):
                _compare_step(formula, modules, x, spec)


def _uncalibrated(specimen: Specimen) -> Any:
    module = specimen.build()
    vars(module).update(enabled=True, scale=None, zero_point=None, _initialized=True)
    return module


def _compare_step(formula: Formula, modules: tuple[Any, Any], x: Tensor, spec: Spec) -> None:
    leaves = [x.clone().requires_grad_() for _ in modules]
    stock, ours = formula.stock(modules[0], leaves[0]), formula.run(modules[1], leaves[1])
    trial.check("output", ours, stock)
    # Torchao rounds the gradient to fp8, or multiplies it by scales that 16 bits cannot hold.
    if spec.exponent_bits or spec.after_float8 or x.dtype is not torch.float32:
        return
    grad = trial.like(stock) * ~_may_round_to_a_bound(x, stock.detach(), spec)
    learned = [name for name, value in vars(modules[0]).items() if isinstance(value, Parameter)]
    expected, actual = (
        trial.gradients(output, grad, [leaf, *(getattr(module, name) for name in learned)])
        for output, leaf, module in zip((stock, ours), leaves, modules, strict=True)
    )
    share = trial.rounding(spec.dtype_of_scales(x))
    trial.check("gradient", actual[0], expected[0], share * trial.largest_in_rows(expected[0]))
    # A term is the difference between a code and the value that was rounded to it.
    share *= spec.quant_max - spec.quant_min
    for name, *grads in zip(learned, actual[1:], expected[1:], strict=True):
        trial.check_sums(name, grads[0], grads[1], share)


def _may_round_to_a_bound(x: Tensor, output: Tensor, spec: Spec) -> Tensor:
    """There torchao's gradient depends on torch's version. Far beyond it, both clip."""
    groups = output.view(len(x), -1, spec.group_size or x.shape[-1])
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    is_far = ((x.view_as(groups) - groups).abs() > highest - lowest) & (highest > lowest)
    return (((groups == lowest) | (groups == highest)) & ~is_far).view_as(x)
