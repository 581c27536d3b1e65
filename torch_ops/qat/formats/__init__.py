"""The formats that `export` writes. Each has a file of its own, with a subclass of `Format`."""

from collections.abc import Collection

from torch_ops.qat.formats.base import Format, Layer, Matrix, Options, Target
from torch_ops.qat.formats.compressed_tensors import CompressedTensors
from torch_ops.qat.formats.fp8_tiles import Fp8Tiles
from torch_ops.qat.formats.gpt_oss import GptOss
from torch_ops.qat.recipes import NAMED, Recipe

__all__ = ["Format", "Layer", "Matrix", "Options", "Target", "check_recipe", "format_for"]

# The first that holds a model is used, so the special formats come before the general one.
FORMATS: list[type[Format]] = [GptOss, Fp8Tiles, CompressedTensors]


def check_recipe(recipe: Recipe) -> None:
    """Refuses a recipe that no format holds, whose model can therefore only be baked."""
    if any(format.holds(recipe) for format in FORMATS):
        return
    missing = str(recipe.weights)
    if any(format.holds(Recipe(recipe.weights)) for format in FORMATS):
        missing = f"{recipe.activations} beside {missing}"
    is_gguf = recipe.weights == NAMED["q4_0"].weights
    bake = "qat.bake the model and save it, or train with a named recipe"
    raise ValueError(
        f"torch_ops.qat.export: compressed-tensors cannot hold {missing}: "
        f"{'use qat.export_gguf' if is_gguf else bake}"
    )


def format_for(recipes: Collection[Recipe], target: Target) -> Format:
    return next(each for each in FORMATS if all(map(each.holds, recipes)) and each.suits(target))()
