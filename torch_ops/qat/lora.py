"""Has PEFT's LoRA layers compute with Q(W + s·BA). Pickles name `MergingLora` by this path."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_ops._core import routing
from torch_ops._ops.quant import precision
from torch_ops.qat import mixins, wrappers
from torch_ops.qat.rounding import rounding_of

# A scaling for each adapter, and the A and the B of each in turn.
Adapters = tuple[Sequence[float], Sequence[Tensor]]
PROMPT_OBJECTION = "a learned prompt cannot be merged into its weights: use LoRA"


def wraps_linear(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.lora.layer.Linear")


def wraps_parameter(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.lora.layer.ParamWrapper")


def foreign_adapter(wrapper: object) -> str:
    return (
        f"{type(wrapper).__name__} cannot be merged into it: use LoRA, with linear layers in "
        "target_modules"
    )


def merging_objection(wrapper: Any) -> str | None:
    """Says why PEFT cannot merge the adapters of a layer that is not rounded, if it cannot."""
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


def objection(wrapper: Any) -> str | None:
    """Says why the adapters of a rounded layer cannot be rounded with its weight, if so."""
    is_linear = isinstance(wrappers.innermost(wrapper), torch.nn.Linear)
    if not (wraps_linear(wrapper) if is_linear else wraps_parameter(wrapper)):
        return foreign_adapter(wrapper)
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
        if getattr(wrapper.lora_dropout[name], "p", 0) > 0:
            return (
                f"its adapter {name!r} has dropout, which a merged weight cannot: set "
                "lora_dropout=0"
            )
    return None


def active_names(wrapper: Any) -> list[str]:
    """Lists the adapters that the wrapper's `forward` adds to the weight."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.r]


def _factor(layer: Any) -> Tensor:
    """Returns the weight of one of an adapter's two linear layers.

    ZeRO-3, and FSDP where it wraps that layer by itself, gather the weight only while the layer is
    called. So it is called on no rows, and a hook gives a copy of the weight as its output.
    """
    weight: Tensor = layer.weight
    is_wrapped = type(layer) is not torch.nn.Linear and wrappers.is_fsdp(layer)
    if not (is_wrapped or hasattr(weight, "ds_id")):
        return weight
    inner: Any = wrappers.innermost(layer)
    with inner.register_forward_hook(lambda module, *_: module.weight.clone(), prepend=True):
        gathered: Tensor = layer(
            torch.empty(0, inner.in_features, dtype=weight.dtype, device=weight.device)
        )
    return gathered


def adapters_of(wrapper: Any) -> Adapters:
    names = active_names(wrapper)
    factors = [_factor(side[name]) for name in names for side in (wrapper.lora_A, wrapper.lora_B)]
    return tuple([wrapper.scaling[name] for name in names]), factors


def _product(b: Tensor, a: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(a.device.type):
        return b.mm(a)
    with torch.autocast(a.device.type, enabled=False):
        return b.mm(a)


def merged(weight: Tensor, scalings: Sequence[float], factors: Sequence[Tensor]) -> Tensor:
    """Adds the adapters to `weight`, with the roundings of PEFT's own `merge`."""
    for index, scaling in enumerate(scalings):
        a, b = factors[2 * index], factors[2 * index + 1]
        if a.is_cpu and a.itemsize == 2:
            delta, scaling = (
                precision.cast(_product(b.float(), a.float()).mul_(scaling), a.dtype),
                1,
            )
        else:
            delta = _product(b, a)
        if (
            torch.is_grad_enabled() and (weight.requires_grad or delta.requires_grad)
        ) or not routing.runs_eagerly(weight):
            # A compiler must not skip a rounding here, or the codes would differ from the exported.
            total = precision.rounded(weight + precision.product(delta, scaling))
            weight = precision.cast(total, weight.dtype)
            continue
        # Each pass over a weight shows in the step. A power of two needs none, since it is exact.
        if math.frexp(scaling)[0] != 0.5:
            delta, scaling = delta.mul_(scaling), 1
        weight = torch.add(weight, delta, alpha=scaling, out=torch.empty_like(weight))
    return weight


def weight_of(layer: Any, fetch: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns the weight of a linear layer, or of its wrapper with the adapters merged.

    `fetch` turns each parameter into the plain tensor that a forward pass sees.
    """
    if not isinstance(layer, MergingLora):
        return fetch(layer.weight)
    scalings, factors = adapters_of(layer)
    return merged(fetch(layer.base_layer.weight), scalings, [fetch(factor) for factor in factors])


class MergingLora(mixins.Mixin):
    """Makes the wrapper of a prepared linear layer hand its adapters to that layer."""

    base_layer: Any

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        super().update_layer(*args, **kwargs)  # type: ignore[misc]
        if rounding_of(self.base_layer) and (found := objection(self)):
            refuse(self.base_layer, found)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        rounding = rounding_of(self.base_layer)
        if rounding is not None and rounding.enabled:
            if kwargs.get("adapter_names") is not None:
                refuse(
                    self.base_layer,
                    "a batch cannot mix adapters, since they are rounded with the weight",
                )
            scalings, factors = adapters_of(self)
            if factors:
                return self.base_layer(x, adapters=(scalings, factors))
        return super().forward(x, *args, **kwargs)  # type: ignore[misc]


def refuse(layer: Any, reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat: {layer._rounding.name} is prepared, but {reason}")
