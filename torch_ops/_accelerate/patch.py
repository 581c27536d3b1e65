"""Keeps a formula in the place of a module's `forward`, whatever other libraries do to that.

A takeover lives on the instance. The module keeps its class, which torch.ao's `convert`, torch.fx,
parametrizations and FSDP all go by. It has two parts: a `forward` in the module's slot, and a guard
around the module's call, which puts that back whenever it has been removed or replaced.
"""

import copy
import functools
import inspect
import logging
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from torch_ops._accelerate import match as nomination
from torch_ops._accelerate import slots
from torch_ops._accelerate.candidates import delegates
from torch_ops._accelerate.formula import Formula, Objection, Settings
from torch_ops._core import eager
from torch_ops._core.compat import CALL, REPLICATE

LOGGER = logging.getLogger("torch_ops")
REPLACED = Objection(
    "something has replaced its forward, and left no way to the original",
    "undo that, or if it only wraps the original, call accelerate before it",
)

_FORWARDS: set[object] = set()


def _own_copy(function: Any, namespace: dict[str, Any]) -> types.FunctionType:
    """Torch.compile keeps only a few graphs for each code object."""
    code = function.__code__.replace()
    return types.FunctionType(code, namespace, function.__name__, None, function.__closure__)


@functools.cache
def _forward_for(stock: Any) -> types.FunctionType:
    """It has the globals of `stock`, whose source `inspect` and TorchScript find in it."""
    names = stock.__code__.co_varnames[1 : stock.__code__.co_argcount]
    resolve = _resolve

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        module, formula = resolve(self)
        if type(module).forward is not stock and _is_outermost(module):
            return type(module).forward(module, *args, **kwargs)
        if formula is not None and formula.stock is stock:
            if len(args) == 1 and not kwargs:
                return formula.run(module, args[0])
            count = len(args) + len(kwargs)
            if 0 < count <= formula.inputs and {*names[len(args) : count]} == {*kwargs}:
                return formula.run(
                    module, *args, *[kwargs[name] for name in names[len(args) : count]]
                )
        return stock(module, *args, **kwargs)

    def _is_outermost(module: Module) -> bool:
        """Then it hides the class's `forward`, which may change. A wrapper keeps the old one."""
        return getattr(module.__dict__.get("forward"), "__func__", None) is dressed

    dressed = _own_copy(forward, stock.__globals__)
    vars(dressed)["__wrapped__"] = stock
    _FORWARDS.add(dressed)
    return dressed


def _resolve(owner: Any) -> tuple[Any, Formula | None]:
    """Compressed-tensors takes the function out of a bound `forward`, and passes the module."""
    if isinstance(owner, Takeover):
        takeover, module = owner, owner.module
    elif (found := installed_in(owner)) is not None:
        takeover, module = found, owner
    else:
        return owner, None
    if takeover.is_bypassed and not is_compiling():
        takeover.is_bypassed = False
    return module, takeover.formula


def _is_ours(module: Module, value: object) -> bool:
    """A `forward` of ours that is bound to another module is a patch like any other."""
    function, owner = slots.function_of(value), getattr(value, "__self__", module)
    is_forward = isinstance(function, types.FunctionType) and function in _FORWARDS
    return is_forward and (owner is module or owner is installed_in(module))


def call(self: "Takeover", *args: Any, **kwargs: Any) -> Any:
    """The guard. Every eager call pays for its test."""
    is_traced = is_dynamo_compiling()
    if not is_traced and self.shortcut and len(args) == 1 and not kwargs:
        output = eager.layer.module_norm(args[0], self.shortcut)
        if output is not None:
            return output
    module = self._module()
    if is_traced or module is None or self.look(module) != self.seen:
        return self.call_after_change(self.module, args, kwargs)
    return getattr(type(module), CALL)(module, *args, **kwargs)


@functools.cache
def _guard_for(stock: object) -> types.FunctionType:
    return _own_copy(call, globals())


class Takeover:
    """It holds its module weakly: a cycle would keep the weights until the collector runs."""

    def __init__(self, module: Module, formula: Formula) -> None:
        self.formula = formula
        # The `forward` that the formula has passed its trial for.
        self.proven: object = formula.stock
        self.objection: Objection | None = None
        self.slot = "forward"
        self.made_slot: str | None = None
        self.hub_layer: Any = None  # what was in the slot, if not the stock `forward`
        self.seen: object = None
        self.shortcut: tuple[object, ...] = ()  # with which the eager layer is the guard itself
        self.is_bypassed = False  # by a wrapper or a patch, for all that is known
        self._module: Callable[[], Module | None] = weakref.ref(module, self._let_go)
        self._kind, self._state = type(module), vars(module)

    def _let_go(self, _: object) -> None:
        """The module is gone. Its state now lives only as long as someone keeps its `forward`."""
        self.seen, self.shortcut = None, ()
        for name, value in list(self._state.items()):
            if getattr(value, "__self__", None) is self:
                del self._state[name]

    @property
    def module(self) -> Module:
        module = self._module()
        if module is None:
            module = stand_in = object.__new__(self._kind)
            stand_in.__dict__ = self._state
            self._module = lambda: stand_in
        return module

    # Pickles name these three. They are methods, since torch.compile would compile anew for each
    # callable object.

    @property
    def forward(self) -> types.MethodType:
        return types.MethodType(_forward_for(self.formula.stock), self)

    @property
    def call(self) -> types.MethodType:
        return types.MethodType(_guard_for(self.formula.stock), self)

    def replicate(self) -> Module:
        """DataParallel's replicas copy a module's attributes, and would all run the original."""
        replica: Module = getattr(type(self.module), REPLICATE)(self.module)
        takeover = self._copy_for(replica)
        for name, value in vars(replica).items():
            if getattr(value, "__self__", None) is self:
                vars(replica)[name] = types.MethodType(value.__func__, takeover)
        return replica

    def _copy_for(self, module: Module) -> "Takeover":
        other = Takeover(module, copy.copy(self.formula))
        other.proven, other.objection = self.proven, self.objection
        other.slot, other.made_slot, other.hub_layer = self.slot, self.made_slot, self.hub_layer
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self.module, memo)
        return memo.get(id(self)) or self._copy_for(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return revive, (self.module, *self.formula.settings)

    def look(self, module: Module) -> object:
        """All that decides whether a call reaches the formula."""
        state, kind = module.__dict__, type(module)
        return state.get("forward"), state.get(self.slot), kind, kind.forward

    def call_after_change(self, module: Module, args: Any, kwargs: Any) -> Any:
        call_module = getattr(type(module), CALL)
        if is_compiling():  # which may change no module, and runs a norm's stock `forward` anyway
            output = call_module(module, *args, **kwargs)
            casts = self.formula.settings.low_precision and self.objection is None
            return self.formula.cast(output) if casts and isinstance(output, Tensor) else output
        self.review()
        # Only a call can show that a wrapper goes through its slot.
        self.is_bypassed = not _is_ours(module, vars(module).get("forward"))
        output = call_module(module, *args, **kwargs)
        self.seen, self.shortcut = self.look(module), self._find_shortcut(module)
        if (objection := self.why_not()) and not delegates(module):
            _warn_once(f"torch_ops: a {type(module).__name__} has left the kernels: {objection}")
        return output

    def _find_shortcut(self, module: Module) -> tuple[object, ...]:
        """For a plain norm that nothing wraps or overrides. csrc/eager/modules.h reads it."""
        forward, kind, formula = vars(module).get("forward"), type(module), self.formula
        is_alone = forward == self.forward and kind.forward is formula.stock
        has_options = formula.settings.low_precision or formula.settings.save_memory
        plain = is_alone and not has_options and formula.as_plain(module)
        return (self._module, forward, kind, formula.stock, *plain) if plain else ()

    def why_not(self) -> Objection | None:
        return self.objection or (REPLACED if self.is_bypassed else None)

    def attach(self) -> None:
        vars(self.module).update({CALL: self.call, REPLICATE: self.replicate})
        self.review()

    def review(self) -> None:
        """Takes the slot, after a new trial if the class or its `forward` has changed."""
        module, old_kind = self.module, self._kind
        self._kind, self._state = type(module), vars(module)
        if self._kind is not old_kind or slots.stock_class(old_kind).forward is not self.proven:
            self.adopt(nomination.examine(module))
        if self.objection is None and self.look(module) != self.seen:
            self._take_slot(module)

    def adopt(self, found: Formula | Objection) -> None:
        module, old = self.module, self.formula
        self.proven = slots.stock_class(type(module)).forward
        objection = found if isinstance(found, Objection) else None
        if is_new := objection or self.objection or self.proven is not old.stock:
            self.leave_slots(module)
        if is_new or not self.is_bypassed:  # which only a call could show again
            self.seen, self.shortcut = None, ()
        self.formula = found if isinstance(found, Formula) else Formula(old.stock)
        self.formula.settings, self.objection = old.settings, objection

    def _take_slot(self, module: Module) -> None:
        state, is_ours = vars(module), functools.partial(_is_ours, module)
        slot = slots.find(module, is_ours)
        if slot is None:  # a wrapper that came later may have ours in its closure
            outer = state.get("forward", type(module).forward)
            self.is_bypassed = not is_ours(inspect.unwrap(outer, stop=is_ours))
            return
        held = state.get(slot)
        if not is_ours(held):
            function = slots.function_of(held)
            self.hub_layer = function if slots.is_hub_layer(function) else None
            self.made_slot = slot if held is None else None
        state[slot] = self.forward.__func__ if inspect.isfunction(held) else self.forward
        self.slot, self.is_bypassed = slot, False

    def leave_slots(self, module: Module) -> None:
        """Gives back what was there."""
        state = vars(module)
        for name, held in list(state.items()):
            if not _is_ours(module, held):
                continue
            function = self.hub_layer or held.__wrapped__
            if self.hub_layer is None and name in ("forward", self.made_slot):
                del state[name]
            elif inspect.isfunction(held):
                state[name] = function
            else:
                state[name] = types.MethodType(function, module)


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    LOGGER.warning(message)


def installed_in(module: Module) -> Takeover | None:
    """In a shallow copy, it is that of the original."""
    owner = getattr(module.__dict__.get(REPLICATE), "__self__", None)
    return owner if isinstance(owner, Takeover) else None


def find_slot_objection(module: Module) -> Objection | None:
    return REPLACED if slots.find(module, functools.partial(_is_ours, module)) is None else None


def install(module: Module, formula: Formula) -> Takeover:
    takeover = Takeover(module, formula)
    takeover.attach()
    return takeover


def uninstall(module: Module) -> None:
    takeover = installed_in(module)
    if takeover is None:
        return
    takeover.leave_slots(module)
    del vars(module)[REPLICATE]
    vars(module).pop(CALL, None)
    if takeover.module is module:  # for a wrapper that keeps the forward out of reach
        takeover.formula = Formula(takeover.formula.stock)


def revive(module: Module, *settings: bool) -> Takeover:
    """Pickles name this function. `module` has no state yet, so its first call holds the trial."""
    found = nomination.nominate(type(module))
    formula = found if isinstance(found, Formula) else Formula(type(module).forward)
    formula.settings = Settings(*settings)
    takeover = Takeover(module, formula)
    takeover.proven = None
    vars(module)[CALL] = takeover.call  # which the first release's pickles lack
    return takeover
