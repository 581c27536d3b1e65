"""Multiplies an input by a rounded weight, and differentiates that product.

The backward pass rounds the weight again, so that no second copy of it is kept meanwhile.
"""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from torch_ops._core import eager, passes, routing
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.qat import lora
from torch_ops.qat.rounding import Rounding, rounded_weight


def _rounded(
    spec: Spec, scalings: Sequence[float], weight: Tensor, amax: Tensor | None, *factors: Tensor
) -> Tensor:
    return rounded_weight(lora.merged(weight, scalings, factors), spec, amax)


def _linked(rounded: Tensor, scalings: Sequence[float], factors: Sequence[Tensor]) -> Tensor:
    """Returns the values of `rounded`, with the straight-through gradient for the adapters."""
    for scaling, a, b in zip(scalings, factors[::2], factors[1::2], strict=True):
        delta = (b @ a * scaling).to(rounded.dtype)
        rounded = rounded + (delta - delta.detach())
    return rounded


def _gradients(ctx: Any, grad: Tensor) -> Any:
    """Every step here is itself differentiable, which gives the higher derivatives."""
    x, kept, amax, *factors = ctx.saved_tensors
    needs, grad_input, grad_rounded, grad_factors = ctx.needs_input_grad, None, None, []
    rows = grad.reshape(-1, grad.shape[-1])
    inputs: Any = None if x is None else x.reshape(-1, x.shape[-1])
    if needs[0]:
        constants = [factor.detach() for factor in factors]
        rounded = kept if ctx.remake is None else ctx.remake(kept, amax, *constants)
        if torch.is_grad_enabled() and not is_compiling():
            rounded = _linked(rounded, ctx.scalings, factors)
        grad_input = rows.mm(rounded).view(*grad.shape[:-1], rounded.shape[1])
    if needs[1]:
        grad_rounded = rows.t().mm(inputs)
    for index, scaling in enumerate(ctx.scalings):
        a, b = factors[2 * index].to(rows.dtype), factors[2 * index + 1].to(rows.dtype)
        # With a beta of 0, the first argument only gives the shape.
        grad_factors.append(torch.addmm(a, rows.mm(b).t(), inputs, beta=0, alpha=scaling))
        grad_factors.append(torch.addmm(b, rows.t(), linear(inputs, a), beta=0, alpha=scaling))
    grad_bias = rows.sum(0) if needs[2] else None
    return grad_input, grad_rounded, grad_bias, None, None, None, None, *grad_factors


class _Product(torch.autograd.Function):
    """Computes `linear(x, rounded, bias)`. With `remake`, it keeps `weight` in place of `rounded`.

    The adapters' factors get the straight-through gradient from products of their own small rank.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        rounded: Tensor,
        bias: Tensor | None,
        remake: Any,
        scalings: Any,
        weight: Any,
        amax: Any,
        *factors: Tensor,
    ) -> Tensor:
        ctx.remake, ctx.scalings = remake, scalings
        needs_x = rounded.requires_grad or len(factors) > 0
        kept = rounded if remake is None else weight
        ctx.save_for_backward(x if needs_x else None, kept, amax, *factors)
        output = linear(x, rounded, bias)
        # Autograd would let nobody change a view in place.
        return output if is_compiling() else output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _gradients(ctx, grad)


def _unusual_backward(grads: passes.Grads, needs: set[str], *saved: Any) -> passes.Grads:
    """Serves the backward passes that the eager layer's form of `_Product` leaves to Python."""
    grad: Any = grads["output"]
    ctx = types.SimpleNamespace(
        saved_tensors=saved[:3],
        needs_input_grad=[name in needs for name in _INPUTS],
        remake=functools.partial(_rounded, Spec(*saved[3]), ()),
        scalings=(),
    )
    return dict(zip(_INPUTS, _gradients(ctx, grad), strict=False))


_INPUTS = "input", "weight", "bias"
passes.offer_to_eager_layer(
    "rounded_linear", passes.Gradient(_INPUTS, {"output": _INPUTS}, None, _unusual_backward)
)


def _has_no_own_backward(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        or routing.is_transformed()
        or routing.is_exporting()
        or x.is_nested
        or routing.is_sharded(weight)
    )


def is_expanded(tensor: Tensor | None) -> bool:
    """Tells whether `call_for_per_sample_grads` has put `tensor` in the place of a parameter."""
    return type(tensor).__name__ == "ExpandedWeight"


def per_sample_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, rounding: Rounding, adapters: lora.Adapters
) -> Tensor:
    """Serves `call_for_per_sample_grads`, whose weights work with torch's own `linear` alone.

    That is called beside the rounded product. It adds zeros, and gives the parameters their
    gradients, which do not depend on the weight's value.
    """
    scalings, factors = adapters
    if is_expanded(weight) and not rounding.recipe._weight_spec().passes_every_gradient():
        raise NotImplementedError(
            f"torch_ops.qat: {rounding.name}: call_for_per_sample_grads cannot follow "
            f"{rounding.recipe.weights}, which changes the gradient: use torch.func.vmap"
        )
    values = scalings, [factor.data for factor in factors]
    output: Tensor = product(x, weight.data, None if bias is None else bias.data, rounding, values)
    x = x.detach()
    stock = linear(x, weight, bias)
    for scaling, a, b in zip(scalings, factors[::2], factors[1::2], strict=True):
        stock = stock + (linear(linear(x.to(a.dtype), a), b) * scaling).to(stock.dtype)
    return output + (stock - stock.detach())


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, rounding: Rounding, adapters: lora.Adapters
) -> Any:
    """Computes `linear(x, Q(weight + adapters), bias)` in the dtype of `x`, as autocast left it."""
    spec, (scalings, factors) = rounding.recipe._weight_spec(), adapters
    is_plain = _has_no_own_backward(x, weight)
    constants = factors if is_plain else [factor.detach() for factor in factors]
    merged = lora.merged(weight, scalings, constants)
    amax = rounding.amax_of(merged)
    if not factors and not is_compiling():
        served = eager.layer.rounded_linear(x, weight, bias, spec, amax)
        if served is not None:
            return served
    if is_plain:
        return linear(x, rounded_weight(merged, spec, amax), bias)
    remake = functools.partial(_rounded, spec, scalings)
    if is_compiling():  # which decides by itself what to keep, unless it is told
        rounded = checkpoint(remake, weight, amax, *constants, use_reentrant=False)
    else:
        rounded = rounded_weight(merged, spec, amax)
        if rounded.dtype is x.dtype:
            return _Product.apply(x, rounded, bias, remake, scalings, weight, amax, *factors)
    # Under autocast, torch's own layer keeps the cast copy of its weight, and so lets the weight
    # change before the backward pass. This one does the same.
    if not factors:
        return linear(x, rounded, bias)
    return _Product.apply(x, rounded.to(x.dtype), bias, None, scalings, None, None, *factors)
