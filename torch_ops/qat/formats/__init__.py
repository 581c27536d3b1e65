"""The formats that `export` writes. Each has a file of its own, with a subclass of `Format`."""

from collections.abc import Mapping

from torch import Size
from torch.nn import Module

from torch_ops.qat import wrappers
from torch_ops.qat.formats import compressed_tensors, fp8_tiles, gpt_oss
from torch_ops.qat.formats.base import Format, Matrix, Options
from torch_ops.qat.recipes import Recipe
from torch_ops.schemes import Q4_0

__all__ = ["Format", "Matrix", "Options", "check_recipe", "format_for"]


def check_recipe(recipe: Recipe) -> None:
    """Refuses a recipe that can leave through `bake` alone."""
    if missing := compressed_tensors.missing_for(recipe):
        is_gguf = recipe.weights == Q4_0()
        then = "and convert it to GGUF" if is_gguf else "or train with a named recipe"
        raise ValueError(
            f"torch_ops.qat.export: compressed-tensors cannot hold {missing}: qat.bake the model "
            f"and save it, {then}"
        )


def format_for(recipe: Recipe, model: Module, shapes: Mapping[str, Size]) -> Format:
    """Chooses the format for a model whose prepared weights have these keys and shapes."""
    if gpt_oss.holds(recipe, model, shapes):
        return gpt_oss.GptOss(recipe)
    has_experts = any(len(shape) == 3 for shape in shapes.values())
    if has_experts and fp8_tiles.holds(recipe) and wrappers.is_pretrained(model):
        return fp8_tiles.Fp8Tiles(recipe)
    return compressed_tensors.CompressedTensors(recipe)
