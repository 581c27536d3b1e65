"""The norm of torchvision's ConvNeXt."""

import torch

from torch_ops._accelerate.libraries.torch_nn import PermutedLayerNorm
from torch_ops._accelerate.replacement import Replacement, qualified_name


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    is_known = qualified_name(cls.forward) == "torchvision.models.convnext.LayerNorm2d.forward"
    return PermutedLayerNorm if is_known else None
