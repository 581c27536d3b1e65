"""The files in which a checkpoint says how its model was prepared.

Stock libraries ignore them. One is JSON, and holds the recipes and the running maxima. The other
is in the format of safetensors, and is there only if some quantizers have importances or fixed
scales. It has another suffix, because servers load every `.safetensors` file of a folder.
"""

import dataclasses
import json
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_ops import schemes
from torch_ops._core import checks
from torch_ops.qat.quantizers import Tensors
from torch_ops.qat.recipes import Recipe

FILE, SCALES_FILE = "torch_ops_qat.json", "torch_ops_qat.scales"
_VERSION = 1


class Entry(NamedTuple):
    """How one weight is rounded."""

    recipe: Recipe
    input_amax: float = 0.0  # the running maximum of its input, or 0 if there is none
    enabled: bool = True
    fixed: Tensors | None = None  # as in `FixedQuantizer`
    importance: torch.Tensor | None = None  # as in `WeightQuantizer`


class Record(NamedTuple):
    weights: dict[str, Entry]  # by their keys in the model, without wrappers
    is_export: bool  # whether the weights in the files are rounded already
    # These describe the model, which an adapter's own files do not.
    model_class: str | None = None
    dtype: torch.dtype | None = None


def _to_json(value: object) -> object:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, Recipe | schemes.Scheme):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": type(value).__name__} | fields
    return value.item()  # type: ignore[attr-defined]  # A scheme may hold NumPy's numbers.


def _from_json(value: dict[str, Any]) -> object:
    if value.keys() == {"dtype"}:
        return {str(dtype): dtype for dtype in checks.FLOATING_DTYPES}[f"torch.{value['dtype']}"]
    if "class" in value:
        classes = {name: getattr(schemes, name) for name in schemes.__all__} | {"Recipe": Recipe}
        return classes[value.pop("class")](**value)
    return value


def _replace(file: Path, content: bytes) -> None:
    """Writes a file in one step, since several processes may be saving the same checkpoint."""
    new = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    new.write_bytes(content)
    os.replace(new, file)


def write(record: Record, folder: Path) -> None:
    entries = record.weights.items()
    fixed = {f"{key}:{n}": t for key, each in entries for n, t in (each.fixed or {}).items()}
    tensors = fixed | {
        f"{k}:importance": e.importance for k, e in entries if e.importance is not None
    }
    if tensors:
        from safetensors.torch import save

        _replace(folder / SCALES_FILE, save({n: t.cpu().contiguous() for n, t in tensors.items()}))
    recipes = [*dict.fromkeys(each.recipe for _, each in entries)]
    weights = {
        key: each._asdict()
        | {"recipe": recipes.index(each.recipe), "fixed": [*(each.fixed or ())]}
        | {"importance": each.importance is not None}
        for key, each in entries
    }
    content = {"version": _VERSION, "recipes": recipes} | record._asdict()
    text = json.dumps(content | {"weights": weights}, indent=1, default=_to_json)
    _replace(folder / FILE, f"{text}\n".encode())


def read(folder: Path) -> Record:
    from safetensors.torch import load_file

    text = (folder / FILE).read_bytes()
    if (version := json.loads(text)["version"]) != _VERSION:
        raise ValueError(f"its version is {version}, so upgrade torch_ops")
    content = json.loads(text, object_hook=_from_json)
    has_scales = any(
        each["fixed"] or each.get("importance") for each in content["weights"].values()
    )
    scales = load_file(folder / SCALES_FILE) if has_scales else {}
    weights = {
        key: Entry(
            content["recipes"][each["recipe"]],
            float(each["input_amax"]),
            bool(each["enabled"]),
            {name: scales[f"{key}:{name}"].clone() for name in each["fixed"]} or None,
            scales[f"{key}:importance"] if each.get("importance") else None,
        )
        for key, each in content["weights"].items()
    }
    return Record(weights, bool(content["is_export"]), content["model_class"], content["dtype"])
