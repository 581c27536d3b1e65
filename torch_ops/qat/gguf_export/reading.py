"""Reads a GGUF file through the gguf package, and tells whether `export_gguf` wrote it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The key under which an export records the `fingerprint` of its header.
MARK = "torch_ops.fingerprint"


class Unreadable(Exception):
    """The message says what is wrong with a file, and follows its path in a sentence."""


class Field(NamedTuple):
    """A value of the metadata, with the names of its type and of an array's element type."""

    value: Any
    types: tuple[str, ...]


class Info(NamedTuple):
    """What the header says of a tensor. The shape is in torch's order."""

    name: str
    type: str
    shape: tuple[int, ...]


def fingerprint(fields: dict[str, Field], infos: Iterable[Info]) -> str:
    """Returns a hash of a file's header.

    Tools such as llama-quantize copy the mark of an export into their own output. They also change
    the header, so the mark no longer matches, and their output does not pass for an export.
    """
    header = [[item for item in fields.items() if item[0] != MARK], [*infos]]
    return hashlib.sha256(json.dumps(header).encode()).hexdigest()


class File:
    """The header of a GGUF file, and its tensors, which are read only once they are used."""

    def __init__(self, path: Path) -> None:
        import gguf

        if not path.is_file():
            raise Unreadable("is not a file" if path.exists() else "does not exist")
        with path.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise Unreadable("is not a GGUF file")
        try:
            reader = gguf.GGUFReader(path)
            self.fields = {
                key: Field(field.contents(), tuple(kind.name for kind in field.types))
                for key, field in reader.fields.items()
                if not key.startswith("GGUF.")
            }
        except (ValueError, IndexError, KeyError, OverflowError) as error:
            raise Unreadable(f"is truncated or damaged ({error})") from error
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise Unreadable("is for big-endian machines")
        self.path = path
        self._tensors = {tensor.name: tensor for tensor in reader.tensors}
        self.infos = {
            name: Info(name, tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]))
            for name, tensor in self._tensors.items()
        }

    def get(self, key: str, default: object = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    def is_an_export(self) -> bool:
        return bool(self.get(MARK) == fingerprint(self.fields, self.infos.values()))

    def rows(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Decodes some rows of a tensor to float32. A stack of matrices counts as one long one."""
        import gguf

        tensor = self._tensors[name]
        data = tensor.data.reshape(-1, tensor.data.shape[-1])[rows]
        return torch.from_numpy(gguf.dequantize(data.copy(), tensor.tensor_type))
