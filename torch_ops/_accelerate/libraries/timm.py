"""The norms of timm."""

import torch
from torch import Tensor

from torch_ops._accelerate.libraries import torch_nn
from torch_ops._accelerate.norms import Formula, NormModule, autocast_dtype
from torch_ops._accelerate.replacement import PlainNorm, Replacement, qualified_name


def _out_dtype(module: NormModule, x: Tensor, asked: torch.dtype | None) -> torch.dtype | None:
    """After timm's `set_fast_norm`, a norm returns the autocast dtype."""
    return autocast_dtype(x) if asked is None and getattr(module, "_fast_norm", False) else asked


class LayerNorm(torch_nn.LayerNorm):
    plain_norm: PlainNorm | None = PlainNorm(centered=True, disabling_flag="_fast_norm")

    def describe(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Formula:
        return super().describe(module, x, _out_dtype(module, x, out_dtype))


class LayerNorm2d(torch_nn.PermutedLayerNorm, LayerNorm):
    pass


class RmsNorm(torch_nn.RMSNorm):
    plain_norm = PlainNorm(centered=False, disabling_flag="_fast_norm")

    def describe(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Formula:
        return super().describe(module, x, _out_dtype(module, x, out_dtype))


_BY_NAME: dict[str, type[Replacement]] = {
    "timm.layers.norm.LayerNorm.forward": LayerNorm,
    "timm.layers.norm.LayerNorm2d.forward": LayerNorm2d,
    "timm.layers.norm.RmsNorm.forward": RmsNorm,
}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return _BY_NAME.get(qualified_name(cls.forward))
