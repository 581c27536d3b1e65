"""The fp8 format of DeepSeek-V3. It is the one in which transformers can read experts in tiles."""

from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

from torch_ops.qat.formats.base import Format, Layer, Matrix, Options, Target
from torch_ops.qat.modules import wrappers
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import NAMED, Recipe
from torch_ops.schemes import Float8

_CONVENTIONS = get_args(get_type_hints(Float8)["convention"])
_TILES = [Float8(block=(128, 128), convention=convention) for convention in _CONVENTIONS]
_GROUPS = [Float8(group_size=128, convention=convention) for convention in _CONVENTIONS]


class Fp8Tiles(Format):
    method, suffixes = "fp8", ("_scale_inv", "")

    @staticmethod
    def holds(recipe: Recipe) -> bool:
        # Its readers take only tiles of 128 by 128, beside activations in groups of 128.
        return recipe.weights in _TILES and recipe.activations in _GROUPS

    @staticmethod
    def suits(target: Target) -> bool:
        has_experts = any(len(shape) == 3 for shape in target.shapes.values())
        return has_experts and wrappers.is_pretrained(target.model)

    def objection(self, matrix: Matrix) -> str | None:
        return "they do not fill whole tiles" if any(size % 128 for size in matrix.shape) else None

    def write(self, name: str, matrix: Matrix) -> Tensors:
        # Despite its name, this is what the codes are multiplied by.
        return {name: matrix.parts["codes"], f"{name}_scale_inv": matrix.parts["scales"].float()}

    def read(self, name: str, tensors: Tensors, recipe: Recipe) -> Tensors:
        return {"codes": tensors[name], "scales": tensors[f"{name}_scale_inv"]}

    def recipe_in(self, config: Mapping[str, Any], layer: Layer) -> Recipe:
        if config.get("weight_block_size") != [128, 128]:
            raise ValueError("fp8 weights that are not in tiles of 128 by 128")
        if config.get("activation_scheme", "dynamic") != "dynamic":
            raise ValueError("activations with static scales")
        return NAMED["fp8-block"]

    def config(self, options: Options) -> dict[str, object]:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": options.unpacked,
            "dequantize": True,
        }
