"""Multiplies an input by a rounded weight, and differentiates that product.

The backward pass rounds the weight again, so that no second copy of it is kept meanwhile.
csrc/eager/linear.h does the same in C++ for a weight without adapters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from torch_ops._core import eager, routing
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.qat.merging import Adapter, merged
from torch_ops.qat.quantizers import WeightQuantizer, fake_quantize


class _Saved(NamedTuple):
    """What the backward pass needs."""

    input: Tensor | None  # None if neither the weight nor an adapter is trained
    weight: Tensor  # the unrounded weight if there is a `spec`, and otherwise the rounded one
    amax: Tensor | None
    spec: Spec | None
    adapters: Sequence[Adapter]


class _Gradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    factors: list[Tensor]  # for the `a` and the `b` of each adapter in turn


def _rounded(spec: Spec, weight: Tensor, amax: Tensor | None, *adapters: Adapter) -> Tensor:
    return fake_quantize(merged(weight, adapters), spec, amax)


def _rounded_again(saved: _Saved) -> Tensor:
    """Returns the weight that the forward pass multiplied by."""
    rounded = saved.weight
    if saved.spec is not None:
        constants = [adapter.detached() for adapter in saved.adapters]
        rounded = _rounded(saved.spec, saved.weight, saved.amax, *constants)
    if torch.is_grad_enabled() and not is_compiling():
        # For a second derivative, add zeros that carry the straight-through gradient to a and b.
        for scaling, a, b in saved.adapters:
            delta = (b @ a * scaling).to(rounded.dtype)
            rounded = rounded + (delta - delta.detach())
    return rounded


def _gradients(grad: Tensor, needs: Sequence[bool], saved: _Saved) -> _Gradients:
    """Runs the backward pass. Every step is differentiable, which gives the higher derivatives."""
    needs_input, needs_weight, needs_bias = needs
    grad_input, grad_weight, grad_factors = None, None, []
    rows = grad.reshape(-1, grad.shape[-1])
    if needs_input:
        rounded = _rounded_again(saved)
        grad_input = rows.mm(rounded).view(*grad.shape[:-1], rounded.shape[1])
    if saved.input is not None:
        inputs = saved.input.reshape(-1, saved.input.shape[-1])
        grad_weight = rows.t().mm(inputs) if needs_weight else None
        for scaling, a, b in saved.adapters:
            a, b = a.to(rows.dtype), b.to(rows.dtype)
            # With a beta of 0, the first argument only gives the shape.
            grad_factors.append(torch.addmm(a, rows.mm(b).t(), inputs, beta=0, alpha=scaling))
            grad_factors.append(torch.addmm(b, rows.t(), linear(inputs, a), beta=0, alpha=scaling))
    return _Gradients(grad_input, grad_weight, rows.sum(0) if needs_bias else None, grad_factors)


class _Product(torch.autograd.Function):
    """Computes `linear(input, rounded, bias)`. Given a `spec`, it saves `weight` for `rounded`.

    The adapters get their straight-through gradient from products of their own small rank, so no
    gradient is formed for a frozen weight. Autograd sees only tensors that are passed one by one,
    which is why the adapters arrive as `scalings` and `factors`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        rounded: Tensor,
        bias: Tensor | None,
        spec: Spec | None,
        weight: Tensor | None,
        amax: Tensor | None,
        scalings: Sequence[float],
        *factors: Tensor,
    ) -> Tensor:
        ctx.spec, ctx.scalings = spec, scalings
        needs_input = rounded.requires_grad or len(factors) > 0
        kept = rounded if spec is None else weight
        ctx.save_for_backward(input if needs_input else None, kept, amax, *factors)
        output = linear(input, rounded, bias)
        # The output may be a view, which autograd would not let anyone change in place.
        return output if is_compiling() else output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, amax, *factors = ctx.saved_tensors
        adapters = [Adapter(s, *factors[2 * n : 2 * n + 2]) for n, s in enumerate(ctx.scalings)]
        saved = _Saved(input, weight, amax, ctx.spec, adapters)
        found = _gradients(grad, ctx.needs_input_grad[:3], saved)
        return found.input, found.weight, found.bias, None, None, None, None, *found.factors


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizer: WeightQuantizer,
    adapters: Sequence[Adapter],
) -> Tensor:
    # In these cases there is no backward pass, or torch must see the plain operations.
    uses_stock_autograd = (
        not torch.is_grad_enabled()
        or routing.is_transformed()
        or routing.is_exporting()
        or x.is_nested
        or routing.is_sharded(weight)
    )
    constants = adapters if uses_stock_autograd else [each.detached() for each in adapters]
    whole, spec = merged(weight, constants), quantizer.spec
    amax = quantizer.amax_of(whole)
    if not adapters and not is_compiling():
        served: Tensor | None = eager.layer.rounded_linear(x, weight, bias, spec, amax)
        if served is not None:
            return served
    if uses_stock_autograd:
        return linear(x, fake_quantize(whole, spec, amax), bias)
    if is_compiling():  # A compiler would keep the rounded weight, unless it is checkpointed.
        remake = functools.partial(_rounded, spec)
        rounded = checkpoint(remake, weight, amax, *constants, use_reentrant=False)
    else:
        rounded = fake_quantize(whole, spec, amax)
    # Under autocast, torch's own layer keeps the cast copy of its weight, so the weight may change
    # before the backward pass. This one does the same.
    keeps_rounded = is_compiling() or rounded.dtype is not x.dtype
    if keeps_rounded and not adapters:
        return linear(x, rounded, bias)
    sources = (None, None, None) if keeps_rounded else (spec, weight, amax)
    scalings = tuple([adapter.scaling for adapter in adapters])
    factors = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    output: Tensor = _Product.apply(x, rounded.to(x.dtype), bias, *sources, scalings, *factors)
    return output


def _is_expanded(tensor: Tensor | None) -> bool:
    """Tells whether `call_for_per_sample_grads` has put `tensor` in the place of a parameter."""
    return type(tensor).__name__ == "ExpandedWeight"


def _per_sample_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    quantizer: WeightQuantizer,
    adapters: Sequence[Adapter],
) -> Tensor:
    """Serves `call_for_per_sample_grads`, whose weights work only with torch's own `linear`.

    So `linear` runs beside the rounded product. It adds zeros to the output, and gives the
    parameters their gradients, which do not depend on the weight's value.
    """
    if _is_expanded(weight) and not quantizer.spec.passes_every_gradient():
        raise NotImplementedError(
            f"torch_ops.qat: call_for_per_sample_grads cannot follow {quantizer.scheme}, which "
            "changes the gradient: use torch.func.vmap"
        )
    values = [Adapter(scaling, a.data, b.data) for scaling, a, b in adapters]
    output = _product(x, weight.data, None if bias is None else bias.data, quantizer, values)
    x = x.detach()
    stock = linear(x, weight, bias)
    for scaling, a, b in adapters:
        stock = stock + (linear(linear(x.to(a.dtype), a), b) * scaling).to(stock.dtype)
    return output + (stock - stock.detach())


def rounded_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    adapters: Sequence[Adapter],
    quantizer: WeightQuantizer,
    round_input: Callable[[Tensor], Tensor],
) -> Tensor:
    """Computes `linear(round_input(input), Q(weight + adapters), bias)`.

    Under autocast the input is cast before it is rounded, and the weight after it is rounded.
    """
    is_per_sample = _is_expanded(weight) or _is_expanded(bias)
    for adapter in adapters:
        is_per_sample = is_per_sample or _is_expanded(adapter.a) or _is_expanded(adapter.b)
    device = input.device.type
    may_cast = weight.dtype is not torch.float64 and device != "meta"
    if may_cast and torch.is_autocast_enabled(device):
        input = input.to(torch.get_autocast_dtype(device))
        bias = bias if bias is None or is_per_sample else bias.to(input.dtype)
    multiply = _per_sample_product if is_per_sample else _product
    return multiply(round_input(input), weight, bias, quantizer, adapters)
