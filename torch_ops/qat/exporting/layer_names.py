"""Names the packed and the unpacked layers for a config, in each way that a reader may ask."""

import re
from collections.abc import Iterable, Mapping

import torch

from torch_ops.qat.exporting import servers
from torch_ops.qat.exporting.conversion import Group
from torch_ops.qat.exporting.packing import PackedGroup
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.recipes import Recipe


def layers_in(shapes: Mapping[str, torch.Size]) -> set[str]:
    """Names the modules that a reader could take for linear layers, such as a router."""
    layers = set()
    for name, shape in shapes.items():
        if name.endswith(".weight") and len(shape) == 2:
            layers.add(name.removesuffix(".weight"))
        # vLLM asks for experts under these names, whatever the files call them.
        if path := re.match(r".*\.experts\.", name):
            layers.update(f"{path.group()}0.{side}_proj" for side in ("gate", "up", "down"))
    return layers


def _with_aliases(snapshot: Snapshot, layers: set[str], is_packed: bool) -> set[str]:
    return layers.union(*(servers.aliases(snapshot.model, name, is_packed) for name in layers))


def _with_base_names(snapshot: Snapshot, layers: Iterable[str]) -> set[str]:
    """Adds the names that the layers have if a user loads only the base model of a checkpoint."""
    prefix = f"{getattr(snapshot.model, 'base_model_prefix', '')}."
    return {form for name in layers for form in (name, name.removeprefix(prefix))}


def unpacked(snapshot: Snapshot, plain: list[Group], packed_keys: set[str]) -> set[str]:
    """Names the layers that are not packed, both as the model and as its files do."""
    modules = dict(snapshot.model.named_modules(remove_duplicate=False))
    linear = (name for name, module in modules.items() if isinstance(module, torch.nn.Linear))
    left = (name for name in linear if f"{name}.weight".lstrip(".") not in packed_keys)
    layers = _with_base_names(snapshot, left)
    for group in plain:
        owner = modules.get(group.keys[0].rpartition(".")[0])
        own = {key: snapshot.tensors[key].shape for key in group.keys if not key.endswith("bias")}
        if not isinstance(owner, torch.nn.Embedding) and any(len(s) > 1 for s in own.values()):
            layers |= layers_in(own)
            layers |= _with_aliases(snapshot, layers_in(group.shapes), is_packed=False)
    return layers - {key.removesuffix(".weight") for key in packed_keys}


def _names_of(snapshot: Snapshot, group: Group) -> set[str]:
    own = layers_in({key: snapshot.tensors[key].shape for key in group.keys})
    names = _with_base_names(snapshot, own | layers_in(group.shapes))
    names |= _with_aliases(snapshot, layers_in(group.shapes), is_packed=True)
    # vLLM moves the output layer of a model with several parts into its language model.
    if any(name.rpartition(".")[2] == "lm_head" for name in names):
        names.add(r"re:(.*\.)?lm_head$")
    # One pattern stands for all experts but the first. If it spelled the word out, transformers
    # would decode the experts of every layer by this group.
    numbered = {name: re.fullmatch(r"(.*\.)experts\.[1-9]\d*\..*", name) for name in names}
    return {
        rf"re:{re.escape(match[1])}expert[s]\.\d+\." if match else name
        for name, match in numbered.items()
    }


def packed(
    snapshot: Snapshot, groups: list[PackedGroup], first: Recipe | None
) -> dict[Recipe, list[str]]:
    """Names the packed layers of each recipe, starting with the recipe `first`."""
    found: dict[Recipe, set[str]] = {} if first is None else {first: set()}
    for group, _ in groups:
        recipe = snapshot.weights[group.keys[0]].recipe
        found.setdefault(recipe, set()).update(_names_of(snapshot, group))
    return {recipe: sorted(names) for recipe, names in found.items()}


def not_linear(snapshot: Snapshot, groups: list[PackedGroup]) -> list[str]:
    """Names the packed embeddings and output layers, for which vLLM has classes of their own."""
    head = getattr(snapshot.model, "get_output_embeddings", lambda: None)()
    names: set[str] = set()
    for group, _ in groups:
        key = group.keys[0]
        if snapshot.is_embedding(key) or (head is not None and snapshot.layer_of(key) is head):
            names |= _names_of(snapshot, group)
    return sorted(names)
