"""The norms of timm."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate.formula import Formula, PlainNorm, qualified
from torch_ops._accelerate.libraries import torch_nn
from torch_ops._accelerate.norms import autocast_dtype


def _out_dtype(module: Any, x: Tensor, asked: torch.dtype | None) -> torch.dtype | None:
    """Timm's `set_fast_norm` has a norm write the autocast dtype."""
    return autocast_dtype(x) if asked is None and getattr(module, "_fast_norm", False) else asked


class LayerNorm(torch_nn.LayerNorm):
    plain: PlainNorm | None = PlainNorm(centered=True, unless="_fast_norm")

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return super().normalize(module, x, _out_dtype(module, x, out_dtype))


class LayerNorm2d(torch_nn.PermutedLayerNorm, LayerNorm):
    pass


class RmsNorm(torch_nn.RMSNorm):
    plain = PlainNorm(centered=False, unless="_fast_norm")

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return super().normalize(module, x, _out_dtype(module, x, out_dtype))


_KNOWN: dict[str, type[Formula]] = {
    f"timm.layers.norm.{formula.__name__}.forward": formula
    for formula in (LayerNorm, LayerNorm2d, RmsNorm)
}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return _KNOWN.get(qualified(kind.forward))
