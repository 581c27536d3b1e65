"""Every norm class that transformers and diffusers define, and an instance of each."""

import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

from torch import nn

WIDTH = 8
_FILES = {"transformers": "models/*/modeling_*.py", "diffusers": "models/**/*.py"}
_CLASS = re.compile(r"^class (\w*(?:Norm|_norm|Layernorm)\w*)\((.*)\):", re.MULTILINE)
# Whole layers, models and outputs that are only named after a norm.
_NO_NORM = re.compile(
    r"Normal|PreLayerNorm|StableLayerNorm|NoNorm|Unnormed|Conv|Attention|Bottleneck|Output$|Block"
)
_SIZE = re.compile(r"size|dim|shape|channels|features|width|^c_|^d$|^n$")


class AnyConfig(SimpleNamespace):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return 1e-5 if "eps" in name else "silu" if "act" in name else WIDTH


def classes(library):
    root = Path(importlib.import_module(library).__file__).parent
    for path in sorted(root.glob(_FILES[library])):
        names = [name for name, _ in _CLASS.findall(path.read_text())]
        if names := [n for n in names if not _NO_NORM.search(n.replace("ConvNext", ""))]:
            parts = path.relative_to(root.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts))
            yield from (
                kind for name in names if issubclass(kind := getattr(module, name), nn.Module)
            )


def _argument(name):
    if "config" in name:
        return AnyConfig()
    return 1e-5 if "eps" in name else 2 if "group" in name else WIDTH


def instantiate(kind):
    """With its defaults, and `WIDTH` for any size."""
    for base in kind.__mro__:
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if named or not parameters:
            break
    needed = [p for p in named if p.default is p.empty or (p is named[0] and _SIZE.search(p.name))]
    return kind(**{p.name: _argument(p.name) for p in needed})
