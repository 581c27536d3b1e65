"""`export_gguf`, which writes a prepared language model as a GGUF file for llama.cpp.

docs/architecture.md lists the steps, and the file of this package that takes each.
"""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from torch_ops.qat import arguments
from torch_ops.qat.exporting import folder, processes, skeleton
from torch_ops.qat.exporting.snapshot import Snapshot
from torch_ops.qat.gguf_export import architectures, layout, matching, reading, writing
from torch_ops.qat.gguf_export.architectures import OP


def _refuse_file(path: Path, obstacle: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.{OP}: file {path} {obstacle}: choose another")


def _identity(path: Path) -> tuple[int, ...] | None:
    """Returns numbers that change when a file does, or None if there is no such file."""
    status = path.stat() if path.exists() else None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _check_replaceable(path: Path, like: Path) -> None:
    if path.exists() and path.samefile(like):
        _refuse_file(path, "is the same file as like")
    if path.is_dir():
        _refuse_file(path, "is a folder")
    with contextlib.suppress(reading.Unreadable):
        if not path.exists() or reading.File(path).is_an_export():
            return
    _refuse_file(path, "exists, and is not as this function wrote it")


@contextlib.contextmanager
def _replacing(path: Path, like: Path) -> Iterator[tuple[Path, reading.File]]:
    """Yields where to write the file that then takes the place of `path`, and `like` opened."""
    try:
        template = reading.File(like)
    except reading.Unreadable as problem:
        matching.refuse_like(like, str(problem))
    matching.check_complete(template)
    before, check = _identity(path), functools.partial(_check_replaceable, path, like)
    with folder.staging_in(
        path.parent, check, lambda *_: _refuse_file(path, "lies inside a file")
    ) as new:
        yield new / path.name, template
        folder.flush(new / path.name)
        if _identity(path) != before:  # Another program has written there in the meantime.
            check()
        os.replace(new / path.name, path)
        folder.flush(path.parent)


def _save(snapshot: Snapshot, path: Path, like: reading.File, tokenizer: object) -> list[str]:
    """Checks the model against `like`, writes it, and returns what the user must be told."""
    architecture = architectures.of(snapshot.model)
    config = snapshot.model.config.get_text_config()
    for key in skeleton.differences(snapshot):
        architectures.refuse(key, "it is not as the model's config describes it")
    matching.check_settings(like, architecture, config)
    planned = layout.plan(snapshot, architecture, len(like.get(matching.TOKENS)))
    matching.check_tensors(like, planned)
    writing.save(path, like, planned, matching.rope_tensors(like, config))
    window = architectures.ignored_window(architecture, config)
    return [*planned.notes, *filter(None, (window, matching.differing_tokens(like, tokenizer)))]


def export_gguf(
    model: object, file: str | os.PathLike[str], *, like: str | os.PathLike[str]
) -> None:
    """Writes the codes that `model` has trained with, as a GGUF file for llama.cpp.

    Nothing is rounded again, and weights that did not train rounded keep their values. The file is
    read back and compared with the model before it is put in place. The model is unchanged. If it
    is sharded, every process must call this, and the first one writes.

    Args:
        model: A prepared language model of transformers, or a `Trainer` or a pipeline that holds
            one. Its active adapters are merged.
        file: The path to write. An earlier result of this function is replaced, and any other
            file is refused.
        like: A GGUF file of the model before training, in any quantization. The new file gets its
            metadata, its tokenizer and its chat template, but none of its weights.

    Example:
        >>> from torch_ops import qat
        >>> def finish(trainer):
        ...     qat.export_gguf(trainer, "tuned-Q4_0.gguf", like="original-F16.gguf")
    """
    root = arguments.prepared_model_in(OP, model)
    path, original = arguments.path_in(OP, "file", file), arguments.path_in(OP, "like", like)
    arguments.check_readable(OP, root)
    if importlib.util.find_spec("gguf") is None:
        raise ImportError(f"torch_ops.qat.{OP} needs the gguf package: pip install gguf")
    tokenizer = vars(model).get("processing_class", vars(model).get("tokenizer"))
    notes = processes.write_in_first(
        OP,
        root,
        _replacing(path, original),
        lambda snapshot, opened: _save(snapshot, *opened, tokenizer),
    )
    for note in filter(None, (arguments.switched_off(root), *notes)):
        arguments.warn(OP, note)
