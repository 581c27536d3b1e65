"""Gives a module a subclass of its class, as `parametrize` and FSDP do, and takes it away.

Pickles name `revive` and the mixins by their paths.
"""

import functools
import types
from typing import Any, cast

from torch.nn import Module


class Mixin:
    _mixed: tuple[type, type]  # the mixin, and the class that the module had

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return revive, self._mixed, vars(self)


@functools.cache
def _mixed_class(mixin: type, kind: type) -> type:
    """It keeps the name, by which libraries choose the modules that they wrap."""
    return type(kind.__name__, (mixin, kind), {"_mixed": (mixin, kind)})


def revive(mixin: type, kind: type) -> Any:
    return object.__new__(_mixed_class(mixin, kind))


def _call_chain(module: Module) -> list[Any]:
    """Lists the links by which diffusers' hooks call `forward`, innermost first."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])


def _set_class(module: Module, kind: Any) -> None:
    module.__class__ = kind
    forward = types.MethodType(kind.forward, module)
    if "_old_forward" in vars(module):  # which Accelerate's hooks call
        vars(module)["_old_forward"] = forward
    for link in _call_chain(module)[:1]:
        link.forward = forward


def add(module: Module, mixin: type) -> None:
    _set_class(module, _mixed_class(mixin, cast(type, type(module))))


def remove(module: Any) -> None:
    """Under a later subclass it stays, and must do nothing once its state is gone."""
    if "_mixed" in vars(type(module)):
        _set_class(module, module._mixed[1])


def has_own_forward(module: Module) -> bool:
    """Whether a call would not reach the `forward` of its class."""
    state = vars(module)
    held = state.get("_old_forward", state.get("forward"))
    held = next((link.forward for link in _call_chain(module)), held)
    return held is not None and getattr(held, "__func__", None) is not type(module).forward
