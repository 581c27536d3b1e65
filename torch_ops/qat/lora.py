"""Has PEFT's wrappers compute with the rounded, merged weight, so that merging loses nothing."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import compat
from torch_ops.qat import heads, keeping, layers
from torch_ops.qat.basis import Basis
from torch_ops.qat.merging import Adapter, merged, with_gains
from torch_ops.qat.modules import subclassing, wrappers
from torch_ops.qat.quantizers import Fetch, Tensors

PROMPT_OBJECTION = "a learned prompt cannot be merged into its weights: use LoRA"


def wraps_linear(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.lora.layer.Linear")


def wraps_parameter(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.lora.layer.ParamWrapper")


def wraps_tokens(module: object) -> bool:
    return wrappers.is_a(module, "peft.tuners.trainable_tokens.layer.TrainableTokensLayer")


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
    if wraps_tokens(wrapper):
        return None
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
    for name in () if wraps_tokens(wrapper) else wrapper.r:
        variant = type(wrapper.lora_variant.get(name)).__name__
        if name in wrapper.lora_variant and variant != "DoraLinearVariant":
            return (
                f"its adapter {name!r} cannot be merged while it trains, because it is a "
                f"{variant}: use LoRA or DoRA"
            )
        if wrapper.lora_bias[name]:
            return f"its adapter {name!r} has a bias: set lora_bias=False"
    return None


def refuse(preparation: layers.Preparation, reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat: {preparation.name} is prepared, but {reason}")


def active_names(wrapper: Any) -> list[str]:
    """Lists the adapters that the wrapper's `forward` adds to the weight."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.r]


class _Lending(subclassing.Mixin):
    """Makes a call of a module return a copy of its weight."""

    weight: Tensor

    def forward(self, _: Tensor) -> Tensor:
        return self.weight.clone()


def _weight_of(part: Any) -> Tensor:
    """Returns the weight of one of an adapter's modules, which hold A, B and DoRA's magnitude.

    ZeRO-3, offloading, and FSDP where it wraps that module by itself, bring in the weight only
    while the module is called. So it is called, with a `forward` that hands out the weight.
    """
    weight: Tensor = part.weight
    is_wrapped = type(part) is not torch.nn.Linear and wrappers.is_fsdp(part)
    is_offloaded = "_hf_hook" in vars(part) and weight.is_meta
    if not (is_wrapped or is_offloaded or hasattr(weight, "ds_id")):
        return weight
    subclassing.add(inner := wrappers.innermost(part), _Lending)
    try:
        lent: Tensor = part(torch.empty(0))
    finally:
        subclassing.remove(inner)
    return lent


def _drops(dropout: Any) -> bool:
    return type(dropout) is not torch.nn.Identity and dropout.training and dropout.p > 0


def adapters_of(wrapper: Any, read: Callable[[Module], Tensor] = _weight_of) -> list[Adapter]:
    parts: Any = compat.tables_of(wrapper).children  # This is faster than a module's attributes.
    adapters = []
    for name in active_names(wrapper):
        a, b = read(parts["lora_A"][name]), read(parts["lora_B"][name])
        is_dora = wrapper.use_dora[name]
        magnitude = read(wrapper.lora_magnitude_vector[name]) if is_dora else None
        dropout = parts["lora_dropout"][name]
        scaling, drops = wrapper.scaling[name], _drops(dropout)
        adapters.append(Adapter(scaling, a, b, None, magnitude, dropout if drops else None))
    return adapters


def add_adapters(wrapper: Any, basis: Basis) -> Any:
    """Adds what decides the wrapper's change of a weight, and returns the module that it wraps."""
    state = vars(wrapper)
    basis.add_entry(state, "_disable_adapters")
    for key in ("_active_adapter", "merged_adapters", "scaling"):
        basis.add_contents(state, key)
    for name in active_names(wrapper):
        for part in ("lora_A", "lora_B", *("lora_magnitude_vector",) * wrapper.use_dora[name]):
            basis.add_parameter(module := basis.add_child(wrapper, part, name), "weight")
            # `_weight_of` calls such a module, and ZeRO-3 needs the same calls in every process.
            basis.is_stable = basis.is_stable and not hasattr(module.weight, "ds_id")
    return basis.add_child(wrapper, "base_layer")


def merged_weight(layer: Any, fetch: Fetch) -> Tensor:
    """Returns the weight of a linear layer, or of its wrapper with the adapters merged."""
    if not wraps_linear(layer):
        return fetch(layer.weight)

    def read(part: Any) -> Tensor:
        # A call would replace an offloaded parameter, which `fetch` knows by its identity.
        return fetch(part.weight if part.weight.is_meta else _weight_of(part))

    weight = fetch(layer.base_layer.weight)
    weight = weight.T if layer.fan_in_fan_out else weight
    weight = merged(weight, with_gains(weight, adapters_of(layer, read)))
    return weight.T if layer.fan_in_fan_out else weight


class MergingLora(subclassing.Mixin):
    """Makes PEFT's wrapper of a prepared linear layer hand its adapters to that layer."""

    base_layer: torch.nn.Linear
    fan_in_fan_out: bool

    def update_layer(self, *args: object, **kwargs: object) -> None:
        """Checks each adapter that PEFT adds."""
        super().update_layer(*args, **kwargs)  # type: ignore[misc]
        preparation = layers.preparation_of(self.base_layer)
        if preparation and (objection := rounding_objection(self)):
            refuse(preparation, objection)

    def add_to(self, basis: Basis) -> None:
        add_adapters(self, basis).add_to(basis)

    def tensors_to_keep(self) -> Tensors:
        """Returns nothing if no adapter is active. The layer then keeps its own weight."""
        layer: Any = self.base_layer
        return layer.tensors_to_keep(adapters) if (adapters := adapters_of(self)) else {}

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> object:
        parts: Any = compat.children_of(self)
        preparation = layers.preparation_of(layer := parts["base_layer"])
        if preparation is not None and preparation.enabled:
            if kwargs.get("adapter_names") is not None:
                reason = "a batch cannot mix adapters, since they are rounded with the weight"
                refuse(preparation, reason)
            if kept := keeping.tensors_of(self, x):
                drops = any(map(_drops, compat.children_of(parts["lora_dropout"]).values()))
                call = compat.shortest_call_of(layer)
                return call(x, adapters=adapters_of(self) if drops else (), kept=kept)
            if adapters := adapters_of(self):
                return layer(x, adapters=adapters)
        return super().forward(x, *args, **kwargs)


class KeepingLora(subclassing.Mixin):
    """Keeps PEFT's wrapper of a weight of experts from adapting it again for each token.

    The wrappers of a layer's two weights lie inside each other. The outer one acts for both.
    """

    def add_to(self, basis: Basis) -> None:
        module: Any = self
        while wraps_parameter(module):
            module = add_adapters(module, basis)
        module.add_to(basis)

    def tensors_to_keep(self) -> Tensors:
        chain: list[Any] = wrappers.chain_of(self)
        if any(wrapper.disable_adapters and wrapper.merged for wrapper in chain[:-1]):
            return {}  # PEFT's `forward` is about to unmerge it.
        with contextlib.ExitStack() as stack:
            for wrapper in chain[:-1]:
                stack.enter_context(wrapper._activate_lora(active_names(wrapper)))
            kept: Tensors = chain[-1].tensors_to_keep()
        return kept

    def forward(self: Any, x: Tensor, *args: object, **kwargs: object) -> object:
        preparation = layers.preparation_of(layer := self.get_base_layer())
        is_rounding = preparation and preparation.enabled and preparation.observer is None
        if is_rounding and "adapter_names" not in kwargs and (kept := keeping.tensors_of(self, x)):
            return layer(x, *args, kept=kept, **kwargs)
        return super().forward(x, *args, **kwargs)


class MergingTokens(subclassing.Mixin):
    """Makes PEFT's wrapper of trainable tokens call its prepared layer, with those rows put in."""

    def forward_adapters(
        self: Any, x: Tensor, names: list[str], *args: object, **kwargs: object
    ) -> object:
        preparation = layers.preparation_of(self.base_layer)
        if preparation is None or not preparation.enabled or self.disable_adapters or self.merged:
            return super().forward_adapters(x, names, *args, **kwargs)  # type: ignore[misc]
        self._check_overlapping_tokens([name for name in names if name in self.token_indices])
        replaced = {"weight": self.get_merged_weights(names)}
        return torch.func.functional_call(self.base_layer, replaced, (x,))


class RoundingCopies(subclassing.Mixin):
    """Makes PEFT's wrapper for `modules_to_save` round each of its copies of a prepared layer.

    PEFT usually makes a deep copy, which is prepared already. For an output layer that is to be
    tied to a copy of the embedding, it makes a new layer instead.
    """

    def update(self: Any, *args: object, **kwargs: object) -> None:
        super().update(*args, **kwargs)  # type: ignore[misc]
        preparation = layers.preparation_of(self.original_module)
        for copied in self.modules_to_save.values():
            if preparation and not layers.is_prepared(copied):
                layers.prepare_like(copied, preparation, None)
                heads.watch_copy(copied, self.original_module)

    def _importances(self: Any, adapter_name: str) -> Tensors:
        """Returns the part of a copy's state that `adapter_files.Importances` saves instead.

        PEFT would demand these keys of every adapter that it loads, calibrated or not.
        """
        has_copy = adapter_name in self.modules_to_save
        state = self.modules_to_save[adapter_name].state_dict() if has_copy else {}
        return {k: t for k, t in state.items() if k.rpartition(".")[2] in layers.IMPORTANCE_KEYS}

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        found = super().adapter_state_dict_load_map(adapter_name)  # type: ignore[misc]
        own = self._importances(adapter_name)
        return {key: target for key, target in found.items() if key not in own}

    def adapter_state_dict(self, adapter_name: str, state_dict: Tensors) -> Tensors:
        own = self._importances(adapter_name)
        whole = state_dict | {f"modules_to_save.{adapter_name}.{k}": t for k, t in own.items()}
        found = super().adapter_state_dict(adapter_name, whole)  # type: ignore[misc]
        return {key: tensor for key, tensor in found.items() if key not in own}


def connect(wrapper: Module, layer: Module) -> None:
    """Has a wrapper of PEFT take part in the rounding of its layer, if it is one that has to."""
    has_experts = getattr(wrappers.innermost(layer), "has_experts", False)
    for is_served, mixin in (
        (wraps_linear(wrapper), MergingLora),
        (wraps_parameter(wrapper) and has_experts, KeepingLora),
        (wraps_tokens(wrapper), MergingTokens),
        (wrappers.is_a(wrapper, "ModulesToSaveWrapper"), RoundingCopies),
    ):
        if is_served and not isinstance(wrapper, mixin):
            subclassing.add(wrapper, mixin)


def connect_all(model: Module) -> None:
    """Connects the wrappers of all prepared layers in `model`."""
    for module in model.modules():
        holds_copies = wrappers.is_a(module, "ModulesToSaveWrapper") and layers.is_prepared(module)
        adapts = wraps_parameter(module) and layers.is_prepared(module)
        if holds_copies or adapts or any(map(layers.preparation_of, module.children())):
            connect(module, module)
