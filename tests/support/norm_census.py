"""Finds every norm class that transformers and diffusers define, and instantiates each."""

import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

from torch import nn

WIDTH = 32
_FILES = {"transformers": "models/*/modeling_*.py", "diffusers": "models/**/*.py"}
_CLASS = re.compile(r"^class (\w*(?:Norm|_norm|Layernorm)\w*)\((.*)\):", re.MULTILINE)
# These classes have "Norm" in their names, but are whole layers, models or output records.
_NO_NORM = re.compile(
    r"Normal|PreLayerNorm|StableLayerNorm|NoNorm|[Nn]ormed|Conv|Attention|Bottleneck|Output$|Block"
    r"|AdaNorm$|NormSingle$|NormModulation$"  # the projections that modulate a norm
)
_SIZE = re.compile(r"size|dim|shape|channels|features|width|^c_|^d$|^n$")
_SPECIAL_ARGUMENTS = {
    "ChameleonLayerNorm": {"hidden_size": (2, WIDTH)},
    "CosmosAdaLayerNormZero": {"hidden_features": WIDTH},
}


class AnyConfig(SimpleNamespace):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _argument(name)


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
    choices = {"config": AnyConfig(), "eps": 1e-5, "group": 2, "act": "silu", "_dims": ()}
    choices |= {"norm_type|norm_mlp": "layer_norm"}
    return next((value for pattern, value in choices.items() if re.search(pattern, name)), WIDTH)


def instantiate(kind):
    """Builds the class with its default arguments, and with `WIDTH` for any size."""
    for base in kind.__mro__:
        parameters = list(inspect.signature(base.__init__).parameters.values())[1:]
        named = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if named or not parameters:
            break
    needed = [p for p in named if p.default is p.empty or (p is named[0] and _SIZE.search(p.name))]
    special = _SPECIAL_ARGUMENTS.get(kind.__name__, {})
    return kind(**{p.name: _argument(p.name) for p in needed} | special)
