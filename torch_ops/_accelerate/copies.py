"""Knows a class by its code.

Each model of transformers and diffusers has a copy of one of a few norms under a name of its own,
and some names hide other code. So a class is compared with originals in the installed version.
"""

import functools
import importlib
import types
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from torch_ops._accelerate.formula import Formula, qualified


@functools.cache
def _import(name: str) -> types.ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _meaning(function: Any) -> object:
    """What a function does, apart from its docstring and the names of its variables."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__
    globals_used = [function.__globals__.get(name) for name in code.co_names]
    constants = [
        None if value == function.__doc__ else getattr(value, "co_code", value)
        for value in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_argcount, constants, globals_used


def _inherited(kind: type) -> list[str]:
    """What `super().forward` leads to."""
    forwards = [vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)]
    return [qualified(forward) for forward in forwards[1:]]


def _is_copy(kind: type[Module], path: str) -> bool:
    module_name, _, name = path.rpartition(".")
    original: Any = getattr(_import(module_name), name, None)
    # Another library may have put its own code in the original's place.
    if original is None or qualified(original.forward) != f"{path}.forward":
        return False
    if "super" in original.forward.__code__.co_names and _inherited(kind) != _inherited(original):
        return False
    return all(
        _meaning(getattr(kind, method, None)) == _meaning(getattr(original, method, None))
        for method in ("forward", "_norm")
    )


def find(kind: type[Module], originals: Mapping[str, type[Formula]]) -> type[Formula] | None:
    """`originals` are named by their full paths, the commonest first: each costs an import."""
    if kind.forward.__code__.co_argcount not in (2, 3):
        return None
    own = qualified(kind.forward).removesuffix(".forward")
    paths = [own] if own in originals else originals
    return next((originals[path] for path in paths if _is_copy(kind, path)), None)
