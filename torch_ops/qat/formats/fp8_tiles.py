"""The fp8 format of DeepSeek-V3. It is the one in which transformers can read experts in tiles."""

from typing import Any

from torch_ops._core.passes import Tensors
from torch_ops.qat.formats.base import Format, Matrix, Options
from torch_ops.qat.recipes import NAMED, Recipe


def holds(recipe: Recipe) -> bool:
    """Its readers take tiles of 128 by 128, beside activations in groups of 128."""
    named = NAMED["fp8-block"]
    return (recipe.weights, recipe.activations) == (named.weights, named.activations)


class Fp8Tiles(Format):
    def objection(self, matrix: Matrix) -> str | None:
        return "they do not fill whole tiles" if any(size % 128 for size in matrix.shape) else None

    def write(self, name: str, matrix: Matrix) -> Tensors:
        # Despite its name, this is what the codes are multiplied by.
        return {name: matrix.parts["codes"], f"{name}_scale_inv": matrix.parts["scales"].float()}

    def read(self, name: str, tensors: Tensors) -> Tensors:
        return {"codes": tensors[name], "scales": tensors[f"{name}_scale_inv"]}

    def config(self, options: Options) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": options.unpacked,
            "dequantize": True,
        }
