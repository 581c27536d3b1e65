"""Follows what other libraries add to a model after `prepare`: adapters, and fused projections.

A layer cannot tell that it is being wrapped or replaced, so this uses torch's registration hook.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch.nn import Linear, Module

from torch_ops.qat import arguments, calibration, installing, lora, mixins, survey, wrappers
from torch_ops.qat.rounding import rounding_of

# What `fuse_qkv_projections` of diffusers adds to an attention, and the layers that it replaces.
_FUSED_PROJECTIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _prepare_fused(attention: Module, name: str, layer: Any) -> None:
    """Rounds a layer whose weight will be the rows of other layers as those are rounded."""
    found = (getattr(attention, part, None) for part in _FUSED_PROJECTIONS[name])
    parts: list[Any] = [wrappers.innermost(part) for part in found if isinstance(part, Module)]
    roundings = [rounding for rounding in map(rounding_of, parts) if rounding]
    if not roundings or not isinstance(layer, Linear) or rounding_of(layer):
        return
    first = roundings[0]
    spec = first.recipe._weight_spec()
    if (
        len(roundings) < len(parts)
        or any(rounding.recipe != first.recipe for rounding in roundings)
        or spec.has_one_scale()
        or any(part.out_features % (spec.tile_rows or 1) for part in parts)
    ):
        raise ValueError(
            f"torch_ops.qat: {first.name} is prepared, but {name} could not be rounded as the "
            "layers that it replaces are: fuse the projections before prepare, or after bake"
        )
    own_name = f"{first.name.rpartition('.')[0]}.{name}".lstrip(".")
    installing.install(layer, dataclasses.replace(first, name=own_name, fused=None), attention)
    for amax_name, running in parts[0].running_maxima().items():
        getattr(layer, amax_name).copy_(running)
    layer.train(attention.training)


def _adopt(parent: Any, name: str, child: Any) -> None:
    if name in _FUSED_PROJECTIONS:
        _prepare_fused(parent, name, child)
    elif name == "model" and child is not None and wrappers.is_tuner(parent):
        calibration.save_with_adapters(parent, child)
    elif name == "base_layer" and rounding_of(child) and wrappers.is_adapter(parent):
        is_linear = isinstance(child, Linear)
        if not (lora.wraps_linear(parent) if is_linear else lora.wraps_parameter(parent)):
            lora.refuse(child, lora.foreign_adapter(parent))
        if is_linear and not isinstance(parent, lora.MergingLora):
            mixins.add(parent, lora.MergingLora)
    elif name == "base_model" and wrappers.is_pefts(parent) and survey.is_prepared(child):
        arguments.check_mergeable("prepare", child)
    elif name == "prompt_encoder" and wrappers.is_pefts(parent) and survey.is_prepared(parent):
        raise ValueError(f"torch_ops.qat: the model is prepared, but {lora.PROMPT_OBJECTION}")


@functools.cache
def watch() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_adopt)
