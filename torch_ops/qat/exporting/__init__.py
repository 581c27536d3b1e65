"""`export`, which writes a prepared model as a low-bit checkpoint.

docs/architecture.md lists the steps, and the file of this package that takes each.
"""

import functools
import os
from pathlib import Path

from torch.nn import Module

from torch_ops.qat import arguments, formats, layers
from torch_ops.qat.exporting import folder as folders
from torch_ops.qat.exporting import processes, saving, snapshot

# Where a Trainer or a pipeline keeps what turns text, images and sound into the model's inputs.
_PROCESSORS = "processing_class", "tokenizer", "feature_extractor", "image_processor", "processor"


def _check_calibrated(taken: snapshot.Snapshot) -> None:
    """Refuses a model that has no running maximum at all: it has not trained, or has lost them."""
    maxima = {k: w.input_amax for k, w in taken.weights.items() if w.recipe._needs_calibration()}
    if maxima and not any(maximum > 0 for maximum in maxima.values()):
        advice = "load the state_dict that training saved, or call qat.calibrate"
        reason = f"its input's scale is not calibrated: {advice}"
        arguments.refuse("export", next(iter(maxima)), reason)


def _save(holder: object, model: Module, taken: snapshot.Snapshot, staging: Path) -> list[str]:
    """Returns what the user must be told about the result."""
    _check_calibrated(taken)
    notes = saving.save(taken, staging)
    notes += [f"{key} is left out, since it is no tensor." for key in taken.objects]
    for name in () if holder is model else _PROCESSORS:
        if (processor := vars(holder).get(name)) is not None:
            processor.save_pretrained(staging)
    return notes


def export(model: object, folder: str | os.PathLike[str]) -> None:
    """Writes the codes that `model` has trained with, as a checkpoint that servers read.

    The files are read back and compared with the model before they are put in place. The model is
    unchanged. If it is sharded, every process must call this, and the first one writes.

    Args:
        model: A prepared model, whose active adapters are merged. Given a `Trainer` or a pipeline
            of transformers, this also saves the tokenizer or the processor.
        folder: An earlier export there is replaced, and other files stay. A folder that holds any
            other model is refused.

    Example:
        >>> import os, tempfile, torch
        >>> from torch_ops import qat
        >>> model = qat.prepare(torch.nn.Sequential(torch.nn.Linear(64, 8)), "w4a16")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     qat.export(model, folder)
        ...     sorted(os.listdir(folder))
        ['config.json', 'model.safetensors', 'torch_ops_qat.json']
    """
    root = arguments.prepared_model_in("export", model)
    path = arguments.path_in("export", "folder", folder)
    arguments.check_readable("export", root)
    for recipe in {preparation.recipe for _, preparation in layers.prepared_in(root)}:
        formats.check_recipe(recipe)
    save = functools.partial(_save, model, root)
    notes = processes.write_in_first("export", root, folders.replacing(path), save)
    for note in filter(None, (arguments.switched_off(root), *notes)):
        arguments.warn("export", note)
