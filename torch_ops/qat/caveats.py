"""Warns wherever what `export` or `bake` gives will not compute as the model that was trained."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from torch_ops.qat import saving, survey
from torch_ops.qat.fused import SIBLINGS
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.rounding import rounding_of
from torch_ops.qat.trained import Layer
from torch_ops.schemes import NVFP4


def warn(op: str, caveats: Iterator[str]) -> None:
    for caveat in caveats:
        # Past `op` and its `no_grad`, to the user's line.
        warnings.warn(f"torch_ops.qat.{op}: {caveat}", stacklevel=4)


def _of_the_switch(layers: list[Layer]) -> Iterator[str]:
    roundings = filter(None, (rounding_of(layer.module) for layer in layers))
    if count := sum(not rounding.enabled for rounding in roundings):
        yield (
            f"{count} layers are switched off, and get rounded all the same. If they trained so, "
            "they have not adapted to that: call qat.set_enabled(model, True) before training."
        )


def of_baking(layers: list[Layer]) -> Iterator[str]:
    yield from _of_the_switch(layers)
    if any(layer.recipe and layer.recipe.activations for layer in layers):
        yield (
            "the baked model has the rounded weights, but no longer rounds its activations, so "
            "its outputs differ from the trained ones. qat.export keeps both."
        )


def of_exporting(
    model: Module, layers: list[Layer], recipe: Recipe, config: dict[str, Any]
) -> Iterator[str]:
    yield from _of_the_switch(layers)
    dtypes = {layer.forward_dtype() for layer in layers} - {torch.bfloat16}
    if dtypes and saving.loads_as_bfloat16(model, config):
        yield (
            f"transformers loads 4-bit floats only as bfloat16, so it will round this model of "
            f"{dtypes.pop()} once more. To serve exactly what you trained, train in bfloat16, or "
            'with "w4a16".'
        )
    if survey.is_a(model, "ModelMixin"):
        yield "diffusers cannot load this format. For diffusers, qat.bake the model and save that."
    has_experts = any(len(layer.weight_names()) > 1 for layer in layers)
    if has_experts and (isinstance(recipe.weights, NVFP4) or recipe._weight_spec().tile_rows):
        yield (
            "transformers 5.27 does not load these experts correctly: it drops NVFP4's global "
            "scale without a word, and fails on fp8 tiles. Serve the folder with vLLM, or read it "
            "with compressed-tensors."
        )
    quantized = {survey.plain_name(layer.name) for layer in layers}
    for name in config.get("ignore", []):
        path, _, child = name.rpartition(".")
        siblings = next((names for names in SIBLINGS if child in names), ())
        if any(f"{path}.{other}" in quantized for other in siblings):
            yield (
                f"{name} is not quantized, but a layer that vLLM fuses with it is, and vLLM will "
                "refuse that: ignore both or neither."
            )
            return
