"""The MXFP4 files of gpt-oss. Its experts are one tensor, which compressed-tensors cannot hold."""

from typing import Any

import torch

from torch_ops._core.passes import Tensors
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.trained import Layer
from torch_ops.schemes import MX

_LEFT_OUT = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def _is_experts(module: object) -> bool:
    return type(module).__name__ == "GptOssExperts"


def holds(model: torch.nn.Module, layers: list[Layer], recipe: Recipe) -> bool:
    """Its readers take all the experts to be quantized, and nothing else."""
    return (
        isinstance(recipe.weights, MX)
        and recipe.weights.format == "e2m1"
        and recipe.activations is None
        and {layer.module for layer in layers} == set(filter(_is_experts, model.modules()))
    )


def advice(layer: Layer) -> str:
    own_format = ". For gpt-oss's own format, prepare with 'mxfp4a16' and ignore=['self_attn']"
    return own_format if _is_experts(layer.module) else ""


def config() -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": list(_LEFT_OUT)}


def tensors_of(key: str, found: Tensors) -> Tensors:
    """From the results of `quantize` for the weight `key`."""
    return {
        f"{key}_blocks": found["codes"].unflatten(-1, (-1, 16)).cpu(),
        f"{key}_scales": found["scales"].view(torch.uint8).cpu(),
    }
