"""Tells whether a fusion may take over the work of an inner module, and skip its call."""

import functools
import weakref
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from torch_ops._accelerate.libraries import torch_nn
from torch_ops._accelerate.norms import Norm
from torch_ops._accelerate.replacement import Settings, VerificationCache, qualified_name
from torch_ops._accelerate.wrappers import owner_of
from torch_ops._core import compat
from torch_ops._core.compat import REPLICATE, is_in_backward, is_plain_call
from torch_ops._core.eager_interface import Shortcut

# The attributes that every module has.
MODULE_STATE = frozenset(vars(Module()))
# The modules that had a hook during their last forward pass.
_WATCHED: set[weakref.ref[Module]] = set()


def is_watched(module: Module) -> bool:
    """Tells whether a hook, or its class's own `__call__`, expects the module to be called.

    A checkpoint's recomputation must save the same tensors as its forward pass did. It therefore
    gets that pass's answer, even if hooks have been added or removed in between.
    """
    is_plain = is_plain_call(module) and type(module).__call__ is Module.__call__
    if is_dynamo_compiling() or (is_plain and not _WATCHED):
        return not is_plain
    reference = weakref.ref(module, _WATCHED.discard)
    if not is_in_backward():
        (_WATCHED.discard if is_plain else _WATCHED.add)(reference)
    return reference in _WATCHED


def shortcut_of(module: Any) -> Shortcut | None:
    """Returns what lets the eager layer check a norm by itself, which takes far less time."""
    if is_dynamo_compiling():
        return None
    try:
        shortcut: Shortcut | None = module.__dict__[REPLICATE].__self__.shortcut
    except (AttributeError, KeyError):
        return None
    if shortcut is None or shortcut.get_module() is not module:
        return None
    if type(module).__call__ is not Module.__call__:
        return None
    return None if _WATCHED and weakref.ref(module) in _WATCHED else shortcut


def function_of(callee: object) -> object:
    """Returns the function that the `kernels` library has wrapped in a module, or else `callee`."""
    forward = getattr(type(callee), "forward", None)
    return callee if type(forward) is not FunctionType else wrapped_by(forward) or callee


@functools.lru_cache(maxsize=64)
def wrapped_by(forward: Any) -> Any:
    """Returns the function that `forward` calls, if it belongs to such a module, and else None."""
    names = forward.__code__.co_freevars if qualified_name(forward).startswith("kernels.") else ()
    return forward.__closure__[names.index("func")].cell_contents if "func" in names else None


def _patch_of(module: Module) -> Any:
    """Returns the module's `Patch`, whose file imports this one."""
    return owner_of(module.__dict__.get(REPLICATE))


def replacement_of(module: object) -> Norm | None:
    """Returns the replacement of a norm that is on the kernels, and None for anything else."""
    if not isinstance(module, Module):
        return None
    patch = _patch_of(module)
    found = patch.replacement if patch else _of_our_module(module)
    return found if isinstance(found, Norm) else None


def norm_of(module: object) -> Norm | None:
    """Returns a norm's replacement if it can be fused, and nothing surrounds its `forward`."""
    if not isinstance(module, Module):
        return None
    if (patch := _patch_of(module)) is not None:
        found = patch.bare_replacement(module)
    elif is_dynamo_compiling() or "forward" in module.__dict__:
        return None
    else:
        found = _of_our_module(module)
    return found if isinstance(found, Norm) and found.is_described(module) else None


def _of_our_module(module: Module) -> object:
    """The modules of `torch_ops.nn` have no patch, and need no verification."""
    if isinstance(module, compat.SCRIPT_MODULES):
        return None
    cls: Any = type(module)
    return _of_our_class(cls) if qualified_name(cls.forward).startswith("torch_ops.") else None


@functools.lru_cache(maxsize=64)
def _of_our_class(cls: Any) -> object:
    found = torch_nn.find(cls)
    return found and found(cls.forward, Settings(), VerificationCache())
