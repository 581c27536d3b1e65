"""The kinds of layer that `prepare` rounds. Each has a file with a subclass of `PreparedLayer`."""

import re
from collections.abc import Iterator

from torch.nn import Module

from torch_ops.qat.layers.base import IMPORTANCE_KEYS, Observer, Preparation, PreparedLayer
from torch_ops.qat.layers.conv1d import PreparedConv1D
from torch_ops.qat.layers.embedding import PreparedEmbedding
from torch_ops.qat.layers.experts import PreparedExperts
from torch_ops.qat.layers.linear import PreparedFalconLinear, PreparedLinear
from torch_ops.qat.layers.llama4 import PreparedLlama4Experts
from torch_ops.qat.modules import wrappers

__all__ = [
    "IMPORTANCE_KEYS",
    "STATE_KEY",
    "Observer",
    "Preparation",
    "PreparedLayer",
    "is_prepared",
    "kind_of",
    "preparation_of",
    "prepare_like",
    "prepared_by_name",
    "prepared_in",
]

# Matches the keys that quantizers add to a state_dict. A stock model has no place for them.
STATE_KEY = re.compile(r"(.*\.)?(input|inner)_(amax|importance)")

KINDS: list[type[PreparedLayer]] = [
    PreparedLinear,
    PreparedExperts,
    PreparedLlama4Experts,
    PreparedEmbedding,
    PreparedConv1D,
    PreparedFalconLinear,
]


def kind_of(module: Module) -> type[PreparedLayer] | None:
    """Returns the kind that serves `module`, whether or not that is prepared yet."""
    return next((kind for kind in KINDS if kind.weight_names(module)), None)


def preparation_of(module: object) -> Preparation | None:
    return module._preparation if isinstance(module, PreparedLayer) else None


def prepared_in(model: Module) -> Iterator[tuple[PreparedLayer, Preparation]]:
    for module in model.modules():
        if isinstance(module, PreparedLayer) and module._preparation is not None:
            yield module, module._preparation


def prepared_by_name(model: Module) -> dict[str, list[tuple[PreparedLayer, Preparation]]]:
    """Lists each prepared layer, and PEFT's copies of it, under its name in the stock model."""
    found: dict[str, list[tuple[PreparedLayer, Preparation]]] = {}
    for name, module in wrappers.innermost(model).named_modules():
        if isinstance(module, PreparedLayer) and module._preparation is not None:
            found.setdefault(wrappers.plain_name(name), []).append((module, module._preparation))
    return found


def is_prepared(model: Module) -> bool:
    return any(prepared_in(model))


def prepare_like(module: Module, original: Preparation, parent: Module | None) -> None:
    """Prepares `module` like the layer that it is a copy of. It gets running maxima of its own."""
    kind = kind_of(module)
    assert kind is not None
    copied = kind.install(module, original.recipe, original.name, parent)
    copied.enabled, copied.watch = original.enabled, original.watch
    copied.weights |= {name: q for name, q in original.weights.items() if not q.derives_scales}
    assert isinstance(module, PreparedLayer)
    for name, quantizer in original.weights.items():
        module.set_importance(name, quantizer.importance)
