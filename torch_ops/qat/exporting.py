"""Writes a prepared model as a compressed-tensors checkpoint."""

import os
from typing import Any

import torch
from torch import distributed
from torch.nn import Module

from torch_ops._core import routing
from torch_ops._core.passes import Tensors
from torch_ops.qat import (
    caveats,
    checkpoint_format,
    checkpoint_gpt_oss,
    checkpoint_tensors,
    saving,
    survey,
    trained,
)


def _inner(model: Any) -> Any:
    """Without the wrappers of DDP, torch.compile and PEFT."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _inner(model.module)
    if type(model).__name__ == "OptimizedModule":
        return _inner(next(model.children()))
    return _inner(model.get_base_model()) if survey.is_a(model, "PeftModel") else model


@torch.no_grad()
def export(model: Module, folder: str | os.PathLike[str]) -> None:
    """Writes the codes that `model` has trained with, as a compressed-tensors checkpoint.

    The model is unchanged. Under FSDP2 every process must call this; the first one writes.

    Args:
        model: One that is prepared. Its active adapters are merged.
        folder: A model that is there is replaced once the new one is whole. Other files stay.
    """
    from tqdm.auto import tqdm

    trained.check_prepared("export", model)
    path = saving.checked_folder(folder)
    trained.check_no_prompt("export", model)
    model = _inner(model)
    layers = trained.layers("export", model)
    recipe, *others = {layer.recipe: None for layer in layers if layer.recipe}
    if others:
        raise ValueError(
            "torch_ops.qat.export: the parts of model have different recipes: prepare it with one"
        )
    prepared = [layer for layer in layers if layer.recipe]
    if is_gpt_oss := checkpoint_gpt_oss.holds(model, prepared, recipe):
        config, tensors_of = checkpoint_gpt_oss.config(), checkpoint_tensors.as_gpt_oss
    else:
        config, tensors_of = checkpoint_format.config_for(recipe), checkpoint_tensors.quantized
        for layer in prepared:
            checkpoint_tensors.check(model, layer, recipe)
    is_sharded = any(map(routing.is_sharded, model.parameters()))
    has_peers = distributed.is_available() and distributed.is_initialized()
    writes = not has_peers or distributed.get_rank() == 0
    if not (writes or is_sharded):
        return
    rest = checkpoint_tensors.unquantized(model, layers)
    if not is_gpt_oss:
        config["ignore"] = checkpoint_tensors.ignored(model, rest)
    quantized: Tensors = {}
    for layer in tqdm(prepared, "Quantizing", unit="layer") if writes else prepared:
        tensors = tensors_of(model, layer, recipe)
        quantized |= tensors if writes else {}
    try:
        if writes:
            caveats.warn("export", caveats.of_exporting(model, prepared, recipe, config))
            with saving.replacing(path) as new:
                saving.save(model, rest, quantized, config, new)
    finally:
        if is_sharded:
            distributed.barrier()
