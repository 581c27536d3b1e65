"""`load`, which gives back a prepared model from any folder that describes its rounding."""

import os
from pathlib import Path

import torch
from torch import nn

from torch_ops._core import checks
from torch_ops.qat import arguments, preparing
from torch_ops.qat.exporting import restating
from torch_ops.qat.loading import adapters, building, files, restoring, scales
from torch_ops.qat.modules import wrappers
from torch_ops.qat.records import Record

_CHANGED = (
    "are stored without scales that reproduce them, so rounding them again changes some values."
)
_MADE_DYNAMIC = (
    "have a static scale for their inputs, which now get a dynamic one for each token. The weights "
    "are the same, but the outputs differ a little."
)


def _checked_path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        checks.reject_type("qat.load", "folder", "a path", folder)
    path, configs = Path(folder).absolute(), (files.CONFIG, files.ADAPTER_CONFIG)
    if not path.is_dir():
        files.refuse(path, "is no folder. For a model on the hub, pass `snapshot_download(name)`")
    if not any((path / name).exists() for name in configs):
        files.refuse(path, f"is no checkpoint: it has no {' and no '.join(configs)}")
    return path


def _load_adapter(folder: Path, record: Record, base: nn.Module | None) -> nn.Module:
    adapter = adapters.read(folder)
    model = adapters.base_of(adapter, record) if base is None else base
    chosen = restoring.choices(folder, model, record.weights)
    adapters.check(adapter, model)
    with torch.no_grad():
        preparing.install(model, chosen)
        restoring.restore(model, record.weights, prefers_rule=False)
    return adapters.attach(adapter, model)


@torch.no_grad()
def _load_model(
    folder: Path, record: Record | None, given: nn.Module | None
) -> tuple[nn.Module, list[str]]:
    """Also returns what the user must be told."""
    model, matrices, fill = building.build(folder, given)
    packed = scales.entries_for(model, matrices)
    if record is None:
        entries = restoring.trainable(model, packed)
    else:  # The weights of an export are offered the scales that they are packed with.
        entries = record.weights | {
            key: entry._replace(fixed=restating.as_trained(entry.recipe, packed[key].fixed))
            for key, entry in record.weights.items()
            if key in packed
        }
    if not entries:
        files.refuse(folder, "has no packed weight that torch_ops can round")
    chosen = restoring.choices(folder, model, entries)
    fill()
    preparing.install(model, chosen)
    is_export = record is not None and record.is_export
    checked = restoring.restore(model, entries, prefers_rule=is_export)
    rounded = [key for key in entries if key not in checked] if is_export or record is None else []
    findings = {
        _CHANGED: [key for key in rounded if not restoring.rounds_to_itself(model, key)],
        _MADE_DYNAMIC: [name for name, matrix in matrices.items() if matrix.had_static_inputs],
    }
    return model, [
        f"{keys[0]} and {len(keys) - 1} more {finding}"
        for finding, keys in findings.items()
        if keys
    ]


def load(folder: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Loads a checkpoint as a prepared model, which computes what was saved and can train on.

    A packed checkpoint gives a model that starts at exactly its weights. Where the recipe's rule
    would move those, as it does after another tool, the weights keep the checkpoint's scales.

    Args:
        folder: What `save_pretrained` or a trainer wrote of a prepared model or of its adapter, an
            export, or another tool's checkpoint in the format of compressed-tensors.
        model: A stock model to load into, if transformers or diffusers cannot build it from the
            folder. For an adapter, it is the base model with its weights.

    Returns:
        The model, or for an adapter a `PeftModel`. One that is built here is on the CPU, and in
        evaluation mode.

    Example:
        >>> import tempfile, torch
        >>> from torch_ops import qat
        >>> trained, x = qat.prepare(torch.nn.Linear(64, 8), "w4a16"), torch.randn(2, 64)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     qat.export(trained, folder)
        ...     loaded = qat.load(folder, torch.nn.Linear(64, 8))
        >>> torch.equal(loaded(x), trained(x))
        True
    """
    path = _checked_path(folder)
    if model is not None:
        if not isinstance(model, nn.Module):
            checks.reject_type("qat.load", "model", "a torch.nn.Module or None", model)
        if any(map(wrappers.is_from_peft, model.modules())) or wrappers.wrapped_by(model):
            arguments.refuse("load", "", "it is wrapped or has adapters: pass the stock model")
        preparing.check_unquantized(model, "load")
    record, is_adapter = files.record_in(path), (path / files.ADAPTER_CONFIG).exists()
    if record is not None and is_adapter:
        return _load_adapter(path, record, model)
    if record is None and (is_adapter or not files.quantization_in(path)):
        advice = "load it with its own library, and call qat.prepare"
        files.refuse(path, f"records no recipe, and is not quantized: {advice}")
    loaded, notes = _load_model(path, record, model)
    for note in notes:
        arguments.warn("load", note)
    return loaded
