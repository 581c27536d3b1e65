"""Cuts weights that a model's files do not hold as linear layers into such layers.

Compressed-tensors can pack nothing else. Stacked experts become a few layers for each expert, and
the weight of a `Conv1D` is turned round.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.qat.exporting.conversion import Group, Rows
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.formats import Format
from torch_ops.qat.quantizers import Tensors

_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# vLLM takes these experts as linear layers, whereas transformers does not.
_FOR_SERVERS = {
    *(f"GraniteMoe{variant}Experts" for variant in ("", "Shared", "Hybrid", "SWA")),
    "Qwen3VLMoeTextExperts",
}


class Split(NamedTuple):
    """The keys of the weights that are cut."""

    for_all: set[str]  # Transformers expects these cut in any quantized checkpoint, packed or not.
    for_servers: set[str]  # These are cut only to be packed, and transformers gets their values.


def _keys_of(model: Module, classes: Collection[str]) -> set[str]:
    return {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if type(module).__name__ in classes
        for name in _LAYERS
    }


def keys_in(model: Module) -> set[str]:
    """Finds the weights that transformers replaces as it loads a compressed-tensors checkpoint."""
    return _keys_of(model, ["Llama4TextExperts"])


def keys_for_servers(model: Module) -> set[str]:
    """Finds the experts that only servers can take as linear layers."""
    return _keys_of(model, _FOR_SERVERS)


def choose(snapshot: Snapshot, format: Format) -> Split:
    model, weights = snapshot.model, snapshot.weights
    turned = {key for key in weights if type(snapshot.layer_of(key)).__name__ == "Conv1D"}
    for_servers = turned | (keys_for_servers(model) & weights.keys())
    return Split(keys_in(model) if format.splits_experts else set(), for_servers)


def _cut(key: str, stack: Tensor) -> Tensors:
    """Cuts a tensor whose first dimensions run over the experts, if any, and over the outputs."""
    path, _, name = key.rpartition(".")
    if name not in _LAYERS:
        return {key: stack}
    return {
        f"{path}.{index}.{layer}.weight": weight
        for index, expert in enumerate(stack)
        for layer, weight in zip(_LAYERS[name], expert.chunk(len(_LAYERS[name])), strict=True)
    }


def tensors_for(key: str, stack: Tensor) -> Tensors:
    """Cuts a weight of `Split.for_all`, which the model stores transposed."""
    return _cut(key, stack.mT)


def group_for(snapshot: Snapshot, key: str) -> Group:
    if key in snapshot.weights:
        layers = _cut(key, torch.empty(snapshot.weights[key].shape, device="meta"))
    else:
        layers = tensors_for(key, snapshot.tensors[key].to("meta"))
    return Group((key,), {name: t.shape for name, t in layers.items()}, is_converted=False)


def rows_for(key: str, shape: torch.Size) -> dict[str, list[Rows]]:
    """Says which rows each layer has, given the weight's shape with its inputs last."""
    numbers = torch.arange(shape[:-1].numel(), device="cpu").view(shape[:-1])
    return {name: [Rows(key, indices)] for name, indices in _cut(key, numbers).items()}
