"""Reads the NamedTuples in which an op declares its operands, its options and its saved state.

Such a record is the only place where the names, the types and the order of its fields are stated.
The schema of a registered op is generated from it, and the C++ eager layer looks up the position of
each field in it by name.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import get_type_hints

import torch
from torch import Tensor

# What each annotation is called in the schema of a registered op.
SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    Sequence[int]: "SymInt[]",
    Sequence[bool]: "bool[]",
}


def fields_of(record: Callable[..., object]) -> dict[str, object]:
    """Returns the annotations of a NamedTuple's fields, or of a function's parameters, in order."""
    annotations = get_type_hints(record)
    return {name: annotations[name] for name in inspect.signature(record).parameters}


def as_record(annotation: object) -> Callable[..., tuple[object, ...]] | None:
    """Returns the annotation if it is a NamedTuple, and None otherwise."""
    return annotation if isinstance(annotation, type) and hasattr(annotation, "_fields") else None


def count_leading_tensors(fields: dict[str, object]) -> int:
    return len([*itertools.takewhile((Tensor, Tensor | None).__contains__, fields.values())])


def schema_of(op: str, fields: dict[str, object]) -> str:
    """Returns the name and the arguments of a schema, such as "_op(Tensor input, float eps)"."""
    for name, annotation in fields.items():
        if annotation not in SCHEMA_TYPES:
            raise TypeError(f"{op}: a schema has no type for the field {name}: {annotation}")
    return f"{op}({', '.join(f'{SCHEMA_TYPES[kind]} {name}' for name, kind in fields.items())})"
