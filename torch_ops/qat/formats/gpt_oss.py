"""The MXFP4 files of gpt-oss. Its experts are one tensor, which compressed-tensors cannot hold."""

from collections.abc import Mapping
from typing import Any

import torch

from torch_ops.qat.formats.base import Format, Layer, Matrix, Options, Target
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import NAMED, Recipe

_LEFT_OUT = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]


class GptOss(Format):
    method, suffixes = "mxfp4", ("_blocks", "_scales")
    stacks_experts = True

    @staticmethod
    def holds(recipe: Recipe) -> bool:
        storage = recipe.weights._storage()
        is_mxfp4 = storage is not None and (storage.element, storage.scales) == ("e2m1", "e8m0")
        return is_mxfp4 and recipe.activations is None

    @staticmethod
    def suits(target: Target) -> bool:
        # Its readers expect all the experts to be quantized, and nothing else.
        modules = target.model.named_modules()
        experts = {name for name, module in modules if type(module).__name__ == "GptOssExperts"}
        return {key.rpartition(".")[0] for key in target.shapes} == experts

    def write(self, name: str, matrix: Matrix) -> Tensors:
        return {
            f"{name}_blocks": matrix.parts["codes"].unflatten(-1, (-1, 16)),
            f"{name}_scales": matrix.parts["scales"].view(torch.uint8),
        }

    def read(self, name: str, tensors: Tensors, recipe: Recipe) -> Tensors:
        scales = tensors[f"{name}_scales"].view(torch.float8_e8m0fnu)
        return {"codes": tensors[f"{name}_blocks"].flatten(-2), "scales": scales}

    def recipe_in(self, config: Mapping[str, Any], layer: Layer) -> Recipe:
        return NAMED["mxfp4a16"]

    def config(self, options: Options) -> dict[str, object]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": _LEFT_OUT, "dequantize": True}
