"""Modules for the norms and for fake quantization.

Most are drop-in replacements for those of `torch.nn` and `torch.ao.quantization`.
"""

import importlib
from typing import TYPE_CHECKING

from torch_ops._ops.norm.group.modules import GroupNorm
from torch_ops._ops.norm.modules import LayerNorm, LayerNorm2d, RMSNorm
from torch_ops._ops.quant.dynamic.modules import DynamicFakeQuantize

if TYPE_CHECKING:
    from torch_ops._torch_ao.learnable import LearnableFakeQuantize
    from torch_ops._torch_ao.modules import FakeQuantize, FusedMovingAvgObsFakeQuantize

__all__ = [
    "DynamicFakeQuantize",
    "FakeQuantize",
    "FusedMovingAvgObsFakeQuantize",
    "GroupNorm",
    "LayerNorm",
    "LayerNorm2d",
    "LearnableFakeQuantize",
    "RMSNorm",
]

# These build on torch.ao.quantization, which is deprecated. They are imported on first use, so that
# the rest of the package keeps working once torch has removed it.
_QUANTIZERS = {
    "FakeQuantize": "torch_ops._torch_ao.modules",
    "FusedMovingAvgObsFakeQuantize": "torch_ops._torch_ao.modules",
    "LearnableFakeQuantize": "torch_ops._torch_ao.learnable",
}


def __getattr__(name: str) -> object:
    if name not in _QUANTIZERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_QUANTIZERS[name]), name)
    except ImportError as error:
        raise ImportError(
            f"torch_ops.nn.{name} needs torch.ao.quantization, which this torch does not provide"
        ) from error


def __dir__() -> list[str]:
    return __all__
