"""Verifies the replacements for torchao's quantizers, apart from the documented differences."""

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ops._accelerate import compare
from torch_ops._accelerate.replacement import Replacement
from torch_ops._accelerate.sample import DEFAULT_WIDTH, Sample
from torch_ops._ops.quant.dynamic.spec import SCALE_DTYPES, Spec


def compare_quantizer(replacement: Replacement, sample: Sample, spec: Spec) -> None:
    """Runs two batches in each dtype, of which the first calibrates a static quantizer."""
    width = 4 * (spec.group_size or DEFAULT_WIDTH)
    for dtype in SCALE_DTYPES:
        largest = compare.magnitudes(spec.dtype_of_scales(torch.empty(0, dtype=dtype)))[-1]
        all_sizes = [size for size in compare.magnitudes(dtype) if size <= largest]
        # A scale for the whole tensor depends on the tiny rows only if they come alone.
        for sizes in (all_sizes, all_sizes[:2]):
            modules = _uncalibrated(sample), _uncalibrated(sample)
            first, second = (compare.random_rows(sizes, [width], dtype, seed) for seed in (1, 3))
            second[:, 1] *= 8  # so that a static scale clips this column
            for x in (first, second):
                _compare_step(replacement, *modules, x, spec)


def _uncalibrated(sample: Sample) -> Module:
    module: Module = sample.build()
    vars(module).update(enabled=True, scale=None, zero_point=None, _initialized=True)
    return module


def _compare_step(
    replacement: Replacement, stock_module: Module, our_module: Module, x: Tensor, spec: Spec
) -> None:
    stock_x, our_x = x.clone().requires_grad_(), x.clone().requires_grad_()
    stock_output = replacement.stock(stock_module, stock_x)
    our_output = replacement.run(our_module, our_x)
    compare.check("output", our_output, stock_output)
    # In these cases torchao's gradient is lossy. It is rounded to fp8, or multiplied by scales that
    # 16 bits cannot hold.
    if spec.exponent_bits or spec.after_float8 or x.dtype is not torch.float32:
        return
    grad = compare.random_grad(stock_output) * ~_is_near_a_bound(x, stock_output.detach(), spec)
    names = [name for name, value in vars(stock_module).items() if isinstance(value, Parameter)]
    stock, ours = (
        compare.backward(output, grad, leaf, {name: getattr(module, name) for name in names})
        for output, leaf, module in [
            (stock_output, stock_x, stock_module),
            (our_output, our_x, our_module),
        ]
    )
    rtol = compare.relative_tolerance(spec.dtype_of_scales(x))
    tolerance = rtol * compare.row_amax(stock.grad_input)
    compare.check("gradient", ours.grad_input, stock.grad_input, tolerance)
    # Each term of the scale's gradient is a code minus the value that was rounded to it, so its
    # error grows with the number of codes.
    compare.check_parameter_grads(ours, stock, rtol * (spec.quant_max - spec.quant_min))


def _is_near_a_bound(x: Tensor, output: Tensor, spec: Spec) -> Tensor:
    """Marks the elements that may have been rounded to the lowest or the highest code.

    Torchao's gradient for those depends on the version of torch. Elements far beyond a bound are
    not marked, since every version clips them.
    """
    groups = output.view(len(x), -1, spec.group_size or x.shape[-1])
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    is_far = ((x.view_as(groups) - groups).abs() > highest - lowest) & (highest > lowest)
    return (((groups == lowest) | (groups == highest)) & ~is_far).view_as(x)
