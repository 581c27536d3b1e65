"""Where a module keeps the `forward` that does its work, once other libraries have had their say.

Those that wrap it (Accelerate's hooks, compressed-tensors, ModelOpt) move it to an attribute of
their own, bound or not, and call it from there. That attribute is then the *slot*.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from torch_ops._accelerate.formula import qualified

# ModelOpt swaps the class for a subclass, whose `forward` calls this if it is set.
_MODELOPT_SLOT = "_forward_pre_dm"
# Where the releases of `kernels` keep the layers that they have loaded.
_KERNELS_MODULES = ("kernels._internals.layer.layer", "kernels.layer.layer")


def stock_class(kind: type[Module]) -> type[Module]:
    """`kind`, or the class that ModelOpt has put its quantizers around."""
    name = qualified(kind.forward)
    if not (name.startswith("modelopt.") and name.endswith(".QuantInputBase.forward")):
        return kind
    return next(
        base
        for base in kind.__mro__
        if not any(ancestor.__module__.startswith("modelopt.") for ancestor in base.__mro__)
    )


def function_of(value: object) -> object:
    return value.__func__ if isinstance(value, types.MethodType) else value


def is_hub_layer(function: object) -> bool:
    """Whether `kernels` put it there. It computes what the stock `forward` does."""
    caches = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _KERNELS_MODULES)
    return any(function is layer.forward for cache in caches for layer in cache.values())


def find(module: Module, is_ours: Callable[[object], bool]) -> str | None:
    """The slot, which may be empty. None if a wrapper or a patch has left none."""
    kind, state = stock_class(type(module)), vars(module)

    def is_replaceable(value: Any) -> bool:
        function = function_of(value)
        is_its_own = function is value or value.__self__ is module
        return is_ours(value) or (
            is_its_own and (function is kind.forward or is_hub_layer(function))
        )

    usual = "forward" if kind is type(module) else _MODELOPT_SLOT
    if usual not in state:
        return usual
    return next((name for name in (usual, *state) if is_replaceable(state[name])), None)
