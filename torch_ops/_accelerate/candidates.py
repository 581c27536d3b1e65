"""Which modules of a model are norms or fake quantizers, by the names of their classes."""

import re
from collections.abc import Iterator

from torch.nn import Module

from torch_ops._core import compat

_QUANTIZER = re.compile(r"FakeQuantiz|^TensorQuantizer$")
_NORM = re.compile(r"norm(alization)?(\dd)?(gated)?$", re.IGNORECASE)
# Enough in a module that has no layers. With them it may be a RobertaPreLayerNormPooler.
_LEAF_NORM = re.compile(r"Norm(?!al)")


def class_name(module: Module) -> str:
    is_scripted = isinstance(module, compat.SCRIPT_MODULES)
    return getattr(module, "original_name", "") if is_scripted else type(module).__name__


def _family(module: Module) -> re.Pattern[str] | None:
    if type(module).__module__ == "torch.nn.utils.parametrizations":  # as in _WeightNorm
        return None
    names = [class_name(module), *(base.__name__ for base in type(module).__mro__)]
    for family in (_QUANTIZER, _NORM):
        if any(map(family.search, names)):
            return family
    is_leaf = next(module.children(), None) is None
    return _NORM if is_leaf and _LEAF_NORM.search(names[0]) else None


def candidates(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    for name, module in model.named_modules(prefix=prefix):
        if _family(module) is not None:
            yield name, module


def delegates(module: Module) -> bool:
    """Whether inner modules do its work, as in an AdaLayerNorm or a FakeQuantizedLinear."""
    family = _family(module)
    return any(inner is not module and _family(inner) is family for inner in module.modules())
