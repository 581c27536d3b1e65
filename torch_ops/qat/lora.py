"""Has PEFT's LoRA layers compute with Q(W + s·BA), so that merging the adapters loses nothing."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.qat import layers
from torch_ops.qat.merging import Adapter, merged
from torch_ops.qat.modules import subclassing, wrappers
from torch_ops.qat.quantizers import Fetch

PROMPT_OBJECTION = "a learned prompt cannot be merged into its weights: use LoRA"


def wraps_linear(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.lora.layer.Linear")


def wraps_parameter(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.lora.layer.ParamWrapper")


def merging_objection(wrapper: Any) -> str | None:
    """Says why PEFT could not merge a wrapper's adapters, or returns None if it could."""
    variants = getattr(wrapper, "lora_variant", {}).values()
    if any(type(variant).__name__.startswith(("ALora", "Arrow")) for variant in variants):
        return "its adapter depends on the input, and so cannot be merged: use plain LoRA"
    # PEFT's base class has a `merge` that only raises.
    if type(wrapper).merge.__qualname__ == "BaseTunerLayer.merge":
        return f"PEFT cannot merge a {type(wrapper).__module__}.{type(wrapper).__name__}: use LoRA"
    has_bias = getattr(wrappers.innermost(wrapper), "bias", None) is not None
    if any(getattr(wrapper, "lora_bias", {}).values()) and not has_bias:
        return "its adapter has a bias, and the layer has none to add it to: set lora_bias=False"
    return None


def class_objection(wrapper: Module, layer: Module) -> str | None:
    """Says why `layer` cannot be rounded inside this class of wrapper, or returns None."""
    kind = layers.kind_of(wrappers.innermost(layer))
    if wraps_linear(wrapper) if kind and kind.takes_adapters else wraps_parameter(wrapper):
        return None
    return (
        f"{type(wrapper).__name__} cannot be merged into it: use LoRA, with linear layers in "
        "target_modules"
    )


def rounding_objection(wrapper: Any) -> str | None:
    """Says why a wrapper's adapters cannot be rounded together with the weight, or returns None."""
    if objection := class_objection(wrapper, wrapper.base_layer):
        return objection
    for name in wrapper.r:
        if name in wrapper.lora_variant:
            is_dora = wrapper.use_dora[name]
            kind = "DoRA: set use_dora=False" if is_dora else "a variant: use plain LoRA"
            return f"its adapter {name!r} cannot be merged while it trains, because it is {kind}"
        if wrapper.lora_bias[name]:
            return f"its adapter {name!r} has a bias: set lora_bias=False"
        if getattr(wrapper.lora_dropout[name], "p", 0) > 0:
            return (
                f"its adapter {name!r} has dropout, which a merged weight cannot apply: set "
                "lora_dropout=0"
            )
    return None


def refuse(preparation: layers.Preparation, reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat: {preparation.name} is prepared, but {reason}")


def active_names(wrapper: Any) -> list[str]:
    """Lists the adapters that the wrapper's `forward` adds to the weight."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.r]


def _factor(layer: torch.nn.Linear) -> Tensor:
    """Returns the weight of one of an adapter's two linear layers.

    ZeRO-3, and FSDP where it wraps that layer by itself, gather the weight only while the layer is
    called. So the layer is called on no rows, and a hook makes a copy of the weight its output.
    """
    weight = layer.weight
    is_wrapped = type(layer) is not torch.nn.Linear and wrappers.is_fsdp(layer)
    if not (is_wrapped or hasattr(weight, "ds_id")):
        return weight
    no_rows = torch.empty(0, layer.in_features, dtype=weight.dtype, device=weight.device)
    inner = wrappers.innermost(layer)
    with inner.register_forward_hook(lambda module, *_: module.weight.clone(), prepend=True):
        gathered: Tensor = layer(no_rows)
    return gathered


def adapters_of(wrapper: Any) -> list[Adapter]:
    return [
        Adapter(wrapper.scaling[name], _factor(wrapper.lora_A[name]), _factor(wrapper.lora_B[name]))
        for name in active_names(wrapper)
    ]


def merged_weight(layer: Module, fetch: Fetch) -> Tensor:
    """Returns the weight of a linear layer, or of its wrapper with the adapters merged."""
    if not isinstance(layer, MergingLora):
        return fetch(getattr(layer, "weight"))  # noqa: B009
    adapters = [Adapter(scaling, fetch(a), fetch(b)) for scaling, a, b in adapters_of(layer)]
    return merged(fetch(layer.base_layer.weight), adapters)


class MergingLora(subclassing.Mixin):
    """Makes PEFT's wrapper of a prepared linear layer hand its adapters to that layer."""

    base_layer: torch.nn.Linear

    def update_layer(self, *args: object, **kwargs: object) -> None:
        """Checks each adapter that PEFT adds."""
        super().update_layer(*args, **kwargs)  # type: ignore[misc]
        preparation = layers.preparation_of(self.base_layer)
        if preparation and (objection := rounding_objection(self)):
            refuse(preparation, objection)

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        preparation = layers.preparation_of(self.base_layer)
        if preparation is not None and preparation.enabled:
            if kwargs.get("adapter_names") is not None:
                reason = "a batch cannot mix adapters, since they are rounded with the weight"
                refuse(preparation, reason)
            if adapters := adapters_of(self):
                return self.base_layer(x, adapters=adapters)
        return super().forward(x, *args, **kwargs)


def connect(wrapper: Module) -> None:
    """Has the wrapper of a prepared layer hand its adapters over, if it is one that has to."""
    if wraps_linear(wrapper) and not isinstance(wrapper, MergingLora):
        subclassing.add(wrapper, MergingLora)
