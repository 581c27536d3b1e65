"""Gives a module a subclass of its own class, as `parametrize` and FSDP do, and undoes that."""

import types
import weakref
from typing import Any, ClassVar, SupportsIndex

from torch.nn import Module

from torch_ops.qat.modules import parallel, wrappers

_SUBCLASSES: weakref.WeakValueDictionary[tuple[type, type], type[Module]]
_SUBCLASSES = weakref.WeakValueDictionary()


class Mixin(Module):
    """The base of the classes that `add` puts in front of a module's own class."""

    # A base class of the mixin, whose `forward` it replaces. A module's own class then stays in
    # front if it derives from that one, so that its `super().forward` reaches the mixin.
    stands_in_for: ClassVar[type[Module] | None] = None

    _mixed: tuple[type["Mixin"], type[Module]]  # the mixin, and the class that the module had

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        # The subclass cannot be imported, so a pickle records its two bases.
        return revive, self._mixed, self.__getstate__()


def _subclass(mixin: type[Mixin], own: type[Module]) -> type[Module]:
    """Returns a subclass of the same name, since libraries choose by name what they wrap."""
    key = mixin, own
    bases = (own, mixin) if mixin.stands_in_for in own.__mro__[1:] else key
    return _SUBCLASSES.get(key) or _SUBCLASSES.setdefault(
        key, type(own.__name__, bases, {"_mixed": key})
    )


def revive(mixin: type[Mixin], own: type[Module]) -> Module:
    """Creates the empty module that unpickling or copying then fills."""
    return object.__new__(_subclass(mixin, own))


def own_class(module: Module) -> type[Module]:
    """Returns the class that `module` had before `add`."""
    return module._mixed[1] if isinstance(module, Mixin) else type(module)


def has_forward_of(module: Module, name: str) -> bool:
    """Tells whether the module's own class has the `forward` of the class with this full name."""
    forward = own_class(module).forward
    found = getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)
    return f"{found[0]}.{found[1]}" == f"{name}.forward"


def _diffusers_links(module: Module) -> list[Any]:
    """Lists the links through which diffusers' hooks call `forward`, innermost first."""
    return getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])


def _set_class(module: Module, new: type[Module]) -> None:
    """Changes the class, and redirects the hooks that hold the old class's `forward`."""
    if new.forward is type(module).forward:
        module.__class__ = new
        return
    # Accelerate leaves that very method on the instance when it removes its hooks.
    if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
        del vars(module)["forward"]
    module.__class__ = new
    forward = types.MethodType(new.forward, module)
    if holders := parallel.holders_of(module):
        is_mixed = issubclass(new, Mixin)
        for owner, name in holders:
            setattr(
                owner, name, parallel.on_whole_tensors(module, forward) if is_mixed else forward
            )
        return
    if "_old_forward" in vars(module):  # Accelerate's hooks call this.
        vars(module)["_old_forward"] = forward
    for link in _diffusers_links(module)[:1]:
        link.forward = forward


def add(module: Module, mixin: type[Mixin]) -> None:
    _set_class(module, _subclass(mixin, type(module)))


def remove(module: Module) -> None:
    """Gives `module` its own class back, unless another library has subclassed it since.

    In that case the mixin stays, so a mixin must do nothing once its state is gone.
    """
    if "_mixed" in vars(type(module)):
        _set_class(module, own_class(module))


def has_own_forward(module: Module) -> bool:
    """Tells whether a call of `module` would bypass the `forward` of its class."""
    state = vars(module)
    held = state.get("_old_forward", state.get("forward"))
    held = next((link.forward for link in _diffusers_links(module)), held)
    held = next((getattr(*holder) for holder in parallel.holders_of(module)), held)
    if wrappers.is_a(getattr(held, "__self__", None), "torch_ops._accelerate.patch.Patch"):
        return False  # What `accelerate` has put there follows a change of the class.
    return held is not None and getattr(held, "__func__", None) is not type(module).forward
