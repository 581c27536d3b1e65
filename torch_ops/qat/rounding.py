"""How a prepared layer rounds its weights and its inputs. Pickles name `Rounding` by this path."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from torch_ops._core import routing
from torch_ops._core.checks import compute_dtype
from torch_ops._ops.quant.dynamic import magnitudes, op
from torch_ops._ops.quant.dynamic.spec import Spec
from torch_ops.qat.mixins import Mixin
from torch_ops.qat.recipes import Recipe


def _whole(tensor: Any) -> Any:
    """Gathers a sibling that FSDP wraps by itself, and so keeps sharded outside its own call."""
    return (tensor.full_tensor() if routing.is_sharded(tensor) else tensor).detach()


@dataclasses.dataclass(eq=False)
class Rounding:
    recipe: Recipe
    name: str  # the layer's, for messages
    fused: Any = None  # a `Fused`, if the layer shares an exact amax with others
    enabled: bool = True
    hook: RemovableHandle | None = None  # which `bake` removes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A recipe of release 0.2 lacks the field, and its layers trained with the exact amax.
        if "exact_amax" not in vars(self.recipe):
            self.recipe = dataclasses.replace(self.recipe, exact_amax=True)

    def amax_of(self, weight: Tensor, fetch: Callable[[Tensor], Tensor] = _whole) -> Tensor | None:
        """Returns the `amax` to round `weight` with, or None if the scheme finds what it needs.

        Stacked experts get one each. `fetch` turns a sibling's parameter into a plain tensor.
        """
        headroom = self.recipe._weight_headroom()
        if self.fused is not None:
            shared: Tensor = self.fused.amax(fetch)
            return shared
        if weight.ndim == 3 and self.recipe._weight_spec().per_tensor:
            return magnitudes.reference(weight, headroom or 0, (1, 2))
        if headroom is None or not weight.numel():
            return None
        return magnitudes.amax_of(weight, headroom)


class Prepared(Mixin):
    """What the linear layers and the experts have in common.

    While a layer trains, its output depends on its input and its weights alone. NVFP4's running
    maxima are statistics, which only evaluation and `export` read.
    """

    _rounding: Rounding | None = None
    _buffers: dict[str, Any]
    register_buffer: Callable[..., None]
    training: bool

    def weight_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def amax_names(self) -> tuple[str, ...]:
        """Names, for each weight, the buffer that would hold the running maximum of its input."""
        raise NotImplementedError

    def running_maxima(self) -> dict[str, Tensor]:
        return {name: self._buffers[name] for name in self.amax_names() if name in self._buffers}

    def set_running_maximum(self, name: str, value: Tensor) -> None:
        """Also starts the counts of outliers again. No checkpoint holds those."""
        counts = torch.zeros(2, dtype=torch.int32, device=value.device)
        self.register_buffer(name, value)
        self.register_buffer(f"{name}_outliers", counts, persistent=False)

    def drop_running_maxima(self) -> None:
        for name in self.running_maxima():
            delattr(self, name)
            delattr(self, f"{name}_outliers")

    def rounded_input(self, x: Tensor, recipe: Recipe, amax_name: str) -> Any:
        if recipe.activations is None:
            return x
        amax, headroom = None, recipe._input_headroom()
        if headroom is not None and x.numel():
            running = self._buffers[amax_name]
            if self.training:
                outliers = self._buffers[f"{amax_name}_outliers"]
                amax = magnitudes.amax_of(x, headroom, running, outliers)
            else:
                amax = torch.where(running > 0, running, magnitudes.amax_of(x, headroom))
                amax = amax.to(compute_dtype(x.dtype))
        return op.fake_quantize(x, recipe.activations._spec(), amax=amax)

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Keeps the running maxima in float32, and unset where they leave the meta device."""
        before = self.running_maxima()
        super()._apply(function, recurse)  # type: ignore[misc]
        for name, new in self.running_maxima().items():
            old = before[name]
            if old.is_meta:
                self.set_running_maximum(name, torch.zeros_like(new, dtype=torch.float32))
            elif new.dtype is not old.dtype or new.device != old.device:
                self.set_running_maximum(name, old.to(new.device))
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)  # type: ignore[misc]
        for name, running in self.running_maxima().items():
            if self._buffers[f"{name}_outliers"].device != running.device:  # after `assign=True`
                self.set_running_maximum(name, running)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        for name, running in self.running_maxima().items():
            if f"{name}_outliers" not in self._buffers:  # in a pickle of release 0.2
                self.set_running_maximum(name, running)

    def extra_repr(self) -> str:
        stock = super().extra_repr()  # type: ignore[misc]
        recipe = "" if self._rounding is None else repr(self._rounding.recipe)
        return ", ".join(filter(None, (stock, recipe)))


def rounding_of(module: object) -> Rounding | None:
    return module._rounding if isinstance(module, Prepared) else None


def rounded_weight(weight: Tensor, spec: Spec, amax: Tensor | None) -> Tensor:
    rounded: Tensor = op.fake_quantize(weight, spec, amax=amax)
    return rounded
