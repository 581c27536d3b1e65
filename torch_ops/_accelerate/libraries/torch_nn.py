"""The norms of torch.nn, and those of torch_ops.nn, which are patched only to apply an option."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate.norms import Formula, Norm, NormModule
from torch_ops._accelerate.replacement import PlainNorm, Replacement, qualified_name
from torch_ops._ops.norm import modules
from torch_ops._ops.norm.functional import layer_norm
from torch_ops._ops.norm.group import modules as group_modules
from torch_ops._ops.norm.group.functional import group_norm

# Before this release, torch's group norm on CUDA returns NCHW whatever format it is given.
_CUDA_KEEPS_FORMAT = torch.__version__ >= "2.16.0a0"


class LayerNorm(Norm):
    centered = True
    plain_norm: PlainNorm | None = PlainNorm(centered=True)

    def describe(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Formula:
        operands = module.normalized_shape, module.weight, module.bias, module.eps
        return Formula(True, *operands, out_dtype, self.weight_offset)

    def over_last(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        """Normalizes the last dimensions, for a subclass that has moved others there."""
        return self.describe(module, x, out_dtype).apply(x, self.saves_output(x))


class PermutedLayerNorm(LayerNorm):
    """Normalizes the channels of NCHW between two permutes, so the result is channels-last."""

    plain_norm: PlainNorm | None = None

    def sample_shape(self, module: NormModule) -> tuple[int, ...]:
        """`normalized_shape` may cover the width and the height as well as the channels."""
        height, width, channels = (2, 3, *module.normalized_shape)[-3:]
        return channels, height, width

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return self.over_last(module, x.permute(0, 2, 3, 1), out_dtype).permute(0, 3, 1, 2)


class RMSNorm(Norm):
    plain_norm: PlainNorm | None = PlainNorm(centered=False)

    def describe(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Formula:
        return Formula(False, module.normalized_shape, module.weight, None, module.eps, out_dtype)


class GroupNorm(Norm):
    runs_when_compiled = True

    def sample_shape(self, module: torch.nn.GroupNorm) -> tuple[int, ...]:
        return module.num_channels, 3, 2

    def is_described(self, module: torch.nn.GroupNorm) -> bool:
        """Here this means that `then_activate` covers all that the module does."""
        return type(self).normalize is GroupNorm.normalize

    def normalize(
        self, module: torch.nn.GroupNorm, x: Tensor, out_dtype: torch.dtype | None, *_: object
    ) -> Tensor:
        return self.then_activate(module, x, out_dtype, None)

    def then_activate(
        self, module: torch.nn.GroupNorm, x: Tensor, out_dtype: torch.dtype | None, activation: Any
    ) -> Tensor:
        if x.is_cuda and not self.keeps_format():
            x = x.contiguous()
        operands = x, module.num_groups, module.weight, module.bias, module.eps
        return group_norm(*operands, activation=activation, out_dtype=out_dtype)

    def keeps_format(self) -> bool:
        """The model's code may count on the NCHW output of older torch."""
        return _CUDA_KEEPS_FORMAT or self.settings.has_channels_last_convolutions


class OurGroupNorm(GroupNorm):
    def is_described(self, module: Any) -> bool:
        return module.activation is None

    def normalize(
        self, module: Any, x: Tensor, out_dtype: torch.dtype | None, *_: object
    ) -> Tensor:
        return self.then_activate(module, x, out_dtype, module.activation)

    def keeps_format(self) -> bool:
        return True


class OurLayerNorm2d(Norm):
    def sample_shape(self, module: NormModule) -> tuple[int, ...]:
        return (*module.normalized_shape, 2, 3)[:3]

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        modules.check_images(x)
        return layer_norm(
            x,
            module.normalized_shape,
            module.weight,
            module.bias,
            module.eps,
            dim=1,
            out_dtype=out_dtype,
            save_output=self.saves_output(x),
        )


# Torch's are listed by name, because another library may have patched them before this import.
_BY_NAME: dict[str, type[Replacement]] = {
    "torch.nn.modules.normalization.LayerNorm.forward": LayerNorm,
    "torch.nn.modules.normalization.RMSNorm.forward": RMSNorm,
    "torch.nn.modules.normalization.GroupNorm.forward": GroupNorm,
    f"{group_modules.__name__}.GroupNorm.forward": OurGroupNorm,
    f"{modules.__name__}.LayerNorm.forward": LayerNorm,
    f"{modules.__name__}.LayerNorm2d.forward": OurLayerNorm2d,
    f"{modules.__name__}.RMSNorm.forward": RMSNorm,
}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return _BY_NAME.get(qualified_name(cls.forward))
