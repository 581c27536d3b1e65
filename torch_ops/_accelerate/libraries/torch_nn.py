"""The norms of torch.nn, and those of torch_ops.nn, which are patched only to apply an option."""

import torch
from torch import Tensor

from torch_ops._accelerate.norms import Norm, NormModule
from torch_ops._accelerate.replacement import PlainNorm, Replacement, qualified_name
from torch_ops._ops.norm import modules
from torch_ops._ops.norm.functional import layer_norm, rms_norm
from torch_ops._ops.norm.group import modules as group_modules
from torch_ops._ops.norm.group.functional import group_norm

# Before this release, torch's group norm on CUDA returns NCHW whatever format it is given.
_CUDA_KEEPS_FORMAT = torch.__version__ >= "2.16.0a0"


class LayerNorm(Norm):
    plain_norm: PlainNorm | None = PlainNorm(centered=True)

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return layer_norm(
            x,
            module.normalized_shape,
            module.weight,
            module.bias,
            module.eps,
            out_dtype=out_dtype,
            weight_offset=self.weight_offset,
            save_output=self.saves_output(x),
        )


class PermutedLayerNorm(LayerNorm):
    """Normalizes the channels of NCHW between two permutes, so the result is channels-last."""

    plain_norm: PlainNorm | None = None

    def sample_shape(self, module: NormModule) -> tuple[int, ...]:
        """`normalized_shape` may cover the width and the height as well as the channels."""
        height, width, channels = (2, 3, *module.normalized_shape)[-3:]
        return channels, height, width

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return super().normalize(module, x.permute(0, 2, 3, 1), out_dtype).permute(0, 3, 1, 2)


class RMSNorm(Norm):
    plain_norm: PlainNorm | None = PlainNorm(centered=False)

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return rms_norm(
            x,
            module.normalized_shape,
            module.weight,
            module.eps,
            out_dtype=out_dtype,
            save_output=self.saves_output(x),
        )


class GroupNorm(Norm):
    runs_when_compiled = True

    def sample_shape(self, module: torch.nn.GroupNorm) -> tuple[int, ...]:
        return module.num_channels, 3, 2

    def normalize(
        self, module: torch.nn.GroupNorm, x: Tensor, out_dtype: torch.dtype | None, *_: object
    ) -> Tensor:
        if x.is_cuda and not (_CUDA_KEEPS_FORMAT or self.settings.has_channels_last_convolutions):
            x = x.contiguous()  # the model's code may count on the NCHW output of older torch
        return group_norm(
            x, module.num_groups, module.weight, module.bias, module.eps, out_dtype=out_dtype
        )


class OurGroupNorm(Norm):
    runs_when_compiled = True

    def sample_shape(self, module: group_modules.GroupNorm) -> tuple[int, ...]:
        return module.num_channels, 3, 2

    def normalize(
        self, module: group_modules.GroupNorm, x: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor:
        operands = x, module.num_groups, module.weight, module.bias, module.eps
        return group_norm(*operands, activation=module.activation, out_dtype=out_dtype)


class OurLayerNorm(LayerNorm):
    runs_when_compiled = True


class OurRMSNorm(RMSNorm):
    runs_when_compiled = True


class OurLayerNorm2d(Norm):
    runs_when_compiled = True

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
    f"{modules.__name__}.LayerNorm.forward": OurLayerNorm,
    f"{modules.__name__}.LayerNorm2d.forward": OurLayerNorm2d,
    f"{modules.__name__}.RMSNorm.forward": OurRMSNorm,
}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return _BY_NAME.get(qualified_name(cls.forward))
