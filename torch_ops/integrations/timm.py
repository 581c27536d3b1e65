"""The norms of timm."""

from typing import Any

import torch
from torch import Tensor

from torch_ops.integrations import torch_nn
from torch_ops.integrations.norms import NormTakeover, autocast_dtype
from torch_ops.integrations.takeover import Takeover, qualified


class _WithFastNorm(NormTakeover):
    """Timm's `set_fast_norm` has a norm write the autocast dtype."""

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        if out_dtype is None and getattr(module, "_fast_norm", False):
            out_dtype = autocast_dtype(x)
        return super().normalize(module, x, out_dtype)


class LayerNorm(_WithFastNorm, torch_nn.LayerNorm):
    pass


class LayerNorm2d(_WithFastNorm, torch_nn.PermutedLayerNorm):
    pass


class RmsNorm(_WithFastNorm, torch_nn.RMSNorm):
    pass


_KNOWN: dict[str, type[Takeover]] = {
    f"timm.layers.norm.{takeover.__name__}.forward": takeover
    for takeover in (LayerNorm, LayerNorm2d, RmsNorm)
}


def find(kind: type[torch.nn.Module]) -> type[Takeover] | None:
    return _KNOWN.get(qualified(kind.forward))
