"""A linear layer that trains against its rounding. Pickles name its classes by this path."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from torch_ops._core import routing
from torch_ops.dynamic.spec import Spec
from torch_ops.qat import lora
from torch_ops.qat.rounding import Fetch, Prepared, Rounding, largest, rounded_weight


def _whole(tensor: Any) -> Any:
    """A sibling that FSDP wraps by itself is sharded outside its own call."""
    return tensor.full_tensor() if routing.is_sharded(tensor) else tensor


def _rounded(
    spec: Spec,
    scalings: Sequence[float],
    dtype: torch.dtype,
    weight: Tensor,
    amax: Tensor | None,
    *factors: Tensor,
) -> Tensor:
    return rounded_weight(lora.merged(weight, scalings, factors), spec, amax).to(dtype)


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
        ctx.save_for_backward(
            x if needs_x else None, rounded if remake is None else source, amax, *factors
        )
        output = linear(x, rounded, bias)
        # Autograd would let nobody change a view in place.
        return output if remake is None else output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, source, amax, *factors = ctx.saved_tensors
        needs, of_x, of_rounded = ctx.needs_input_grad, None, None
        if needs[0]:
            of_x = grad @ (source if ctx.remake is None else ctx.remake(source, amax, *factors))
        rows = grad.reshape(-1, grad.shape[-1])
        inputs: Any = None if x is None else x.reshape(-1, x.shape[-1])
        if needs[1]:
            of_rounded = rows.T @ inputs
        of_factors = []
        for scaling, a, b in zip(ctx.scalings, factors[::2], factors[1::2], strict=True):
            of_factors.append(((rows @ b.to(rows.dtype)).T @ inputs).to(a.dtype) * scaling)
            of_factors.append((rows.T @ (inputs @ a.to(rows.dtype).T)).to(b.dtype) * scaling)
        return (
            of_x,
            of_rounded,
            rows.sum(0) if needs[2] else None,
            None,
            None,
            None,
            None,
            *of_factors,
        )


class _EagerProduct(_Product):
    """A compiler refuses a second derivative by itself, and cannot trace this refusal."""

    backward = staticmethod(once_differentiable(_Product.backward))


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

    def shared_amax(self, rounding: Rounding, fetch: Fetch) -> Tensor | None:
        """Found anew in each call: no cache could know of every change of a weight."""
        if not rounding.fused:
            return None
        layers = (getattr(rounding.parent, name) for name in rounding.fused)
        with torch.no_grad():
            return functools.reduce(
                torch.maximum, [largest(lora.weight_of(layer, fetch)) for layer in layers]
            )

    def forward(self, input: Tensor, *, adapters: lora.Adapters = ((), ())) -> Any:
        rounding = self._rounding
        if rounding is None or not rounding.enabled:
            return linear(input, self.weight, self.bias)
        weight, bias, (scalings, factors) = self.weight, self.bias, adapters
        dtype, device = weight.dtype, input.device.type
        if dtype is not torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
        x, amax = (
            self.rounded_input(input, rounding.recipe, "input_amax"),
            self.shared_amax(rounding, _whole),
        )
        make = functools.partial(_rounded, rounding.recipe._weight_spec(), scalings, dtype)
        if (
            not torch.is_grad_enabled()
            or routing.is_transformed()
            or routing.is_exporting()
            or x.is_nested
            or routing.is_sharded(weight)
        ):
            return linear(x, make(weight, amax, *factors), bias)
        constants = [factor.detach() for factor in factors]
        if not is_compiling():
            rounded = make(weight, amax, *constants)
            return _EagerProduct.apply(
                x, rounded, bias, make, scalings, weight.detach(), amax, *factors
            )
        # A compiler decides by itself what to keep, unless it is told.
        rounded = checkpoint(make, weight, amax, *constants, use_reentrant=False)
        if not factors:
            return linear(x, rounded, bias)
        return _Product.apply(x, rounded, bias, None, scalings, None, None, *factors)
