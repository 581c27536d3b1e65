"""Quantization-aware training, from a model to a checkpoint that serves what was trained."""

from torch_ops.qat.baking import bake
from torch_ops.qat.calibrating import calibrate
from torch_ops.qat.exporting import export
from torch_ops.qat.gguf_export import export_gguf
from torch_ops.qat.loading import load
from torch_ops.qat.preparing import prepare, set_enabled
from torch_ops.qat.recipes import Recipe

__all__ = ["Recipe", "bake", "calibrate", "export", "export_gguf", "load", "prepare", "set_enabled"]
