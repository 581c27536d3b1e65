"""Works out all that a checkpoint holds: its tensors, its config, and what to tell the user."""

import collections
import dataclasses
from typing import NamedTuple

from torch_ops.qat import formats
from torch_ops.qat.exporting import (
    conversion,
    layer_names,
    packing,
    proof,
    readers,
    restating,
    servers,
    source,
    split_experts,
)
from torch_ops.qat.exporting.conversion import Group, Loader
from torch_ops.qat.exporting.packing import PackedGroup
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


def note(reason: str, keys: list[str], how: str) -> str:
    """Words a warning about weights that are not stored as codes alone."""
    more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return f"the rounded values of {keys[0]}{more} are stored {how}, because {reason}."


def _notes_on_packing(
    snapshot: Snapshot, reasons: dict[str, str], doubled: list[str], weight_only: list[str]
) -> list[str]:
    by_reason = collections.defaultdict(list)
    for key in snapshot.weights:
        if key in reasons:
            by_reason[reasons[key]].append(key)
    notes = [note(why, keys, "unpacked") for why, keys in by_reason.items()]
    if doubled:
        why = "transformers cannot decode them exactly"
        notes.append(note(why, doubled, "both packed and unpacked"))
    if keys := [key for key in weight_only if key not in reasons]:
        why = "vLLM has no kernel for their recipe and shape"
        notes.append(note(why, keys, "for inputs that are not rounded"))
    return notes


def build(whole: Snapshot) -> Checkpoint:
    model, tied = whole.model, _tied_keys(whole)
    state = {key: tensor for key, tensor in whole.tensors.items() if key not in tied}
    snapshot = dataclasses.replace(whole, tensors=state)
    shapes = {key: weight.shape for key, weight in snapshot.weights.items()}
    format = formats.format_for(snapshot.recipes, formats.Target(model, shapes))
    stock_groups = conversion.groups_of(model, state)
    for group in stock_groups:
        if not group.shapes:
            proof.fail(group.keys[0], "has no place in the files")
    loader = Loader(model, state) if wrappers.is_pretrained(model) else None
    split, restated = split_experts.Split(set(), set()), restating.Restated(snapshot, {}, [])
    if loader and not format.stacks_experts:
        split = split_experts.choose(snapshot, format)
    if loader and isinstance(format, formats.CompressedTensors):
        restated = restating.for_servers(snapshot, split.for_all)
        snapshot = restated.snapshot

    def groups_with(cut: set[str]) -> list[Group]:
        return [
            split_experts.group_for(snapshot, key) if (key := group.keys[0]) in cut else group
            for group in stock_groups
        ]

    loading = readers.choose(snapshot, format, loader) if loader else readers.Loading(False)
    if loading is not None:
        cut = split.for_all | split.for_servers
        nameless = servers.nameless_weights(snapshot) if loader else {}
        rules = restated.unpackable | nameless, format, loader
        packed, reasons = packing.pack(snapshot, groups_with(cut), cut, *rules)
    else:
        why = "transformers cannot load any quantized checkpoint of this model right"
        packed, reasons = {}, dict.fromkeys(snapshot.weights, why)
    packed_keys = snapshot.weights.keys() - reasons.keys()
    # If nothing is packed, the checkpoint is a stock one.
    split = split_experts.Split(split.for_all if packed else set(), split.for_servers & packed_keys)
    groups = groups_with(split.for_all | split.for_servers)
    plain = [group for group in groups if packed_keys.isdisjoint(group.keys)]
    packed_groups = [
        PackedGroup(
            group, {n: packed[n] for n in (group.keys if format.stacks_experts else group.shapes)}
        )
        for group in groups
        if not packed_keys.isdisjoint(group.keys)
    ]

    views = Views(snapshot, format, loader, plain, split)
    views.add_packed(packed_groups, bool(loading and loading.dequantize))
    views.add_plain()
    notes = _notes_on_packing(snapshot, reasons, views.doubled, restated.weight_only)
    notes += servers.notes_on(model) if loader else []
    carried = source.unloaded_tensors(model, whole.tensors, notes) if loader else {}
    views.add_carried(carried)

    config = None
    if packed and loading:
        unpacked = layer_names.unpacked(snapshot, plain, packed_keys)
        unpacked |= layer_names.layers_in({name: t.shape for name, t in carried.items()})
        notes += [loading.note] if loading.note else []
        options = formats.Options(
            layer_names.packed(snapshot, packed_groups, views.first),
            layer_names.not_linear(snapshot, packed_groups),
            views.stacked_recipes,
            sorted(unpacked),
            loading.dequantize,
            views.experts,
            views.has_plain_experts,
        )
        config = format.config(options)
    return Checkpoint(views.servers, views.transformers, format, config, notes)
