"""How a prepared layer rounds its weights and its inputs. Pickles name `Rounding` by this path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from torch_ops.dynamic import op
from torch_ops.dynamic.spec import Spec
from torch_ops.qat.mixins import Mixin
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import NVFP4

# Makes a parameter the plain tensor that a forward pass sees.
Fetch = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Rounding:
    """It is no module, so that `parent` does not become a child."""

    recipe: Recipe
    name: str  # the layer's, for messages
    # The layers that a server fuses with this one, itself included, by their names in `parent`.
    parent: Module | None = None
    fused: Sequence[str] = ()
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
            running, own = getattr(self, amax_name), largest(x)
            if self.training:
                # A batch that overflowed, which a gradient scaler skips, must not stay for good.
                amax = torch.maximum(running, own.nan_to_num(0, 0))
                running.copy_(amax)
            else:
                amax = torch.where(running > 0, running, own)
            amax = amax.to(torch.promote_types(x.dtype, torch.float32))
        return op.fake_quantize(x, recipe.activations._spec(), amax=amax)

    def extra_repr(self) -> str:
        stock = super().extra_repr()  # type: ignore[misc]
        return ", ".join(filter(None, (stock, self._rounding and repr(self._rounding.recipe))))


def rounding_of(module: object) -> Rounding | None:
    return module._rounding if isinstance(module, Prepared) else None


def largest(tensor: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(tensor.detach(), torch.inf, dim, dim is not None)
    return found


def rounded_weight(weight: Tensor, spec: Spec, amax: Tensor | None) -> Tensor:
    rounded: Tensor = op.fake_quantize(weight, spec, amax=amax)
    return rounded
