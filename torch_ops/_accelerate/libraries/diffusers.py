"""The norms of diffusers."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate import copies
from torch_ops._accelerate.formula import Formula
from torch_ops._accelerate.libraries import torch_nn
from torch_ops._accelerate.libraries.handwritten_norms import T5, Float32LayerNorm, Gemma, RMSNorm
from torch_ops._accelerate.norms import Norm
from torch_ops._ops.norm.functional import rms_norm


def _add_bias(output: Tensor, bias: Tensor | float | None, out_dtype: torch.dtype | None) -> Tensor:
    """The kernels' RMS norm has none."""
    if not isinstance(bias, Tensor) and not bias:
        return output
    output = output + bias
    return output if out_dtype is None else output.to(out_dtype)


class WithBias(T5):
    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        output = super().normalize(module, x, out_dtype)
        return None if output is None else _add_bias(output, module.bias, out_dtype)


class Wan(Norm):
    """A unit vector times the root of its length, over the channels or the last dimension."""

    # `torch.nn.functional.normalize` divides by no less.
    SMALLEST_LENGTH = 1e-12

    def weight(self, module: Any) -> Any:
        return module.gamma

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        channels, *others = module.gamma.shape
        return (channels, *[2] * len(others)) if module.channel_first else (2, channels)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        gamma, dim = module.gamma, 1 if module.channel_first else -1
        # Otherwise gamma would be broadcast along another dimension.
        if x.is_nested or (x.ndim != gamma.ndim + 1 if dim == 1 else x.ndim < gamma.ndim):
            return None
        width = x.shape[dim]
        if gamma.shape != (width, *[1] * (gamma.ndim - 1)) or module.scale != width**0.5:
            return None
        eps = self.SMALLEST_LENGTH**2 / width
        dtype = out_dtype or torch.promote_types(x.dtype, gamma.dtype)
        output = rms_norm(x, (width,), gamma.flatten(), eps, dim=dim, out_dtype=dtype)
        return _add_bias(output, module.bias, out_dtype)


_BY_PATH: dict[str, type[Formula]] = {
    "normalization.RMSNorm": WithBias,
    "normalization.FP32LayerNorm": Float32LayerNorm,
    "normalization.MochiRMSNorm": RMSNorm,
    "autoencoders.autoencoder_kl_wan.WanRMS_norm": Wan,
    "unets.unet_stable_cascade.SDCascadeLayerNorm": torch_nn.PermutedLayerNorm,
    "transformers.t5_film_transformer.T5LayerNorm": T5,
    "transformers.transformer_cosmos3.Cosmos3NemotronRMSNorm": RMSNorm,
    "transformers.transformer_qwenimage21.QwenImage21ZeroCenterRMSNorm": Gemma,
}
_ORIGINALS = {f"diffusers.models.{path}": formula for path, formula in _BY_PATH.items()}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return copies.find(kind, _ORIGINALS)
