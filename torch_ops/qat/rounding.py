"""How a prepared layer rounds its weights and its inputs. Pickles name `Rounding` by this path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torch_ops._core.checks import compute_dtype
from torch_ops.dynamic import magnitudes, op
from torch_ops.dynamic.spec import Spec
from torch_ops.qat.mixins import Mixin
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import NVFP4

# Makes a parameter the plain tensor that a forward pass sees.
Fetch = Callable[[Tensor], Tensor]


class Share(NamedTuple):
    """What fused layers work out once for all of them."""

    amax: Tensor | None = None
    weight: Tensor | None = None  # this layer's, with its adapters merged


@dataclass(eq=False)
class Rounding:
    recipe: Recipe
    name: str  # the layer's, for messages
    fused: Any = None  # a `Fused`, if it shares a tensor scale
    enabled: bool = True
    hook: RemovableHandle | None = None  # which `bake` removes


class Prepared(Mixin):
    """What the linear layers and the experts have in common."""

    _rounding: Rounding | None = None
    training: bool

    def weight_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def amax_names(self) -> tuple[str, ...]:
        """For each weight, the buffer that would hold the running maximum of its input."""
        raise NotImplementedError

    def rounded_input(self, x: Tensor, recipe: Recipe, amax_name: str) -> Any:
        if recipe.activations is None:
            return x
        amax = None
        if isinstance(recipe.activations, NVFP4) and x.numel():
            amax = getattr(self, amax_name)
            if self.training:
                amax = magnitudes.grow(amax, x)
            else:
                amax = torch.where(amax > 0, amax, magnitudes.grow(torch.zeros_like(amax), x))
            if amax.dtype is not (real := compute_dtype(x.dtype)):
                amax = amax.to(real)
        return op.fake_quantize(x, recipe.activations._spec(), amax=amax)

    def extra_repr(self) -> str:
        stock = super().extra_repr()  # type: ignore[misc]
        recipe = "" if self._rounding is None else repr(self._rounding.recipe)
        return ", ".join(filter(None, (stock, recipe)))


def rounding_of(module: object) -> Rounding | None:
    return module._rounding if isinstance(module, Prepared) else None


def rounded_weight(weight: Tensor, spec: Spec, amax: Tensor | None) -> Tensor:
    rounded: Tensor = op.fake_quantize(weight, spec, amax=amax)
    return rounded
