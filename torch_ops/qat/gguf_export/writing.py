"""Writes the file through the gguf package, one tensor at a time, and reads it back to check it."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from torch_ops.qat.exporting import proof
from torch_ops.qat.gguf_export import blocks, reading
from torch_ops.qat.gguf_export.architectures import OP
from torch_ops.qat.gguf_export.layout import Entry, Layout, Source
from torch_ops.qat.gguf_export.reading import Field, File, Info
from torch_ops.qat.quantizers import Tensors

# The keys of `like` that describe how that file was stored, and not the model.
_NOT_COPIED = "split.", "quantize.", "general.alignment", reading.MARK
_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}  # The others are "MOSTLY_" + type.
_ELEMENTS_AT_A_TIME = 2**20


def _fields(like: File, layout: Layout) -> dict[str, Field]:
    """Returns the metadata of `like`, with the type that most of the rounded weights now have."""
    import gguf

    sizes: collections.Counter[str] = collections.Counter()
    for source in layout.sources:
        if source.key in layout.snapshot.weights:
            sizes[source.type] += layout.snapshot.tensors[source.key].numel()
    type = max(sizes, key=sizes.__getitem__, default="F32")
    file_type = gguf.LlamaFileType[_FILE_TYPES.get(type, f"MOSTLY_{type}")]
    # The package cannot write an empty array, which means the same as no key.
    copied = {
        key: field
        for key, field in like.fields.items()
        if not key.startswith(_NOT_COPIED) and field.value != []
    }
    first = {"general.architecture": copied["general.architecture"]}  # as the package orders them
    return (first | copied) | {
        "general.file_type": Field(int(file_type), ("UINT32",)),
        "general.quantization_version": Field(gguf.GGML_QUANT_VERSION, ("UINT32",)),
    }


def _vectors(layout: Layout, rope: Tensors) -> Tensors:
    """Returns the float32 tensors of the file that are not cut from a tensor of the model."""
    return rope | {
        entry.scale_name: blocks.tensor_scales(layout.snapshot.weights[source.key])
        for source in layout.sources
        if source.type == "NVFP4"
        for entry in source.entries
    }


def _contents(layout: Layout) -> Iterator[Tensor]:
    snapshot = layout.snapshot
    for source in layout.sources:
        if source.is_packed:
            whole = blocks.pack(snapshot.weights[source.key], source.type, snapshot.device)
        else:
            whole = layout.floats(source).cpu()
        yield from (source.cut(whole, entry) for entry in source.entries)


def _write(path: Path, fields: dict[str, Field], infos: list[Info], data: Iterator[Tensor]) -> None:
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, fields["general.architecture"].value)
    with contextlib.closing(writer):
        for key, (value, types) in [*fields.items()][1:]:
            writer.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
        for name, type, shape in infos:
            number = gguf.GGMLQuantizationType[type]
            in_bytes = gguf.quant_shape_to_byte_shape(shape, number)
            writer.add_tensor_info(name, in_bytes, numpy.dtype("u1"), math.prod(in_bytes), number)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in data:
            writer.write_tensor_data(tensor.contiguous().view(-1).view(torch.uint8).numpy())


def _fail(name: str, finding: str) -> NoReturn:
    proof.fail(name, finding, OP)


def _stored_checksums(file: File, layout: Layout, source: Source, entry: Entry) -> Tensor:
    """Decodes a tensor with the gguf package's own code, and returns a checksum of each row."""
    count, step = math.prod(entry.shape[:-1]), max(1, _ELEMENTS_AT_A_TIME // entry.shape[-1])
    scales = file.rows(entry.scale_name)[0] if source.type == "NVFP4" else None
    sums = []
    for start in range(0, count, step):
        rows = file.rows(entry.name, slice(start, start + step))
        if scales is not None:
            rows *= scales[(torch.arange(len(rows)) + start) // entry.shape[-2], None]
        if source.is_packed:  # A model of 16 bits rounds each product of a code and its scale.
            rows = rows.to(layout.snapshot.weights[source.key].dtype)
        sums.append(proof.checksums(rows))
    return torch.cat(sums)


def _verify(file: File, layout: Layout, vectors: Tensors) -> None:
    for name, vector in vectors.items():
        if not file.rows(name)[0].equal(vector):
            _fail(name, "was not written as the model has it")
    for source in layout.sources:
        weight = layout.snapshot.weights[source.key] if source.is_packed else None
        whole = weight.checksums.view(*weight.shape[:-1], 1) if weight else layout.floats(source)
        for entry in source.entries:
            part = source.cut(whole, entry)
            expected = part.flatten() if weight else proof.checksums(part)
            if not _stored_checksums(file, layout, source, entry).equal(expected):
                _fail(entry.name, f"does not decode to the model's {source.key}")


def save(path: Path, like: File, layout: Layout, rope: Tensors) -> None:
    """Writes the model with the metadata of `like`, and raises unless it reads back the same."""
    fields, vectors = _fields(like, layout), _vectors(layout, rope)
    infos = [Info(e.name, s.type, e.shape) for s in layout.sources for e in s.entries]
    infos += [Info(name, "F32", tuple(vector.shape)) for name, vector in vectors.items()]
    fields[reading.MARK] = Field(reading.fingerprint(fields, infos), ("STRING",))
    _write(path, fields, infos, itertools.chain(_contents(layout), vectors.values()))
    try:
        file = File(path)
    except reading.Unreadable as problem:
        _fail("the new file", str(problem))
    if not file.is_an_export():
        _fail("the header", "was not written as it should be")
    _verify(file, layout, vectors)
