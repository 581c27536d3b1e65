"""The norms of torch.nn, and our own, which only `accelerate`'s options change."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate.formula import Formula, PlainNorm, qualified
from torch_ops._accelerate.norms import Norm
from torch_ops._ops.norm.functional import layer_norm, rms_norm
from torch_ops._ops.norm.group.functional import group_norm
from torch_ops._ops.norm.modules import check_images


class _WithShape(Norm):
    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return tuple(module.normalized_shape)


class _OverChannels(Norm):
    def sample_shape(self, module: Any) -> tuple[int, ...]:
        """The permuted ones may normalize more than the channels."""
        height, width, channels = (2, 3, *module.normalized_shape)[-3:]
        return channels, height, width


class LayerNorm(_WithShape):
    plain: PlainNorm | None = PlainNorm(centered=True)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        shape = module.normalized_shape
        return layer_norm(
            x,
            shape,
            module.weight,
            module.bias,
            module.eps,
            out_dtype=out_dtype,
            weight_offset=self.weight_offset,
            save_output=self.saves_output(x),
        )


class PermutedLayerNorm(_OverChannels, LayerNorm):
    """Over the channels of NCHW. As with the stock permutes, the result is channels-last."""

    plain: PlainNorm | None = None

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return super().normalize(module, x.permute(0, 2, 3, 1), out_dtype).permute(0, 3, 1, 2)


class RMSNorm(_WithShape):
    plain = PlainNorm(centered=False)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return rms_norm(
            x,
            module.normalized_shape,
            module.weight,
            module.eps,
            out_dtype=out_dtype,
            save_output=self.saves_output(x),
        )


# Before this release, torch's group norm on CUDA returns NCHW whatever it is given.
_CUDA_KEEPS_FORMAT = torch.__version__ >= "2.16.0a0"


class GroupNorm(Norm):
    gains_when_compiled = True

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return module.num_channels, 3, 2

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None, *_: Any) -> Tensor:
        if x.is_cuda and not (_CUDA_KEEPS_FORMAT or self.settings.has_channels_last_convolutions):
            x = x.contiguous()  # on which the model's code may count
        return group_norm(
            x, module.num_groups, module.weight, module.bias, module.eps, out_dtype=out_dtype
        )


class OurGroupNorm(GroupNorm):
    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None, *_: Any) -> Tensor:
        operands = x, module.num_groups, module.weight, module.bias, module.eps
        return group_norm(*operands, activation=module.activation, out_dtype=out_dtype)


class OurLayerNorm(LayerNorm):
    gains_when_compiled = True


class OurRMSNorm(RMSNorm):
    gains_when_compiled = True


class OurLayerNorm2d(Norm):
    gains_when_compiled = True

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return (*module.normalized_shape, 2, 3)[:3]

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        check_images(x)
        parameters = module.weight, module.bias, module.eps
        return layer_norm(
            x,
            module.normalized_shape,
            *parameters,
            dim=1,
            out_dtype=out_dtype,
            save_output=self.saves_output(x),
        )


STOCK_LAYER_NORM = "torch.nn.modules.normalization.LayerNorm.forward"

_KNOWN: dict[str, type[Formula]] = {
    STOCK_LAYER_NORM: LayerNorm,
    "torch.nn.modules.normalization.RMSNorm.forward": RMSNorm,
    "torch.nn.modules.normalization.GroupNorm.forward": GroupNorm,
    "torch_ops._ops.norm.group.modules.GroupNorm.forward": OurGroupNorm,
    "torch_ops._ops.norm.modules.LayerNorm.forward": OurLayerNorm,
    "torch_ops._ops.norm.modules.LayerNorm2d.forward": OurLayerNorm2d,
    "torch_ops._ops.norm.modules.RMSNorm.forward": OurRMSNorm,
}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return _KNOWN.get(qualified(kind.forward))
