"""Has PEFT's LoRA layers compute with Q(W + s·BA). Pickles name `MergingLora` by this path."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import routing
from torch_ops.qat import calibration, mixins
from torch_ops.qat.rounding import Fetch, rounding_of

# A scaling for each adapter, and the A and the B of each in turn.
Adapters = tuple[Sequence[float], Sequence[Tensor]]


def _is_a(module: object, name: str) -> bool:
    """By name, so that PEFT is never imported."""
    return any(f"{kind.__module__}.{kind.__name__}" == name for kind in type(module).__mro__)


def is_wrapper(module: object) -> bool:
    return _is_a(module, "peft.tuners.tuners_utils.BaseTunerLayer")


def is_tuner(module: object) -> bool:
    return _is_a(module, "peft.tuners.tuners_utils.BaseTuner")


def wraps_linear(module: object) -> bool:
    return _is_a(module, "peft.tuners.lora.layer.Linear")


def wraps_parameter(module: object) -> bool:
    return _is_a(module, "peft.tuners.lora.layer.ParamWrapper")


def objection(wrapper: Any) -> str | None:
    """Why its adapters are not a change of the weight alone."""
    if not (
        wraps_linear(wrapper)
        or wraps_parameter(wrapper)
        or _is_a(wrapper, "peft.tuners.lora.layer.Embedding")
    ):
        return (
            f"its adapter, a {type(wrapper).__module__}.{type(wrapper).__name__}, is not known: "
            "use LoRA on linear layers, experts or embeddings"
        )
    for name in wrapper.r:
        if name in wrapper.lora_variant:
            kind = (
                "DoRA: set use_dora=False"
                if wrapper.use_dora[name]
                else "a variant: use plain LoRA"
            )
            return f"its adapter {name!r} cannot be merged as it trains, being {kind}"
        if wrapper.lora_bias[name]:
            return f"its adapter {name!r} has a bias: set lora_bias=False"
    return None


def training_objection(wrapper: Any) -> str | None:
    """The same for the wrapper of a layer that is rounded."""
    if found := objection(wrapper):
        return found
    if isinstance(wrapper.base_layer, torch.nn.Linear) and wraps_parameter(wrapper):
        return "its adapter targets the parameter: name a linear layer in target_modules instead"
    for name, dropout in wrapper.lora_dropout.items():
        if getattr(dropout, "p", 0) > 0:
            return (
                f"its adapter {name!r} has dropout, which a merged weight cannot: set "
                "lora_dropout=0"
            )
    return None


def active_names(wrapper: Any) -> list[str]:
    """Of the adapters that its `forward` adds to the weight."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.r]


def adapters_of(wrapper: Any) -> Adapters:
    names = active_names(wrapper)
    factors = [side[name].weight for name in names for side in (wrapper.lora_A, wrapper.lora_B)]
    return tuple([wrapper.scaling[name] for name in names]), factors


def _product(b: Tensor, a: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(a.device.type):
        return b.mm(a)
    with torch.autocast(a.device.type, enabled=False):
        return b.mm(a)


def merged(weight: Tensor, scalings: Sequence[float], factors: Sequence[Tensor]) -> Tensor:
    """With the roundings of PEFT's own `merge`."""
    for index, scaling in enumerate(scalings):
        a, b = factors[2 * index], factors[2 * index + 1]
        if a.is_cpu and a.itemsize == 2:
            delta, scaling = _product(b.float(), a.float()).mul_(scaling).to(a.dtype), 1
        else:
            delta = _product(b, a)
        if (
            torch.is_grad_enabled() and (weight.requires_grad or delta.requires_grad)
        ) or not routing.runs_eagerly(weight):
            weight = (weight + delta * scaling).to(weight.dtype)
            continue
        # Each pass over a weight shows in the step. A power of two needs none, since it is exact.
        if math.frexp(scaling)[0] != 0.5:
            delta, scaling = delta.mul_(scaling), 1
        weight = torch.add(weight, delta, alpha=scaling, out=torch.empty_like(weight))
    return weight


def base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, MergingLora) else layer


def weight_of(layer: Any, fetch: Fetch) -> Tensor:
    """Of a linear layer, or of its wrapper with the adapters merged."""
    if not isinstance(layer, MergingLora):
        return fetch(layer.weight)
    scalings, factors = adapters_of(layer)
    return merged(fetch(layer.base_layer.weight), scalings, [fetch(factor) for factor in factors])


class MergingLora(mixins.Mixin):
    """For the wrapper of a prepared linear layer."""

    base_layer: Any

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        super().update_layer(*args, **kwargs)  # type: ignore[misc]
        if rounding_of(self.base_layer) and (found := training_objection(self)):
            _refuse(self.base_layer, found)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounding = rounding_of(self.base_layer)
        if rounding is not None and rounding.enabled:
            if kwargs.get("adapter_names") is not None:
                _refuse(
                    self.base_layer,
                    "a batch cannot mix adapters, since they are rounded with the weight",
                )
            scalings, factors = adapters_of(self)
            if factors:
                return self.base_layer(x, adapters=(scalings, factors))
        return super().forward(x, *args, **kwargs)  # type: ignore[misc]


def _refuse(layer: Any, reason: str) -> None:
    raise ValueError(f"torch_ops.qat: {layer._rounding.name} is prepared, but {reason}")


def _adopt(wrapper: Module, name: str, layer: Module | None) -> None:
    if name == "model" and layer is not None and is_tuner(wrapper):
        calibration.save_with_adapters(wrapper, layer)
    if name != "base_layer" or not rounding_of(layer) or not is_wrapper(wrapper):
        return
    if wraps_linear(wrapper):
        if not isinstance(wrapper, MergingLora):
            mixins.add(wrapper, MergingLora)
    elif isinstance(layer, torch.nn.Linear) or not wraps_parameter(wrapper):
        _refuse(
            layer,
            f"{type(wrapper).__name__} cannot be merged into it: use LoRA, with linear layers in "
            "target_modules",
        )


@functools.cache
def watch_for_adapters() -> None:
    """A layer cannot tell in any other way that PEFT wraps it later."""
    torch.nn.modules.module.register_module_module_registration_hook(_adopt)
