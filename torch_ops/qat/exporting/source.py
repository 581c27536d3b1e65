"""Finds the tensors of a model's source checkpoint that transformers did not load.

A server may need them, as it does a draft head for speculative decoding.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from torch_ops.qat.exporting import conversion
from torch_ops.qat.quantizers import Tensors

_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Matches what a quantized source stores for a weight, and captures the name of the layer.
_QUANTIZED_PART = re.compile(
    r"(.*)\.(?:(?:weight|input|[kv])_(?:packed|shape|zero_point|g_idx|(?:global_)?scale(?:_inv)?)"
    r"|\w*_(?:blocks|scales)|activation_scale|(?:input|inner)_(?:amax|importance))"
)
# Matches a tensor of an expert that llm-compressor has cut into linear layers.
_OF_AN_EXPERT = re.compile(r"(.*)\.\d+\.(?:gate|up|down)_proj\.\w+")


def _find(model: Any, file: str) -> Path | None:
    """Looks for a file in the model's folder or in the hub's cache, and never goes online."""
    from transformers.utils import cached_file

    revision = getattr(model.config, "_commit_hash", None)
    try:
        found = cached_file(model.name_or_path, file, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return None
    return None if found is None else Path(found)


def _files(model: Module) -> list[Path]:
    """Lists the source's files of weights."""
    entry = next(filter(None, (_find(model, name) for name in _ENTRIES)), None)
    if entry is None or entry.suffix != ".json":
        return [entry] if entry else []
    shards = sorted({*json.loads(entry.read_bytes())["weight_map"].values()})
    return [*filter(None, (_find(model, shard) for shard in shards))]


def _mapped(file: Path) -> Tensors:
    """Returns the tensors of a file. Their values are read only once they are used."""
    from safetensors.torch import load_file

    is_pickle = file.suffix == ".bin"
    found: Tensors = torch.load(file, "cpu", weights_only=True) if is_pickle else load_file(file)
    return found


def _count_layers(config: dict[str, object]) -> object:
    text = config.get("text_config")
    return (text if isinstance(text, dict) and text else config).get("num_hidden_layers")


def unloaded_tensors(model: Any, state: Tensors, notes: list[str]) -> Tensors:
    """Returns those tensors under their names in the source, and adds any warnings to `notes`.

    `state` is the model's whole state_dict.
    """
    # Transformers sets this attribute as it loads a checkpoint, except under ZeRO-3.
    was_loaded = hasattr(model, "_weight_conversions")
    files, config = (
        (_files(model), _find(model, "config.json")) if model.name_or_path else ([], None)
    )
    if not files or config is None:
        if was_loaded and model.name_or_path:
            notes.append(
                f"the source checkpoint {model.name_or_path} is not at hand, so tensors of it that "
                "transformers did not load, such as a draft head, are not carried over."
            )
        return {}
    loader = conversion.Loader(model, state)
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers() if name not in state}
    # If the user loaded fewer layers than the source has, the others are not wanted.
    was_cut = _count_layers(json.loads(config.read_bytes())) not in (
        None,
        _count_layers(model.config.to_dict()),
    )

    owners = {key.rpartition(".")[0] for key in state}

    def is_in_the_model(path: str) -> bool:
        return path in owners or loader.loads(f"{path}.weight")

    def is_wanted(name: str) -> bool:
        is_cut_off = was_cut and re.search(r"\.\d+\.", name)
        return name.rpartition(".")[2] not in computed and not is_cut_off

    found: Tensors = {}
    is_related = False
    for file in files:
        for name, tensor in _mapped(file).items():
            expert = _OF_AN_EXPERT.fullmatch(name)
            if loader.loads(name) or (expert and loader.loads(f"{expert[1]}.down_proj")):
                is_related = True
            elif is_wanted(name):
                found[name] = tensor
    # The codes and scales of a quantized source mean nothing under the export's config.
    quantized = {match[1] for match in map(_QUANTIZED_PART.fullmatch, found) if match}
    if lost := sorted(path for path in quantized if not is_in_the_model(path)):
        notes.append(
            f"{lost[0]} and {len(lost) - 1} more layers of the source checkpoint, which "
            "transformers did not load, are not carried over, because they are quantized there."
        )
    found = {
        name: tensor.clone()
        for name, tensor in found.items()
        if not _QUANTIZED_PART.fullmatch(name) and name.rpartition(".")[0] not in quantized
    }
    return found if is_related else {}
