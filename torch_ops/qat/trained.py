"""A prepared model's weights as it computes with them: adapters merged, and shards gathered."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops._core import checks, compat, routing
from torch_ops.qat import experts, lora, survey
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.rounding import rounding_of


def gathered(tensor: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Every process must call this. `dtype` is FSDP's for the forward pass."""
    if routing.is_sharded(tensor):
        tensor = tensor.full_tensor().to(dtype or tensor.dtype)
    whole: Tensor = tensor.detach()
    return whole


class Layer(NamedTuple):
    """One that is prepared, has adapters, or both."""

    name: str  # of the outermost wrapper
    module: Any
    wrappers: list[Any]
    param_dtype: torch.dtype | None  # what FSDP casts the parameters to

    def fetch(self, tensor: Tensor) -> Tensor:
        return gathered(tensor, self.param_dtype)

    def forward_dtype(self) -> torch.dtype:
        weight: Tensor = getattr(self.module, self.weight_names()[0])
        return self.param_dtype or weight.dtype

    @property
    def recipe(self) -> Recipe | None:
        rounding = rounding_of(self.module)
        return None if rounding is None else rounding.recipe

    def weight_names(self) -> list[str]:
        if self.recipe:
            return list(self.module.weight_names())
        return [getattr(wrapper, "parameter_name", "weight") for wrapper in self.wrappers]

    def merged(self, name: str) -> Tensor:
        if self.wrappers and lora.wraps_linear(self.wrappers[0]) and self.recipe:
            return lora.weight_of(self.wrappers[0], self.fetch)
        with contextlib.ExitStack() as stack:
            deltas: list[Tensor] = []
            for wrapper in self.wrappers:
                if lora.wraps_parameter(
                    wrapper
                ):  # whose `merge` does not round as its `forward` does
                    stack.enter_context(wrapper._activate_lora(lora.active_names(wrapper)))
                else:
                    deltas += map(wrapper.get_delta_weight, lora.active_names(wrapper))
            weight = self.fetch(getattr(self.module, name))
        return functools.reduce(
            lambda sum, delta: sum.clone().add_(self.fetch(delta)), deltas, weight
        )

    def shared_amax(self) -> Tensor | None:
        fused = getattr(rounding_of(self.module), "fused", None)
        return None if fused is None else fused.amax(self.fetch)

    def operands(self, name: str, shared_amax: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What is rounded, with its inputs along the last dimension, and its `amax`."""
        weight = self.merged(name)
        if weight.ndim == 2 or self.recipe is None:
            return weight, shared_amax
        amax = experts.amax_for(weight, self.recipe._weight_spec())
        return weight.mT if self.module.is_transposed else weight, amax


def refuse(op: str, name: str, reason: str) -> None:
    raise ValueError(f"torch_ops.qat.{op}: {survey.plain_name(name) or 'the model'}: {reason}")


def check_model(op: str, model: object) -> None:
    if not isinstance(model, Module):
        expected = "a torch.nn.Module, such as the `model` or the `unet` of a pipeline"
        checks.reject_type(f"qat.{op}", "model", expected, model)


def check_prepared(op: str, model: Module) -> None:
    check_model(op, model)
    if not survey.is_prepared(model):
        raise ValueError(f"torch_ops.qat.{op}: model is not prepared: call qat.prepare first")


def check_no_prompt(op: str, model: Module) -> None:
    if any(
        "prompt_encoder" in name.split(".")
        for name, m in model.named_modules()
        if type(m).__module__.startswith("peft.")
    ):
        refuse(op, "", "a learned prompt cannot be merged: use LoRA")


def unused_copies(model: Module) -> tuple[str, ...]:
    """The prefixes of the copies that PEFT's `modules_to_save` has and does not call."""
    unused = []
    wrapper: Any
    for name, wrapper in model.named_modules():
        if "original_module" in dict(wrapper.named_children()):
            copies = getattr(wrapper, "modules_to_save", {})
            active = () if wrapper.disable_adapters else wrapper.active_adapters
            used = next((adapter for adapter in active if adapter in copies), None)
            unused += [f"{name}.modules_to_save.{other}." for other in copies if other != used]
            unused += [] if used is None else [f"{name}.original_module."]
    return tuple(unused)


def _walk(name: str, module: Any, dtype: torch.dtype | None) -> Iterator[Layer]:
    dtype, wrappers = compat.fsdp_param_dtype(module, dtype), []
    while lora.is_wrapper(module):
        wrappers.append(module)
        module = module.base_layer
        dtype = compat.fsdp_param_dtype(module, dtype)
    if wrappers or rounding_of(module):
        yield Layer(name, module, wrappers, dtype)
    for child_name, child in module.named_children():
        yield from _walk(f"{name}.{child_name}".lstrip("."), child, dtype)


def layers(op: str, model: Module) -> list[Layer]:
    """It refuses a model whose weights do not say all that it computes."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP leaves its root gathered after a forward pass
            module.reshard()  # type: ignore[operator]
    unused = unused_copies(model)
    found = [layer for layer in _walk("", model, None) if not f"{layer.name}.".startswith(unused)]
    parameters = [id(p) for name, p in model.named_parameters(remove_duplicate=False)]
    for layer in found:
        for wrapper in layer.wrappers:
            if objection := lora.objection(wrapper):
                refuse(op, layer.name, objection)
        for name in layer.weight_names():
            weight = getattr(layer.module, name)
            if weight.is_meta:
                refuse(
                    op, layer.name, "its weight is on the meta device: load it, without offloading"
                )
            if layer.wrappers and parameters.count(id(weight)) > 1:
                refuse(
                    op,
                    layer.name,
                    "merging its adapter would change the layer that shares its weight: untie "
                    "them, or leave it out of target_modules",
                )
    return found
