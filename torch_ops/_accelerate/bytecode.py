"""Recognizes a class by the bytecode of its `forward`.

Each model of transformers and diffusers has its own copy of one of a few norms, under a name of its
own, and classes with similar names may hold different code. So we list one *original* for each
norm, and compare a class with those originals as the installed library defines them.
"""

import functools
import importlib
import types
from collections.abc import Mapping

from torch.nn import Module

from torch_ops._accelerate.replacement import Replacement, qualified_name


@functools.cache
def _import(name: str) -> types.ModuleType | None:
    """Returns None for a model that this version of the library lacks."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _fingerprint(function: object) -> object:
    """Describes what a function does, without its docstring and the names of its variables."""
    if not isinstance(function, types.FunctionType):
        return function
    code = function.__code__
    globals_used = [function.__globals__.get(name) for name in code.co_names]
    constants = [
        None if value == function.__doc__ else getattr(value, "co_code", value)
        for value in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_argcount, constants, globals_used


def _super_forwards(cls: type) -> list[str]:
    """Returns the names of the methods that `super().forward` can lead to."""
    forwards = [vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base)]
    return [qualified_name(forward) for forward in forwards[1:]]


def _original(path: str) -> type[Module] | None:
    """Returns the class that was defined as `path`, even if Liger has taken over its name."""
    module_name, _, name = path.rpartition(".")
    named: type[Module] | None = getattr(_import(module_name), name, None)
    if named is None:
        return None
    others = (c for c in Module.__subclasses__() if c.__module__ == module_name)
    classes = [named] if named.__module__ == module_name else others
    # Another library may have put its own code in the place of the original's.
    return next((c for c in classes if qualified_name(c.forward) == f"{path}.forward"), None)


def _is_copy(cls: type[Module], path: str) -> bool:
    original = _original(path)
    if original is None:
        return False
    calls_super = "super" in original.forward.__code__.co_names
    if calls_super and _super_forwards(cls) != _super_forwards(original):
        return False
    return all(
        _fingerprint(getattr(cls, method, None)) == _fingerprint(getattr(original, method, None))
        for method in ("forward", "_norm")
    )


def find(cls: type[Module], originals: Mapping[str, type[Replacement]]) -> type[Replacement] | None:
    """Returns the replacement for the first original that `cls` is a copy of.

    The keys of `originals` are the full paths of classes. Each comparison costs an import, so the
    most common originals should come first.
    """
    if cls.forward.__code__.co_argcount not in (2, 3):
        return None
    own_path = qualified_name(cls.forward).removesuffix(".forward")
    paths = [own_path] if own_path in originals else originals
    return next((originals[path] for path in paths if _is_copy(cls, path)), None)
