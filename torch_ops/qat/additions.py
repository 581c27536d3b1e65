"""Follows what other libraries add to a model after `prepare`: adapters, and fused projections.

Nothing tells a layer that it is being wrapped or replaced, so this needs torch's hook on the
registration of modules. That hook is global, and is registered only while a prepared layer exists.
"""

import threading
import weakref

import torch
from torch.nn import Linear, Module

from torch_ops.qat import adapter_files, arguments, heads, layers, lora, recording, siblings
from torch_ops.qat.modules import wrappers

# The layers that diffusers' `fuse_qkv_projections` adds to an attention, and those they replace.
_FUSED_PROJECTIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _prepare_fused(attention: Module, name: str, fused: Module) -> None:
    """Prepares a layer whose weight will be the rows of other layers, as those are prepared."""
    found = (getattr(attention, part, None) for part in _FUSED_PROJECTIONS[name])
    parts = [wrappers.innermost(part) for part in found if isinstance(part, Module)]
    preparations = [*filter(None, map(layers.preparation_of, parts))]
    kind = layers.kind_of(fused)
    if not preparations or kind is None or layers.preparation_of(fused):
        return
    first = preparations[0]
    spec = first.weights["weight"].spec
    heights = [part.out_features for part in parts if isinstance(part, Linear)]
    found_importances = (each.weights["weight"].importance for each in preparations)
    importances = [None if each is None else each.tolist() for each in found_importances]
    if (
        len(preparations) < len(parts)
        or any(each.recipe != first.recipe for each in preparations)
        or spec.has_one_scale()
        or any(importance != importances[0] for importance in importances)
        or not all(each.weights["weight"].derives_scales for each in preparations)
        or any(height % (spec.tile_rows or 1) for height in heights)
    ):
        lora.refuse(
            first,
            f"{name} could not be rounded as the layers that it replaces are: fuse the projections "
            "before prepare, or after bake",
        )
    own_name = f"{first.name.rpartition('.')[0]}.{name}".lstrip(".")
    preparation = kind.install(fused, first.recipe, own_name, attention)
    preparation.enabled, preparation.watch = first.enabled, first.watch
    for quantizer in preparation.inputs.values():
        if (maximum := quantizer.running_maximum(parts[0])) is not None:
            fused.get_buffer(quantizer.buffer).copy_(maximum)
    assert isinstance(fused, layers.PreparedLayer)
    fused.set_importance("weight", first.weights["weight"].importance)
    fused.train(attention.training)


def _on_registration(parent: Module, name: str, child: Module | None) -> None:
    """Runs just before `child` becomes an attribute of `parent`, for any module in the process."""
    if child is None:
        return
    if name in _FUSED_PROJECTIONS:
        _prepare_fused(parent, name, child)
    elif name == "model" and wrappers.is_tuner(parent):
        adapter_files.save_state_with(parent, child)
    elif name == "base_layer" and wrappers.is_adapter(parent):
        preparation = layers.preparation_of(child)
        if preparation and (objection := lora.class_objection(parent, child)):
            lora.refuse(preparation, objection)
        if preparation or isinstance(child, lora.KeepingLora):
            lora.connect(parent, child)
    elif name == "original_module" and layers.is_prepared(child):
        lora.connect(parent, child)
    elif name == "base_model" and wrappers.is_from_peft(parent) and layers.is_prepared(child):
        arguments.check_mergeable("prepare", child)
        heads.watch_wrapper(parent, child)
        recording.start(parent)
        siblings.link(child)  # `modules_to_save` may have put a copy in the place of a sibling.
    elif name == "prompt_encoder" and wrappers.is_from_peft(parent) and layers.is_prepared(parent):
        raise ValueError(f"torch_ops.qat: the model is prepared, but {lora.PROMPT_OBJECTION}")


class _Watch:
    """Keeps the hook registered until it is freed."""

    def __init__(self) -> None:
        handle = torch.nn.modules.module.register_module_module_registration_hook(_on_registration)
        weakref.finalize(self, handle.remove)

    def __reduce__(self) -> tuple[object, ...]:
        return watch, ()  # A copy of a layer, or one from a pickle, joins the others.


_watches: weakref.WeakSet[_Watch] = weakref.WeakSet()  # It never has more than one.
_lock = threading.Lock()


def watch() -> object:
    """Returns an object that keeps the hook registered. Each prepared layer holds it."""
    with _lock:
        found = next(iter(_watches), None) or _Watch()
        _watches.add(found)
    return found
