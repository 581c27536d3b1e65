"""The norms of transformers. Each replacement here is named after the model that needs it."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._accelerate import bytecode
from torch_ops._accelerate.libraries import gated_norms, torch_nn
from torch_ops._accelerate.libraries.handwritten_norms import (
    T5,
    Centered,
    Float32LayerNorm,
    Gemma,
    Llama,
    RMSNorm,
    Weightless,
    WithoutCasts,
    in_groups,
)
from torch_ops._accelerate.norms import Formula, Norm, NormModule, autocast_dtype
from torch_ops._accelerate.replacement import PlainNorm, Replacement
from torch_ops._core.checks import compute_dtype
from torch_ops._ops.norm.functional import layer_norm


class Gemma3n(RMSNorm):
    """Uses its weight only if `with_scale` is set."""

    def weight(self, module: Any) -> Tensor | None:
        return module.weight if module.with_scale else None


class Qwen4(Gemma):
    """Normalizes each group of features by itself, if it has a `group_size`."""

    def is_described(self, module: Any) -> bool:
        return module.group_size is None

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        formula = self.describe(module, x, out_dtype)
        if formula is None or formula.weight is None or module.group_size is None:
            return super().normalize(module, x, out_dtype)
        x, weight = in_groups(x, formula.weight, module.group_size)
        grouped = formula._replace(shape=x.shape[-1:], weight=weight)
        return grouped.apply(x, self.saves_output(x)).flatten(-2)


class Dory(Weightless):
    """Divides by the L2 norm, which is an RMS norm with a weight of 1 / sqrt(width)."""

    def normalize(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor | None:
        if (formula := self.describe(module, x, out_dtype)) is None:
            return None
        width = x.shape[-1]
        factor = x.new_full((width,), width**-0.5, dtype=compute_dtype(x.dtype))
        return formula._replace(weight=factor, eps=formula.eps / width).apply(x)


class MuseSparkInputScaled(RMSNorm):
    """Multiplies by `1 + weight` before it normalizes."""

    def normalize(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor | None:
        if (formula := self.describe(module, x, out_dtype)) is None:
            return None
        scaled = x if formula.weight is None else (x * (1 + formula.weight)).to(x.dtype)
        return formula._replace(weight=None).apply(scaled, self.saves_output(x))


class PocketTTS(Centered, WithoutCasts):
    has_bias = True


class Deberta(Centered, Llama):
    has_bias = True


class VitDet(PocketTTS):
    """Normalizes the channels of NCHW."""

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return (*module.weight.shape, 2, 3)

    def normalize(
        self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None
    ) -> Tensor | None:
        output = super().normalize(module, x.movedim(1, 3), out_dtype) if x.ndim == 4 else None
        return None if output is None else output.movedim(3, 1)


class SqueezeBert(torch_nn.LayerNorm):
    """Normalizes the channels of an input of shape (batch, channels, length)."""

    plain_norm: PlainNorm | None = None

    def sample_shape(self, module: NormModule) -> tuple[int, ...]:
        return (*module.normalized_shape, 3)

    def normalize(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        return self.over_last(module, x.permute(0, 2, 1), out_dtype).permute(0, 2, 1)


class VideoPrism(torch_nn.LayerNorm):
    """Multiplies by `1 + weight`."""

    weight_offset = 1.0
    plain_norm: PlainNorm | None = PlainNorm(centered=True, weight_offset=1.0)


class Nemotron(VideoPrism):
    """Also returns the autocast dtype under autocast."""

    plain_norm = None

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        if (dtype := autocast_dtype(x)) is not None and module.weight.dtype is not torch.float32:
            x = x.to(module.weight.dtype)
        return self.over_last(module, x, dtype)


class EsmFold(Norm):
    """Names its shape `c_in`, and stays in bfloat16 for such an input, even under autocast."""

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        return tuple(module.c_in)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        parameters, dtype = (module.weight, module.bias), None
        if x.dtype is torch.bfloat16:
            parameters, dtype = (module.weight.to(x.dtype), module.bias.to(x.dtype)), x.dtype
        return layer_norm(x, module.c_in, *parameters, module.eps, out_dtype=out_dtype or dtype)


class Chameleon(Norm):
    """Has a weight and a bias for each head, and a fixed eps."""

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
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


class Emu3(torch_nn.GroupNorm):
    """Takes a second input, which it ignores."""

    max_inputs = 2


class Bit(torch_nn.GroupNorm):
    """Calls an activation module on the result."""

    def normalize(
        self, module: Any, x: Tensor, out_dtype: torch.dtype | None, *_: object
    ) -> Tensor:
        output: Tensor = module.activation(super().normalize(module, x, out_dtype))
        return output


class Olmo(Norm):
    """Computes a layer norm in float32, with no parameters and a fixed eps."""

    centered = True

    def weight(self, module: NormModule) -> None:
        return None

    def describe(self, module: NormModule, x: Tensor, out_dtype: torch.dtype | None) -> Formula:
        return Formula(True, module.normalized_shape, None, None, 1e-5, out_dtype or x.dtype)


class ConvNext(torch_nn.PermutedLayerNorm):
    """Permutes its input only if its `data_format` is "channels_first"."""

    def sample_shape(self, module: Any) -> tuple[int, ...]:
        if module.data_format == "channels_first":
            return super().sample_shape(module)
        return tuple(module.normalized_shape)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
        if module.data_format == "channels_first":
            return super().normalize(module, x, out_dtype)
        return self.over_last(module, x, out_dtype)

    def is_described(self, module: Any) -> bool:
        return bool(module.data_format != "channels_first")


# One original for each body of `forward`, by its model and class, with the most copied ones first.
_BY_MODEL: dict[tuple[str, str], type[Replacement]] = {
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
    ("llama4", "Llama4TextL2Norm"): Weightless,  # the same class in older versions
    ("olmo", "OlmoLayerNorm"): Olmo,
    ("deberta", "DebertaLayerNorm"): Deberta,
    ("esmc", "EsmcLayerNorm"): Float32LayerNorm,
    ("esmfold2", "EsmFold2LayerNorm"): Float32LayerNorm,
    ("muse_spark", "MuseSparkTextCenteredRMSNorm"): Gemma,
    ("qwen3_next", "Qwen3NextRMSNormGated"): gated_norms.Gated,
    ("kimi_linear", "KimiLinearRMSNormGated"): gated_norms.Gated,
    ("mamba2", "Mamba2RMSNormGated"): gated_norms.Mamba,
    ("mamba2", "MambaRMSNormGated"): gated_norms.Mamba,  # the same class in older versions
    ("zamba2", "Zamba2RMSNormGated"): gated_norms.Mamba,
    ("falcon_h1", "FalconH1RMSNormGated"): gated_norms.FalconH1,
    ("bit", "BitGroupNormActivation"): Bit,
    ("chameleon", "ChameleonLayerNorm"): Chameleon,
    ("cpmant", "CpmAntLayerNorm"): Llama,
    ("dory", "DoryL2Norm"): Dory,
    ("emu3", "Emu3VQVAEGroupNorm"): Emu3,
    ("ergo", "ErgoRMSNorm"): RMSNorm,
    ("gradium_phonon_tts", "GradiumPhononTTSTimestepNorm"): WithoutCasts,
    ("imagegpt", "ImageGPTLayerNorm"): WithoutCasts,
    ("muse_spark", "MuseSparkTextInputScaledRMSNorm"): MuseSparkInputScaled,
    ("nemotron", "NemotronLayerNorm1P"): Nemotron,
    ("pocket_tts", "PocketTTSFlowLayerNorm"): PocketTTS,
    ("poolformer", "PoolFormerGroupNorm"): torch_nn.GroupNorm,
    ("squeezebert", "SqueezeBertLayerNorm"): SqueezeBert,
    ("videoprism", "VideoPrismLayerNorm"): VideoPrism,
    ("vitdet", "VitDetLayerNorm"): VitDet,
    ("bitnet", "BitNetRMSNorm"): Llama,  # for a process in which Liger has replaced Llama's class
}
_ORIGINALS = {
    f"transformers.models.{model}.modeling_{model}.{name}": replacement
    for (model, name), replacement in _BY_MODEL.items()
} | {"transformers.models.esm.modeling_esmfold.EsmFoldLayerNorm": EsmFold}


def find(cls: type[torch.nn.Module]) -> type[Replacement] | None:
    return bytecode.find(cls, _ORIGINALS)
