"""Finds where a module keeps its stock `forward` after other libraries have wrapped it.

Accelerate's hooks, compressed-tensors and ModelOpt move `forward` to an attribute of their own,
bound or not, and call it from there. Our replacement has to go into that attribute, so that their
wrapper still runs around it.
"""

import re
import sys
import types
from collections.abc import Callable

from torch.nn import Module

from torch_ops._accelerate.replacement import qualified_name

# ModelOpt swaps a module's class for a subclass, whose `forward` calls this attribute if it is set.
_MODELOPT_ATTRIBUTE = "_forward_pre_dm"
# The modules in which different releases of `kernels` keep the layers that they have loaded.
_KERNELS_MODULES = ("kernels._internals.layer.layer", "kernels.layer.layer")
# These leave out Liger's fused loss and its tiled MLPs, which save memory that we would not.
_LIGER_FORWARD = re.compile(
    r"liger_kernel\.[\w.]+\.Liger(?!Tiled)\w*(RMSNorm|LayerNorm|SwiGLUMLP|GEGLUMLP)\w*\.forward"
)


def stock_class(cls: type[Module]) -> type[Module]:
    """Returns the class that ModelOpt has put its quantizers around, or else `cls` itself."""
    name = qualified_name(cls.forward)
    if not (name.startswith("modelopt.") and name.endswith(".QuantInputBase.forward")):
        return cls
    return next(
        base
        for base in cls.__mro__
        if not any(ancestor.__module__.startswith("modelopt.") for ancestor in base.__mro__)
    )


def unbound(value: object) -> object:
    """Returns the function of a bound method, and anything else unchanged."""
    return value.__func__ if isinstance(value, types.MethodType) else value


def owner_of(value: object) -> object:
    """Returns what a method is bound to, or None. In torch 2.11, Dynamo's `getattr` misses that."""
    return value.__self__ if isinstance(value, types.MethodType) else None


def _is_from_hub(function: object) -> bool:
    """Tells whether `kernels` loaded this `forward` from the Hub."""
    caches = (getattr(sys.modules.get(name), "_CACHED_LAYER", {}) for name in _KERNELS_MODULES)
    return any(function is layer.forward for cache in caches for layer in cache.values())


def is_liger(function: object) -> bool:
    return qualified_name(function).startswith("liger_kernel.")


def is_other_kernel(function: object) -> bool:
    """Tells whether another library has bound this `forward`, as an equal of the stock one."""
    return _LIGER_FORWARD.fullmatch(qualified_name(function)) is not None or _is_from_hub(function)


def find_forward_attribute(module: Module, is_ours: Callable[[object], bool]) -> str | None:
    """Returns the name of the instance attribute that our `forward` belongs in.

    The attribute may not exist yet. The result is None if other code has replaced `forward`, and no
    attribute holds the stock one, another library's equal of it, or ours.
    """
    cls, state = stock_class(type(module)), vars(module)

    def is_replaceable(value: object) -> bool:
        if is_ours(value):
            return True
        if isinstance(value, types.MethodType) and value.__self__ is not module:
            return False
        return unbound(value) is cls.forward or is_other_kernel(unbound(value))

    default = "forward" if cls is type(module) else _MODELOPT_ATTRIBUTE
    if default not in state:
        return default
    return next((name for name in (default, *state) if is_replaceable(state[name])), None)
