"""The norms of transformers."""

from typing import Any

import torch
from torch import Tensor

from torch_ops.integrations import copies
from torch_ops.integrations.formula import Formula, Objection
from torch_ops.integrations.libraries import torch_nn
from torch_ops.integrations.libraries.handwritten_norms import (
    T5,
    Centered,
    Float32LayerNorm,
    Gemma,
    Llama,
    RMSNorm,
    Weightless,
)


class Gemma3n(RMSNorm):
    def weight(self, module: Any) -> Any:
        return module.weight if module.with_scale else None


class Qwen4(Gemma):
    def objection(self, module: Any) -> Objection | None:
        if module.group_size is not None:
            return Objection("there is no kernel for a norm in groups")
        return super().objection(module)

    def normalize(self, module: Any, x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
        return super().normalize(module, x, out_dtype) if module.group_size is None else None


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
}
_ORIGINALS = {
    f"transformers.models.{model}.modeling_{model}.{name}": formula
    for (model, name), formula in _BY_MODEL.items()
}


def find(kind: type[torch.nn.Module]) -> type[Formula] | None:
    return copies.find(kind, _ORIGINALS)
