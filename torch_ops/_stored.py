"""Lets the pickles of earlier releases find today's classes and functions.

A pickle names a class by the module that defined it. For each such module that no longer exists,
`sys.modules` gets a stand-in that looks the name up in `MOVED`. When you move or rename anything
that a pickle can name, add a row for it.
"""

import dataclasses
import functools
import pkgutil
import sys
import types
import weakref
from typing import Any

from torch.nn import Module

from torch_ops._accelerate import patch
from torch_ops._accelerate.replacement import Replacement, Settings, VerificationCache
from torch_ops._core import compat
from torch_ops.qat import additions, layers
from torch_ops.qat.modules import subclassing

# For each module of an earlier release, the names that its pickles use and where they are now.
MOVED: dict[str, dict[str, str]] = {
    "torch_ops.norm.functional": {
        "add_layer_norm": "torch_ops:add_layer_norm",
        "add_rms_norm": "torch_ops:add_rms_norm",
        "gated_rms_norm": "torch_ops:gated_rms_norm",
        "layer_norm": "torch_ops:layer_norm",
        "rms_norm": "torch_ops:rms_norm",
    },
    "torch_ops.norm.modules": {
        "LayerNorm": "torch_ops.nn:LayerNorm",
        "LayerNorm2d": "torch_ops.nn:LayerNorm2d",
        "RMSNorm": "torch_ops.nn:RMSNorm",
    },
    "torch_ops.norm.lowlevel": {
        "layer_norm_backward": "torch_ops.lowlevel:layer_norm_backward",
        "layer_norm_forward": "torch_ops.lowlevel:layer_norm_forward",
        "layer_norm_inference": "torch_ops.lowlevel:layer_norm_inference",
    },
    "torch_ops.group.functional": {"group_norm": "torch_ops:group_norm"},
    "torch_ops.group.modules": {"GroupNorm": "torch_ops.nn:GroupNorm"},
    "torch_ops.quant.functional": {
        "fake_quantize": "torch_ops:fake_quantize",
        "fake_quantize_per_channel_affine": "torch_ops:fake_quantize_per_channel_affine",
        "fake_quantize_per_tensor_affine": "torch_ops:fake_quantize_per_tensor_affine",
    },
    "torch_ops.quant.lowlevel": {
        "fake_quantize_backward": "torch_ops.lowlevel:fake_quantize_backward",
        "fake_quantize_forward": "torch_ops.lowlevel:fake_quantize_forward",
    },
    "torch_ops.quant.modules": {
        "FakeQuantize": "torch_ops.nn:FakeQuantize",
        "FusedMovingAvgObsFakeQuantize": "torch_ops.nn:FusedMovingAvgObsFakeQuantize",
    },
    "torch_ops.quant.learnable": {"LearnableFakeQuantize": "torch_ops.nn:LearnableFakeQuantize"},
    "torch_ops.dynamic.functional": {
        "dynamic_fake_quantize": "torch_ops:dynamic_fake_quantize",
        "quantize": "torch_ops:quantize",
    },
    "torch_ops.dynamic.modules": {"DynamicFakeQuantize": "torch_ops.nn:DynamicFakeQuantize"},
    "torch_ops.dynamic.quantized": {"Quantized": "torch_ops:Quantized"},
    "torch_ops.integrations.models": {
        "accelerate": "torch_ops:accelerate",
        "restore": "torch_ops:restore",
    },
    "torch_ops.integrations.reporting": {
        "Report": "torch_ops._report:Report",
        "report": "torch_ops:report",
    },
    "torch_ops.integrations.takeover": {"revive": "torch_ops._stored:_revive_patch"},
    "torch_ops.qat.models": {
        "_keep_calling": "torch_ops.qat.layers.base:keep_parent_off_fast_path",
        "bake": "torch_ops.qat:bake",
        "prepare": "torch_ops.qat:prepare",
        "set_enabled": "torch_ops.qat:set_enabled",
    },
    "torch_ops.qat.mixins": {"revive": "torch_ops._stored:_revive_prepared"},
    "torch_ops.qat.linear": {"PreparedLinear": "torch_ops.qat.layers.linear:PreparedLinear"},
    "torch_ops.qat.experts": {"PreparedExperts": "torch_ops.qat.layers.experts:PreparedExperts"},
    "torch_ops.qat.rounding": {"Rounding": "torch_ops._stored:_Fields"},
    "torch_ops.qat.fused": {"Fused": "torch_ops.qat.siblings:Siblings"},
    "torch_ops.qat.calibration": {"RunningMaxima": "torch_ops.qat.adapter_files:RunningMaxima"},
}


# Old pickles name no cache, so their modules share one for as long as any of them is alive.
_shared_cache: weakref.WeakValueDictionary[None, VerificationCache] = weakref.WeakValueDictionary()


def _revive_patch(module: Module, *settings: bool) -> patch.Patch:
    """Rebuilds the patch of a module that release 0.1 or 0.2 had accelerated."""
    cache = _shared_cache.setdefault(None, VerificationCache())
    revived = patch.unpickle(module, Settings(*settings), cache)
    # Release 0.1 stored no guard. It also patched torchao's linear layers, which have no
    # replacement today, and whose guard would only warn about that.
    if type(revived.replacement) is not Replacement:
        vars(module)[compat.CALL] = revived.call
    return revived


class _Fields:
    """Receives the attributes of an object whose class no longer exists."""


def _revive_prepared(mixin: type[subclassing.Mixin], own: type[Module]) -> Module:
    """Creates a module that release 0.2 had subclassed, and has its state migrated."""
    module = subclassing.revive(mixin, own)
    vars(module)["__setstate__"] = functools.partial(_migrate_prepared, module)
    return module


def _migrate_prepared(module: Module, state: dict[str, Any]) -> None:
    """Gives a layer of release 0.2 its quantizers. It keeps the exact amax that it trained with."""
    del vars(module)["__setstate__"]
    old = state.pop("_rounding", None)
    module.__setstate__(state)
    if old is None or not isinstance(module, layers.PreparedLayer):
        return
    preparation = module.use_recipe(dataclasses.replace(old.recipe, exact_amax=True), old.name)
    preparation.enabled, preparation.hook = old.enabled, old.hook
    preparation.watch = additions.watch()
    for quantizer in preparation.inputs.values():
        quantizer.repair_state(module, quantizer.running_maximum(module))
    if old.fused is not None:
        preparation.weights["weight"].shared = old.fused
        vars(old.fused).setdefault("parameters", []).append(compat.tables_of(module).parameters)


def _find(module: str, name: str) -> object:
    if name not in MOVED.get(module, {}):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(MOVED[module][name])


def install_stand_ins() -> None:
    """Makes each module of `MOVED` importable, together with the package that held it."""
    for module in (*MOVED, *(module.rpartition(".")[0] for module in MOVED)):
        stand_in = types.ModuleType(module, "This module exists only for old pickles.")
        vars(stand_in)["__getattr__"] = functools.partial(_find, module)
        sys.modules.setdefault(module, stand_in)
