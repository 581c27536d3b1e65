"""The MXFP4 files of gpt-oss. Its experts are one tensor, which compressed-tensors cannot hold."""

from collections.abc import Collection
from typing import Any

import torch

from torch_ops._core.passes import Tensors
from torch_ops.qat.formats.base import Format, Matrix, Options
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import MX

_LEFT_OUT = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


def holds(recipe: Recipe, model: torch.nn.Module, keys: Collection[str]) -> bool:
    """Its readers take all the experts to be quantized, and nothing else."""
    experts = {name for name, m in model.named_modules() if type(m).__name__ == "GptOssExperts"}
    return (
        isinstance(recipe.weights, MX)
        and recipe.weights.format == "e2m1"
        and recipe.activations is None
        and {key.rpartition(".")[0] for key in keys} == experts
    )


class GptOss(Format):
    stacks_experts = True

    def write(self, name: str, matrix: Matrix) -> Tensors:
        return {
            f"{name}_blocks": matrix.parts["codes"].unflatten(-1, (-1, 16)),
            f"{name}_scales": matrix.parts["scales"].view(torch.uint8),
        }

    def read(self, name: str, tensors: Tensors) -> Tensors:
        scales = tensors[f"{name}_scales"].view(torch.float8_e8m0fnu)
        return {"codes": tensors[f"{name}_blocks"].flatten(-2), "scales": scales}

    def config(self, options: Options) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": _LEFT_OUT, "dequantize": True}
