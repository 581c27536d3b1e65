"""Lets the pickles of earlier releases find today's classes and functions.

A pickle names a class by the module that defined it. For each such module that no longer exists,
`sys.modules` gets a stand-in that looks the name up in `MOVED`. When you move or rename anything
that a pickle can name, add a row for it.
"""

import functools
import pkgutil
import sys
import types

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
    "torch_ops.integrations.takeover": {"revive": "torch_ops._accelerate.patch:revive"},
}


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
