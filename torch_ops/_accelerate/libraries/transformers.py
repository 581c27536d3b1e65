"""The norms of transformers."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate import copies
from torch_ops._accelerate.formula import Formula, PlainNorm
from torch_ops._accelerate.libraries import gated_norms, torch_nn
from torch_ops._accelerate.libraries.handwritten_norms import (
    T5,
    Centered,
    Float32LayerNorm,
    Gemma,
    InOwnDtype,
    Llama,
    RMSNorm,
    Weightless,
    in_groups,
)
from torch_ops._accelerate.norms import Norm, autocast_dtype
from torch_ops._core.checks import compute_dtype
from torch_ops._ops.norm.functional import layer_norm, rms_norm


class Gemma3n(RMSNorm):
    def weight(self, module: Any) -> Any:
        return module.weight if module.with_scale else None


class Qwen4(Gemma):
    def apply(self, module: Any, x: Tensor, weight: Any, dtype: torch.dtype) -> Tensor:
        if module.group_size is None:
            return super().apply(module, x, weight, dtype)
        return super().apply(module, *in_groups(x, weight, module.group_size), dtype).flatten(-2)


class L2Norm(Weightless):
    def apply(self, module: Any, x: Tensor, weight: Tensor | None, dtype: torch.dtype) -> Tensor:
        width = x.shape[-1]
        factor = x.new_full((width,), width**-0.5, dtype=compute_dtype(x.dtype))
        return rms_norm(x, (width,), factor, self.eps(module) / width, dim=-1, out_dtype=dtype)


class InputScaled(RMSNorm):
    def apply(self, module: Any, x: Tensor, weight: Any, dtype: torch.dtype) -> Tensor:
        return super().apply(module, (x * (1 + weight)).to(x.dtype), None, dtype)


class CenteredInOwnDtype(Centered, InOwnDtype):
    def bias(self, module: Any) -> Any:
        return module.bias


class VitDet(CenteredInOwnDtype):
    """Over the channels of NCHW."""

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return (*module.weight.shape, 2, 3)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        output = super().normalize(module, x.movedim(1, 3), out_dtype) if x.ndim == 4 else None
        return None if output is None else output.movedim(3, 1)


class SqueezeBert(torch_nn.LayerNorm):
    plain: PlainNorm | None = None

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return (*module.normalized_shape, 3)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return super().normalize(module, x.permute(0, 2, 1), out_dtype).permute(0, 2, 1)


class VideoPrism(torch_nn.LayerNorm):
    weight_offset = 1.0
    plain: PlainNorm | None = PlainNorm(centered=True, weight_offset=1.0)


class Nemotron(VideoPrism):
    """It writes the autocast dtype."""

    plain = None

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        if (dtype := autocast_dtype(x)) is not None and module.weight.dtype is not torch.float32:
            x = x.to(module.weight.dtype)
        return super().normalize(module, x, dtype)


class EsmFold(Norm):
    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return tuple(module.c_in)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        parameters, dtype = (module.weight, module.bias), None
        if x.dtype is torch.bfloat16:
            parameters, dtype = (module.weight.to(x.dtype), module.bias.to(x.dtype)), x.dtype
        return layer_norm(x, module.c_in, *parameters, module.eps, out_dtype=out_dtype or dtype)


class Chameleon(torch_nn.LayerNorm):
    """With a weight and a bias for each head."""

    plain = None

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Any:
        weight, bias = module.weight, module.bias
        if (
            x.is_nested
            or x.shape[-weight.ndim :] != weight.shape
            or weight.dtype not in (x.dtype, compute_dtype(x.dtype))
        ):
            return None
        shape = (*[1] * (x.ndim - weight.ndim), *weight.shape)
        dtype = out_dtype or (None if weight.dtype is x.dtype else weight.dtype)
        return layer_norm(
            x, module.normalized_shape, weight.view(shape), bias.view(shape), 1e-5, out_dtype=dtype
        )


class Emu3GroupNorm(torch_nn.GroupNorm):
    inputs = 2  # of which it ignores the second


class Bit(torch_nn.GroupNorm):
    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None, *_: Any) -> Any:
        return module.activation(super().normalize(module, x, out_dtype))


class Deberta(Centered, Llama):
    def bias(self, module: Any) -> Any:
        return module.bias


class Olmo(Float32LayerNorm):
    def weight(self, module: Any) -> None:
        return None

    def bias(self, module: Any) -> None:
        return None

    def eps(self, module: Any) -> float:
        return 1e-5


class ConvNext(torch_nn.PermutedLayerNorm):
    def sample_shape(self, module: Any) -> tuple[int, ...]:
        if module.data_format == "channels_first":
            return super().sample_shape(module)
        return tuple(module.normalized_shape)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        if module.data_format == "channels_first":
            return super().normalize(module, x, out_dtype)
        return torch_nn.LayerNorm.normalize(self, module, x, out_dtype)


_BY_MODEL: dict[tuple[str, str], type[Formula]] = {
    ("llama", "LlamaRMSNorm"): Llama,
    ("gemma", "GemmaRMSNorm"): Gemma,
    ("t5", "T5LayerNorm"): T5,
    ("convnext", "ConvNextLayerNorm"): ConvNext,
    ("olmo2", "Olmo2RMSNorm"): RMSNorm,
    ("gemma3n", "Gemma3nRMSNorm"): Gemma3n,
    ("cohere", "CohereLayerNorm"): Centered,
    ("helium", "HeliumRMSNorm"): RMSNorm,
    ("nanochat", "NanoChatRMSNorm"): Weightless,
    ("qwen4", "Qwen4TextRMSNorm"): Qwen4,
    ("deepseek_v4", "DeepseekV4UnweightedRMSNorm"): Weightless,
    ("inkling2", "Inkling2UnweightedRMSNorm"): Weightless,
    ("moshi", "MoshiRMSNorm"): RMSNorm,
    ("eomt", "EomtLayerNorm2d"): torch_nn.PermutedLayerNorm,
    ("llama4", "Llama4TextRMSNorm"): Llama,
    ("llama4", "Llama4TextWeightlessRMSNorm"): Weightless,
    ("llama4", "Llama4TextL2Norm"): Weightless,  # its earlier name
    ("olmo", "OlmoLayerNorm"): Olmo,
    ("deberta", "DebertaLayerNorm"): Deberta,
    ("esmc", "EsmcLayerNorm"): Float32LayerNorm,
    ("esmfold2", "EsmFold2LayerNorm"): Float32LayerNorm,
    ("muse_spark", "MuseSparkTextCenteredRMSNorm"): Gemma,
    ("qwen3_next", "Qwen3NextRMSNormGated"): gated_norms.Gated,
    ("kimi_linear", "KimiLinearRMSNormGated"): gated_norms.Gated,
    ("mamba2", "Mamba2RMSNormGated"): gated_norms.Mamba,
    ("mamba2", "MambaRMSNormGated"): gated_norms.Mamba,  # its earlier name
    ("zamba2", "Zamba2RMSNormGated"): gated_norms.Mamba,
    ("falcon_h1", "FalconH1RMSNormGated"): gated_norms.FalconH1,
    ("bit", "BitGroupNormActivation"): Bit,
    ("chameleon", "ChameleonLayerNorm"): Chameleon,
    ("cpmant", "CpmAntLayerNorm"): Llama,
    ("dory", "DoryL2Norm"): L2Norm,
    ("emu3", "Emu3VQVAEGroupNorm"): Emu3GroupNorm,
    ("ergo", "ErgoRMSNorm"): RMSNorm,
    ("gradium_phonon_tts", "GradiumPhononTTSTimestepNorm"): InOwnDtype,
    ("imagegpt", "ImageGPTLayerNorm"): InOwnDtype,
    ("muse_spark", "MuseSparkTextInputScaledRMSNorm"): InputScaled,
    ("nemotron", "NemotronLayerNorm1P"): Nemotron,
    ("pocket_tts", "PocketTTSFlowLayerNorm"): CenteredInOwnDtype,
    ("poolformer", "PoolFormerGroupNorm"): torch_nn.GroupNorm,
    ("squeezebert", "SqueezeBertLayerNorm"): SqueezeBert,
    ("videoprism", "VideoPrismLayerNorm"): VideoPrism,
    ("vitdet", "VitDetLayerNorm"): VitDet,
}
_ORIGINALS = {
    f"transformers.models.{model}.modeling_{model}.{name}": formula
    for (model, name), formula in _BY_MODEL.items()
} | {"transformers.models.esm.modeling_esmfold.EsmFoldLayerNorm": EsmFold}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return copies.find(kind, _ORIGINALS)
