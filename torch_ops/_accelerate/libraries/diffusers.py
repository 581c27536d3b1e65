"""The norms of diffusers."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate import bytecode
from torch_ops._accelerate.libraries import torch_nn
from torch_ops._accelerate.libraries.handwritten_norms import T5, Float32LayerNorm, Gemma, RMSNorm
from torch_ops._accelerate.norms import Norm, NormModule
from torch_ops._accelerate.replacement import Replacement
from torch_ops._ops.norm.functional import rms_norm


def _add_bias(output: Tensor, bias: Tensor | float | None, out_dtype: torch.dtype | None) -> Tensor:
    """Adds the bias in an op of its own, because the kernels' RMS norm takes none."""
    if not isinstance(bias, Tensor) and not bias:
        return output
    output = output + bias
    return output if out_dtype is None else output.to(out_dtype)


class WithBias(T5):
    def is_described(self, module: NormModule) -> bool:
        return module.bias is None

    def normalize(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor | None:
        output = super().normalize(module, x, out_dtype)
        return None if output is None else _add_bias(output, module.bias, out_dtype)


class Wan(Norm):
    """Scales each vector to length 1 and multiplies it by sqrt(width), which is an RMS norm.

    The vectors run along the channels or along the last dimension. The weight is named `gamma`.
    """

    # `torch.nn.functional.normalize` never divides by less than this.
    SMALLEST_LENGTH = 1e-12

    def weight(self, module: Any) -> Tensor:
        gamma: Tensor = module.gamma
        return gamma

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        channels, *others = module.gamma.shape
        return (channels, *[2] * len(others)) if module.channel_first else (2, channels)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        gamma, dim = module.gamma, 1 if module.channel_first else -1
        # With another number of dimensions, gamma would be broadcast along the wrong one.
        if x.is_nested or (x.ndim != gamma.ndim + 1 if dim == 1 else x.ndim < gamma.ndim):
            return None
        width = x.shape[dim]
        if gamma.shape != (width, *[1] * (gamma.ndim - 1)) or module.scale != width**0.5:
            return None
        eps = self.SMALLEST_LENGTH**2 / width
        dtype = out_dtype or torch.promote_types(x.dtype, gamma.dtype)
        output = rms_norm(x, (width,), gamma.flatten(), eps, dim=dim, out_dtype=dtype)
        return _add_bias(output, module.bias, out_dtype)


_BY_PATH: dict[str, type[Replacement]] = {
    "normalization.RMSNorm": WithBias,
    "normalization.FP32LayerNorm": Float32LayerNorm,
    "normalization.MochiRMSNorm": RMSNorm,
    "autoencoders.autoencoder_kl_wan.WanRMS_norm": Wan,
    "unets.unet_stable_cascade.SDCascadeLayerNorm": torch_nn.PermutedLayerNorm,
    "transformers.t5_film_transformer.T5LayerNorm": T5,
    "transformers.transformer_cosmos3.Cosmos3NemotronRMSNorm": RMSNorm,
    "transformers.transformer_qwenimage21.QwenImage21ZeroCenterRMSNorm": Gemma,
}
_ORIGINALS = {f"diffusers.models.{path}": replacement for path, replacement in _BY_PATH.items()}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return bytecode.find(cls, _ORIGINALS)
