"""Writes the folder that a model's own library loads: the weights, and the files around them."""

import json
from pathlib import Path

from torch.nn import Parameter

from torch_ops.qat import records
from torch_ops.qat.exporting import checkpoint, folder, shards, skeleton
from torch_ops.qat.exporting.checkpoint import Checkpoint
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.exporting.views import View
from torch_ops.qat.modules import wrappers


def _write_json(path: Path, value: dict[str, object]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _described(found: Checkpoint) -> dict[str, object]:
    return {} if found.config is None else {"quantization_config": found.config}


def _write_weights(snapshot: Snapshot, found: Checkpoint, directory: Path) -> str | None:
    """Writes and checks the weights. Returns the name of transformers' index, if it has its own."""
    entries = {key: records.Entry(w.recipe, w.input_amax) for key, w in snapshot.weights.items()}
    records.write(records.Record(entries, is_export=True), directory)
    for_servers, for_transformers = shards.write(found, directory)
    shards.verify(for_servers, found.for_servers, found, snapshot.device)
    if for_transformers == for_servers:
        return None
    shards.verify(for_transformers, found.for_transformers, found, snapshot.device)
    return for_transformers.name


def _save_plain(snapshot: Snapshot, directory: Path) -> list[str]:
    found = checkpoint.build(snapshot)
    _write_json(directory / folder.CONFIG, _described(found))
    _write_weights(snapshot, found, directory)
    return found.notes


def _save_pretrained(snapshot: Snapshot, directory: Path) -> list[str]:
    notes = skeleton.fit(snapshot)
    model, found = snapshot.model, checkpoint.build(snapshot)
    vars(model.config).pop("distributed_config", None)
    if model.can_generate():  # `save_pretrained` would refuse settings that `generate` ignores.
        file = directory / "generation_config.json"
        model.generation_config.to_json_file(file, keys_to_pop=["compile_config"])
    vars(model).update(_hf_peft_config_loaded=False, can_generate=lambda: False)
    # Without weights, this writes the config and any custom code.
    model.save_pretrained(directory, state_dict={}, save_original_format=False)
    for empty in directory.glob("model*.safetensors*"):
        empty.unlink()
    config = json.loads((directory / folder.CONFIG).read_bytes())
    config |= _described(found)
    if own_index := _write_weights(snapshot, found, directory):
        config["transformers_weights"] = own_index
    _write_json(directory / folder.CONFIG, config)
    return notes + found.notes


def _save_diffusers(snapshot: Snapshot, directory: Path) -> list[str]:
    """Writes the rounded values beside the codes, because diffusers knows none of the formats."""
    notes = skeleton.fit(snapshot)
    found = checkpoint.build(snapshot)
    snapshot.model.save_config(directory)
    _write_json(directory / "quantization_config.json", found.config or {})
    _write_weights(snapshot, found, directory)
    values = View({key: snapshot.values(key) for key in snapshot.tensors})
    entry = shards.write_plain(values.tensors, "diffusion_pytorch_model", directory)
    shards.verify(entry, values, None, snapshot.device)
    has_activations = any(recipe.activations for recipe in snapshot.recipes)
    unrounded = ", and rounds no activations" if has_activations else ""
    return [
        *notes,
        *found.notes,
        f"diffusers cannot read packed weights, so it loads the rounded values unpacked from "
        f"{entry.name}{unrounded}.",
    ]


def _save_sentence_transformer(snapshot: Snapshot, directory: Path) -> list[str]:
    """Has the library write its own files, and packs the transformer at the top of the folder."""
    model = snapshot.model
    at_top = model[0].children() if getattr(model[0], "save_in_root", False) else ()
    inner = next(filter(wrappers.is_pretrained, at_top), None)
    packed = {id(tensor) for tensor in inner.parameters()} if inner else set()
    others = [key for key in snapshot.weights if id(snapshot.tensors[key]) not in packed]
    for key in others:
        path, _, name = key.rpartition(".")
        setattr(model.get_submodule(path), name, Parameter(snapshot.values(key).contiguous()))
    notes = []
    if others:
        why = "sentence-transformers has no packed form of their modules"
        notes.append(checkpoint.note(why, others, "unpacked"))
    if inner is not None:
        notes += _save_pretrained(snapshot.part(inner), directory)
        vars(inner)["save_pretrained"] = lambda *_, **__: None
    model.save(str(directory), create_model_card=False)
    return notes


def save(snapshot: Snapshot, directory: Path) -> list[str]:
    """Writes the model as its own library would, and returns what the user must be told."""
    model = snapshot.model
    if wrappers.is_pretrained(model):
        return _save_pretrained(snapshot, directory)
    if wrappers.is_a(model, "ModelMixin"):
        return _save_diffusers(snapshot, directory)
    if any(kind.__module__.startswith("sentence_transformers.") for kind in type(model).__mro__):
        return _save_sentence_transformer(snapshot, directory)
    return _save_plain(snapshot, directory)
