"""Picks out the norms and fake quantizers of a model, by the names of their classes."""

import re
from collections.abc import Iterator

from torch.nn import Module

from torch_ops._core import compat

_QUANTIZER = re.compile(r"FakeQuantiz|^TensorQuantizer$")
_NORM = re.compile(r"norm(alization)?(\dd)?(gated)?$", re.IGNORECASE)
# "Norm" in the middle of a name counts only for a module without children. A module that has
# children may merely be named after a norm, as RobertaPreLayerNormPooler is.
_LEAF_NORM = re.compile(r"Norm(?!al)")


def class_name(module: Module) -> str:
    """Returns the name of the module's class, or of the class that it was scripted from."""
    is_scripted = isinstance(module, compat.SCRIPT_MODULES)
    return getattr(module, "original_name", "") if is_scripted else type(module).__name__


def _family(module: Module) -> re.Pattern[str] | None:
    """Returns `_QUANTIZER` for a fake quantizer, `_NORM` for a norm, and otherwise None."""
    if type(module).__module__ == "torch.nn.utils.parametrizations":  # such as _WeightNorm
        return None
    names = [class_name(module), *(base.__name__ for base in type(module).__mro__)]
    for family in (_QUANTIZER, _NORM):
        if any(map(family.search, names)):
            return family
    is_leaf = next(module.children(), None) is None
    return _NORM if is_leaf and _LEAF_NORM.search(names[0]) else None


def is_candidate(module: Module) -> bool:
    return _family(module) is not None


def candidates(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Yields each norm and fake quantizer of `model` with its name."""
    for name, module in model.named_modules(prefix=prefix):
        if is_candidate(module):
            yield name, module


def delegates(module: Module) -> bool:
    """Tells whether inner modules do the work, as in an AdaLayerNorm or a FakeQuantizedLinear."""
    family = _family(module)
    return any(inner is not module and _family(inner) is family for inner in module.modules())
