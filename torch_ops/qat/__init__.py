"""Quantization-aware training, from a model to a checkpoint that serves what was trained."""

import importlib.util
from typing import TYPE_CHECKING

from torch_ops.qat.baking import bake
from torch_ops.qat.calibrating import calibrate
from torch_ops.qat.comparing import Comparison, compare
from torch_ops.qat.exporting import export
from torch_ops.qat.gguf_export import export_gguf
from torch_ops.qat.loading import load
from torch_ops.qat.preparing import prepare, set_enabled
from torch_ops.qat.recipes import Recipe

__all__ = [
    "Comparison",
    "Recipe",
    "bake",
    "calibrate",
    "compare",
    "export",
    "export_gguf",
    "load",
    "prepare",
    "set_enabled",
]

if importlib.util.find_spec("transformers"):
    __all__ += ["DistillationTrainer"]

if TYPE_CHECKING:
    from torch_ops.qat.distilling import DistillationTrainer
else:

    def __getattr__(name: str) -> type:
        """Imports the trainer on its first use, because that imports transformers."""
        if name != "DistillationTrainer":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch_ops.qat.distilling import DistillationTrainer

        return DistillationTrainer
