"""Reads the files of a checkpoint, and names the file that is at fault if one cannot be read."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from torch_ops.qat import records
from torch_ops.qat.quantizers import Tensors

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


def refuse(path: Path, reason: str) -> NoReturn:
    raise ValueError(f"torch_ops.qat.load: {path} {reason}")


@contextlib.contextmanager
def reading(file: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"torch_ops.qat.load: {file} cannot be read, and may be truncated or damaged "
            f"({type(error).__name__}: {error})"
        ) from error


def json_in(file: Path) -> dict[str, Any]:
    with reading(file):
        return dict(json.loads(file.read_bytes()))


def record_in(folder: Path) -> records.Record | None:
    if not (folder / records.FILE).exists():
        return None
    with reading(folder / records.FILE):
        return records.read(folder)


def quantization_in(folder: Path) -> dict[str, Any] | None:
    """Returns the folder's `quantization_config`, which diffusers keeps out of its config."""
    config, own_file = json_in(folder / CONFIG), folder / "quantization_config.json"
    if "_class_name" in config and own_file.exists():
        return json_in(own_file)
    parts = config, config.get("text_config") or {}
    return next(filter(None, (part.get("quantization_config") for part in parts)), None)


def tensors_in(folder: Path, name: str) -> Tensors:
    """Maps the tensors of a safetensors file into memory, or those that its index lists."""
    from safetensors.torch import load_file

    entries = (folder / f"{name}{suffix}" for suffix in ("", ".index.json"))
    if (entry := next(filter(Path.exists, entries), None)) is None:
        refuse(folder, f"has no {name} and no index of such files")
    files = [entry]
    if entry.suffix == ".json":
        index = json_in(entry)
        with reading(entry):
            files = [folder / file for file in sorted({*index["weight_map"].values()})]
    found: Tensors = {}
    for file in files:
        with reading(file):
            found |= load_file(file)
    return found
