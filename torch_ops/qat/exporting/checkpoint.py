"""Works out all that a checkpoint holds: its tensors, its config, and what to tell the user."""

import collections
import dataclasses
import re
from typing import NamedTuple

import torch

from torch_ops.qat import formats
from torch_ops.qat.exporting import conversion, packing, proof, readers, source, split_experts
from torch_ops.qat.exporting.conversion import Group, Loader
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.exporting.views import View, Views
from torch_ops.qat.modules import ties, wrappers


class Checkpoint(NamedTuple):
    for_servers: View
    for_transformers: View
    format: formats.Format
    config: dict[str, object] | None  # the `quantization_config`, unless nothing is packed
    notes: list[str]  # what the user must be told


def _tied_keys(snapshot: Snapshot) -> set[str]:
    """Returns the keys that a reader ties to others, and so need not be stored."""
    tensors = snapshot.tensors

    def is_tied(target: str, source: str) -> bool:
        if target not in tensors or source not in tensors:
            return True
        first, second = tensors[target], tensors[source]
        is_rounded = target in snapshot.weights or source in snapshot.weights
        return first is second or (not is_rounded and first.equal(second.to(first.device)))

    tied = ties.settle(snapshot.model, is_tied)
    return {key for key, source in tied.items() if source in tensors and source != key}


def _layers_in(shapes: dict[str, torch.Size]) -> set[str]:
    """Names the modules that a reader could take for linear layers, such as a router."""
    layers = set()
    for name, shape in shapes.items():
        if name.endswith(".weight") and len(shape) == 2:
            layers.add(name.removesuffix(".weight"))
        # vLLM asks for experts under these names, whatever the files call them.
        if path := re.match(r".*\.experts\.", name):
            layers.update(f"{path.group()}0.{side}_proj" for side in ("gate", "up", "down"))
    return layers


def _unpacked_layers(snapshot: Snapshot, plain: list[Group], packed_keys: set[str]) -> set[str]:
    """Names the layers that are not packed, both as the model and as its files do."""
    modules = dict(snapshot.model.named_modules(remove_duplicate=False))
    layers = {
        name
        for name, module in modules.items()
        if isinstance(module, torch.nn.Linear) and f"{name}.weight".lstrip(".") not in packed_keys
    }
    # A user may load only the base model of a checkpoint.
    prefix = f"{getattr(snapshot.model, 'base_model_prefix', '')}."
    layers |= {name.removeprefix(prefix) for name in layers}
    for group in plain:
        owner = modules.get(group.keys[0].rpartition(".")[0])
        own = {key: snapshot.tensors[key].shape for key in group.keys if not key.endswith("bias")}
        if not isinstance(owner, torch.nn.Embedding) and any(len(s) > 1 for s in own.values()):
            layers |= _layers_in(own | group.shapes)
    return layers - {key.removesuffix(".weight") for key in packed_keys}


def note(reason: str, keys: list[str], how: str) -> str:
    """Words a warning about weights that are not stored as codes alone."""
    more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"the rounded values of {keys[0]}{more} are stored {how}, because {reason}."


def _notes_on_packing(snapshot: Snapshot, reasons: dict[str, str], doubled: list[str]) -> list[str]:
    by_reason = collections.defaultdict(list)
    for key in snapshot.weights:
        if key in reasons:
            by_reason[reasons[key]].append(key)
    notes = [note(why, keys, "unpacked") for why, keys in by_reason.items()]
    if doubled:
        why = "transformers cannot decode them exactly"
        notes.append(note(why, doubled, "both packed and unpacked"))
    return notes


def build(whole: Snapshot) -> Checkpoint:
    model, tied = whole.model, _tied_keys(whole)
    state = {key: tensor for key, tensor in whole.tensors.items() if key not in tied}
    snapshot = dataclasses.replace(whole, tensors=state)
    shapes = {key: weight.shape for key, weight in snapshot.weights.items()}
    format = formats.format_for(snapshot.recipe, formats.Target(model, shapes))
    groups = conversion.groups_of(model, state)
    for group in groups:
        if not group.shapes:
            proof.fail(group.keys[0], "has no place in the files")

    loader = Loader(model, state) if wrappers.is_pretrained(model) else None
    loading = readers.choose(snapshot, format, loader) if loader else readers.Loading(False)
    if loading is not None:
        packed, reasons = packing.pack(snapshot, groups, format, loader)
    else:
        why = "transformers cannot load any quantized checkpoint of this model right"
        packed, reasons = {}, dict.fromkeys(snapshot.weights, why)
    packed_keys = snapshot.weights.keys() - reasons.keys()
    plain = [group for group in groups if packed_keys.isdisjoint(group.keys)]
    split = split_experts.modules_in(model) if packed and format.splits_experts else {}

    views = Views(snapshot, format, loader, plain)
    for group in groups:
        if not packed_keys.isdisjoint(group.keys):
            names = group.keys if format.stacks_experts else group.shapes
            views.add_packed(group, {name: packed[name] for name in names})
    views.add_plain(split.keys())
    notes = _notes_on_packing(snapshot, reasons, views.doubled)
    carried = source.unloaded_tensors(model, whole.tensors, notes) if loader else {}
    views.add_carried(carried)

    config = None
    if packed and loading:
        unpacked = _unpacked_layers(snapshot, plain, packed_keys)
        unpacked |= _layers_in({name: tensor.shape for name, tensor in carried.items()})
        unpacked |= split_experts.layer_names(split)
        notes += [loading.note] if loading.note else []
        options = formats.Options(sorted(unpacked), loading.dequantize, views.has_plain_experts)
        config = format.config(options)
    return Checkpoint(views.servers, views.transformers, format, config, notes)
