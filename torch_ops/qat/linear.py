"""A linear layer that trains against its rounding. Pickles name its class by this path."""

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from torch_ops._core import eager, passes, routing
from torch_ops.dynamic import magnitudes
from torch_ops.dynamic.spec import Spec
from torch_ops.qat import lora
from torch_ops.qat.rounding import Prepared, Share, rounded_weight
from torch_ops.schemes import NVFP4


def _rounded(
    spec: Spec,
    scalings: Sequence[float],
    dtype: torch.dtype,
    weight: Tensor,
    amax: Tensor | None,
    *factors: Tensor,
) -> Tensor:
    rounded = rounded_weight(lora.merged(weight, scalings, factors), spec, amax)
    return rounded if rounded.dtype is dtype else rounded.to(dtype)


def _gradients(ctx: Any, grad: Tensor) -> Any:
    x, source, amax, *factors = ctx.saved_tensors
    needs, of_x, of_rounded, of_factors = ctx.needs_input_grad, None, None, []
    rows = grad.reshape(-1, grad.shape[-1])
    inputs: Any = None if x is None else x.reshape(-1, x.shape[-1])
    if needs[0]:
        rounded = source if ctx.remake is None else ctx.remake(source, amax, *factors)
        of_x = rows.mm(rounded).view(*grad.shape[:-1], rounded.shape[1])
    if needs[1]:
        of_rounded = rows.t().mm(inputs)
    for index, scaling in enumerate(ctx.scalings):
        a, b = factors[2 * index].to(rows.dtype), factors[2 * index + 1].to(rows.dtype)
        # With a beta of 0, the first argument only gives the shape.
        of_factors.append(torch.addmm(a, rows.mm(b).t(), inputs, beta=0, alpha=scaling))
        of_factors.append(torch.addmm(b, rows.t(), linear(inputs, a), beta=0, alpha=scaling))
    of_bias = rows.sum(0) if needs[2] else None
    return of_x, of_rounded, of_bias, None, None, None, None, *of_factors


class _Product(torch.autograd.Function):
    """`linear(x, rounded, bias)`. With `remake`, the backward pass makes `rounded` again.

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
        source: Any,
        amax: Any,
        *factors: Tensor,
    ) -> Tensor:
        ctx.remake, ctx.scalings = remake, scalings
        needs_x = rounded.requires_grad or len(factors) > 0
        kept = rounded if remake is None else source
        ctx.save_for_backward(x if needs_x else None, kept, amax, *factors)
        output = linear(x, rounded, bias)
        # Autograd would let nobody change a view in place.
        return output if remake is None else output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # A compiler refuses a second derivative by itself.
        is_differentiated = ctx.remake is not None and torch.is_grad_enabled()
        return (once_differentiable(_gradients) if is_differentiated else _gradients)(ctx, grad)


def _unusual_backward(grads: passes.Grads, needs: set[str], *saved: Any) -> passes.Grads:
    """Of the eager layer's form of `_Product`."""
    grad: Any = grads["output"]
    ctx = types.SimpleNamespace(
        saved_tensors=saved[:3],
        needs_input_grad=[name in needs for name in _INPUTS],
        remake=functools.partial(_rounded, Spec(*saved[3]), (), grad.dtype),
        scalings=(),
    )
    return dict(zip(_INPUTS, _Product.backward(ctx, grad), strict=False))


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


class PreparedLinear(Prepared):
    weight: Tensor
    bias: Tensor | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        lora.watch_for_adapters()

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def amax_names(self) -> tuple[str, ...]:
        return ("input_amax",)

    def forward(self, input: Tensor, *, adapters: lora.Adapters = ((), ())) -> Any:
        rounding, weight, bias = self._rounding, self.weight, self.bias
        if rounding is None or not rounding.enabled:
            return linear(input, weight, bias)
        x, dtype, device = input, weight.dtype, input.device.type
        if dtype is not torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        recipe, (scalings, factors) = rounding.recipe, adapters
        share = Share() if rounding.fused is None else rounding.fused.share_of(self, input)
        x = self.rounded_input(x, recipe, "input_amax")
        spec, amax = recipe._weight_spec(), share.amax
        if not factors and not is_compiling():
            searches = amax is None and isinstance(recipe.weights, NVFP4)
            if searches and weight.numel() and not routing.is_sharded(weight):
                amax = magnitudes.largest(weight)  # so that the backward pass need not search again
            served = eager.layer.rounded_linear(x, weight, bias, spec, amax, dtype)
            if served is not None:
                return served
        make = functools.partial(_rounded, spec, scalings, dtype)
        if _has_no_own_backward(x, weight):
            return linear(x, make(weight, amax, *factors), bias)
        constants = [factor.detach() for factor in factors]
        if is_compiling():  # which decides by itself what to keep, unless it is told
            rounded = checkpoint(make, weight, amax, *constants, use_reentrant=False)
            if not factors:
                return linear(x, rounded, bias)
            return _Product.apply(x, rounded, bias, None, scalings, None, None, *factors)
        if factors and share.weight is not None and not weight.requires_grad:
            rounded = _rounded(spec, (), dtype, share.weight, amax)
        else:
            rounded = make(weight, amax, *constants)
        return _Product.apply(x, rounded, bias, make, scalings, weight.detach(), amax, *factors)
