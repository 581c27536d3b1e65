"""The norm of torchvision's ConvNeXt."""

import torch

from torch_ops._accelerate.formula import Formula, qualified
from torch_ops._accelerate.libraries.torch_nn import PermutedLayerNorm


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    is_known = qualified(kind.forward) == "torchvision.models.convnext.LayerNorm2d.forward"
    return PermutedLayerNorm if is_known else None
