"""Step 3: installs a replacement on a module, and keeps it there when other libraries interfere.

A patch changes the instance and never its class, because torch.ao's `convert`, torch.fx,
parametrizations and FSDP all go by the class. It adds three attributes to the instance:

- `forward` runs the replacement. If another library has wrapped the module, it goes into the
  attribute that the wrapper calls (see `wrappers.py`).
- `_call_impl` is a *guard* around the module's call. It notices when `forward` has been reset or
  wrapped, and installs ours again.
- `_replicate_for_data_parallel` gives each replica of DataParallel a patch of its own.

All three are methods bound to the `Patch`. torch.compile would compile anew for each callable
object, but it shares one graph among methods that have the same function.
"""

import copy
import functools
import inspect
import logging
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module

from torch_ops._accelerate import match, wrappers
from torch_ops._accelerate.candidates import is_candidate
from torch_ops._accelerate.replacement import Replacement, Settings, SkipReason, VerificationCache
from torch_ops._core import eager
from torch_ops._core.compat import CALL, REPLICATE
from torch_ops._core.eager_interface import BlockShortcut, Shortcut

LOGGER = logging.getLogger("torch_ops")
# A thread holds this while it matches a module or changes a patch. Matching needs it because it
# imports parts of other libraries. A call of a module that has not changed never takes it.
LOCK = threading.RLock()

_OVERWRITTEN = SkipReason(
    "something has replaced its forward, and left no way to the original",
    "undo that, or if it only wraps the original, call accelerate before it",
)
# The functions that `_forward_for` has made. An attribute could not mark them, since
# `functools.wraps` would copy it to their wrappers.
_FORWARDS: weakref.WeakSet[object] = weakref.WeakSet()
# The functions for this many stock `forward`s are reused, so that models share compiled graphs.
_CACHED_CLASSES = 256


class Patch:
    """Ties a replacement to one module.

    The module holds the patch, and the patch holds the module weakly. A reference cycle would keep
    the weights of a deleted model alive until the garbage collector runs.
    """

    def __init__(self, module: Module, replacement: Replacement) -> None:
        self.replacement = replacement
        # The class's `forward` when it was last verified, and why that failed if it did.
        self.verified_forward: object = replacement.stock
        self.failure: SkipReason | None = None
        # The attribute that holds our `forward`, and what `remove_forward` needs to reset it.
        self.attribute = "forward"
        self.added_attribute: str | None = None
        self.other_kernel: Any = None
        # True if a call is not known to reach our `forward`, because other code surrounds it.
        self.is_bypassed = False
        # What `snapshot` returned at the last call.
        self.last_snapshot: object = None
        # If this is set, the C++ eager layer can check the module and run it by itself.
        self.shortcut: Shortcut | None = None
        # If this is set, the eager layer can tell the guard to call a block's code directly.
        self.block_shortcut: BlockShortcut | None = None
        self._module: Callable[[], Module | None] = weakref.ref(module, self._on_module_deleted)
        self._class, self._state = type(module), vars(module)
        # Dynamo cannot look this up in a class that diffusers has passed to `allow_in_graph`.
        self.class_call = getattr(type(module), CALL)

    def _on_module_deleted(self, _: object) -> None:
        """Breaks the cycles between this patch and the module's `__dict__`."""
        self._forget()
        for name, value in list(self._state.items()):
            if getattr(value, "__self__", None) is self:
                del self._state[name]

    @property
    def module(self) -> Module:
        """The module. If only its `forward` or a shallow copy was kept, this rebuilds it."""
        module = self._module()
        if module is None:
            module = rebuilt = object.__new__(self._class)
            rebuilt.__dict__ = self._state
            self._module = lambda: rebuilt
        return module

    # A pickle stores a bound method by its name, so `forward`, `call` and `replicate` must keep
    # their names.

    @property
    def forward(self) -> types.MethodType:
        return types.MethodType(_forward_for(self.replacement.stock), self)

    @property
    def call(self) -> types.MethodType:
        return types.MethodType(_guard_for(self.replacement.stock), self)

    def replicate(self) -> Module:
        """Makes a replica for DataParallel, which would otherwise run the original module."""
        replica: Module = getattr(type(self.module), REPLICATE)(self.module)
        patch = self._copy_for(replica)
        for name, value in vars(replica).items():
            if getattr(value, "__self__", None) is self:
                vars(replica)[name] = types.MethodType(value.__func__, patch)
        return replica

    def _copy_for(self, module: Module) -> "Patch":
        other = Patch(module, copy.copy(self.replacement))
        other.verified_forward, other.failure = self.verified_forward, self.failure
        other.attribute, other.added_attribute = self.attribute, self.added_attribute
        other.other_kernel = self.other_kernel
        return other

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        module = copy.deepcopy(self.module, memo)
        return memo.get(id(self)) or self._copy_for(module)

    def __reduce__(self) -> tuple[Callable[..., "Patch"], tuple[object, ...]]:
        return unpickle, (self.module, self.replacement.settings, self.replacement.cache)

    def skip_reason(self) -> SkipReason | None:
        """Returns why the module's calls do not reach the replacement, if they do not."""
        return self.failure or (_OVERWRITTEN if self.is_bypassed else None)

    def snapshot(self, module: Module) -> object:
        """Returns everything that decides whether a call reaches the replacement."""
        state, cls = module.__dict__, type(module)
        is_outdated = self.replacement.is_outdated()
        return state.get("forward"), state.get(self.attribute), cls, cls.forward, is_outdated

    def bare_replacement(self, module: Module) -> Replacement | None:
        """Returns the replacement, if that is all that the module's `forward` runs."""
        is_own = self._module() is module
        if is_own and not is_compiling() and self.snapshot(module) != self.last_snapshot:
            with LOCK:
                self.refresh()
                # A fusion takes the place of the call that would do this.
                if self._is_bare(module):
                    self._remember(module)
        return self.replacement if self._is_bare(module) else None

    def _remember(self, module: Module) -> None:
        """Notes the module's present state, and the faster ways to call it while that lasts."""
        self.last_snapshot, self.shortcut = self.snapshot(module), self._make_shortcut(module)
        self.block_shortcut = self._make_block_shortcut(module)

    def _forget(self) -> None:
        self.last_snapshot = self.shortcut = self.block_shortcut = None

    def _is_bare(self, module: Module) -> bool:
        is_ours = wrappers.owner_of(module.__dict__.get("forward")) is self
        return is_ours and type(module).forward is self.verified_forward and self.module is module

    def call_after_change(
        self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Brings the patch up to date, and then calls the module. This is the guard's slow path."""
        if is_compiling():
            # A trace must not change the module. If our `forward` is gone, the stock one runs,
            # which is what a compiled norm does anyway. Only its cast has to be made up for.
            output = self.class_call(module, *args, **kwargs)
            casts = self.replacement.settings.low_precision and self.failure is None
            if casts and isinstance(output, Tensor):
                return self.replacement.to_low_precision(output)
            return output
        with LOCK:
            self.refresh()
            is_first = self.snapshot(module) != self.last_snapshot  # of the threads that saw this
            if is_first:
                # Only a call can show that a wrapper reaches our `forward`, which clears this flag.
                self.is_bypassed = not _is_our_forward(module, vars(module).get("forward"))
                self._remember(module)
        output = self.class_call(module, *args, **kwargs)
        if is_first and is_candidate(module) and (reason := self.skip_reason()):
            _warn_once(f"torch_ops: a {type(module).__name__} has left the kernels: {reason}")
        return output

    def _make_shortcut(self, module: Module) -> Shortcut | None:
        """Describes a plain norm that nothing wraps to the C++ eager layer."""
        forward, cls, replacement = vars(module).get("forward"), type(module), self.replacement
        is_unwrapped = _is_our_forward(module, forward) and getattr(forward, "__self__", 0) is self
        has_options = replacement.settings.low_precision or replacement.settings.save_memory
        if not is_unwrapped or cls.forward is not replacement.stock or has_options:
            return None
        plain_norm = replacement.as_plain_norm(module)
        if plain_norm is None:
            return None
        return Shortcut(self._module, forward, cls, replacement.stock, **plain_norm._asdict())

    def _make_block_shortcut(self, module: Module) -> BlockShortcut | None:
        replacement, cls = self.replacement, type(module)
        if replacement.max_inputs > 0 or not self._is_bare(module):
            return None
        code = replacement.originals, replacement.general_forward()
        return BlockShortcut(vars(module)["forward"], cls, cls.forward, *code)

    def refresh(self) -> None:
        """Installs our `forward` if it is missing. A changed class is matched and verified anew."""
        module, old_class = self.module, self._class
        self._class, self._state = type(module), vars(module)
        self.class_call = getattr(type(module), CALL)
        stock = wrappers.stock_class(old_class).forward
        is_changed = self._class is not old_class or stock is not self.verified_forward
        if is_changed or self.replacement.is_outdated():
            settings, cache = self.replacement.settings, self.replacement.cache
            self.set_replacement(match.match_norm_or_block(module, settings, cache))
        if self.failure is None and self.snapshot(module) != self.last_snapshot:
            self._install_forward(module)

    def set_replacement(self, found: Replacement | SkipReason) -> None:
        """Takes the result of a new verification. After a failure, the stock `forward` runs."""
        module = self.module
        self.verified_forward = wrappers.stock_class(type(module)).forward
        failure = found if isinstance(found, SkipReason) else None
        is_changed = failure or self.failure or self.verified_forward is not self.replacement.stock
        if is_changed:
            self.remove_forward(module)
        # Clearing the snapshot makes `refresh` install again and reset `is_bypassed`. A patch that
        # is known to be bypassed keeps its snapshot, since only a call could show that again.
        if is_changed or not self.is_bypassed:
            self._forget()
        self.failure = failure
        if isinstance(found, Replacement):
            self.replacement = found
        else:
            self.disable()

    def disable(self) -> None:
        """Makes our `forward` run the stock code, for any wrapper that still holds on to it."""
        old = self.replacement
        self.replacement = Replacement(old.stock, old.settings, old.cache)

    def _install_forward(self, module: Module) -> None:
        state, is_ours = vars(module), functools.partial(_is_our_forward, module)
        attribute = wrappers.find_forward_attribute(module, is_ours)
        if attribute is None:  # a wrapper that came after us may have ours in its closure
            outermost = state.get("forward", type(module).forward)
            self.is_bypassed = not is_ours(inspect.unwrap(outermost, stop=is_ours))
            return
        previous = state.get(attribute)
        if not is_ours(previous):
            function = wrappers.unbound(previous)
            self.other_kernel = function if wrappers.is_other_kernel(function) else None
            self.added_attribute = attribute if previous is None else None
        state[attribute] = self.forward.__func__ if inspect.isfunction(previous) else self.forward
        self.attribute, self.is_bypassed = attribute, False

    def remove_forward(self, module: Module) -> None:
        """Gives each attribute that holds our `forward` the value that it would have without us."""
        state = vars(module)
        for name, value in list(state.items()):
            if not _is_our_forward(module, value):
                continue
            function = self.other_kernel or value.__wrapped__
            if self.other_kernel is None and name in ("forward", self.added_attribute):
                del state[name]
            elif inspect.isfunction(value):
                state[name] = function
            else:
                state[name] = types.MethodType(function, module)


def patch_of(module: Module) -> Patch | None:
    """Returns the module's patch, if it has one. A shallow copy has the patch of its original."""
    owner = getattr(module.__dict__.get(REPLICATE), "__self__", None)
    return owner if isinstance(owner, Patch) else None


def check_patchable(module: Module) -> SkipReason | None:
    """Returns None if the module has an attribute that our `forward` can go into."""
    is_ours = functools.partial(_is_our_forward, module)
    return _OVERWRITTEN if wrappers.find_forward_attribute(module, is_ours) is None else None


def install(module: Module, replacement: Replacement) -> SkipReason | None:
    """Patches the module, or updates its patch. Returns None if its calls reach `replacement`."""
    patch = patch_of(module)
    if patch is not None and patch.module is module:
        patch.set_replacement(replacement)
    else:
        remove(module)  # a shallow copy drops the patch of its original
        if reason := check_patchable(module):
            return reason
        patch = Patch(module, replacement)
    vars(module).update({CALL: patch.call, REPLICATE: patch.replicate})
    patch.refresh()
    return patch.skip_reason()


def remove(module: Module) -> None:
    """Takes the patch off the module, if it has one."""
    patch = patch_of(module)
    if patch is None:
        return
    patch.remove_forward(module)
    del vars(module)[REPLICATE]
    vars(module).pop(CALL, None)
    if patch.module is module:
        patch.disable()


def unpickle(module: Module, settings: Settings, cache: VerificationCache) -> Patch:
    """Rebuilds a patch. `module` has no attributes yet, so its first call does the verifying."""
    with LOCK:
        found = match.match_class(type(module), settings, cache)
    if isinstance(found, SkipReason):
        found = Replacement(type(module).forward, settings, cache)
    patch = Patch(module, found)
    patch.verified_forward = None
    return patch


def call(self: Patch, /, *args: object, **kwargs: object) -> object:
    """Calls the module, after checking that it has not changed. This is the guard.

    Every eager call of the module pays for this check, so it must stay cheap.
    """
    is_traced = is_dynamo_compiling()
    if not is_traced and self.shortcut and len(args) == 1 and not kwargs:
        output = eager.layer.module_norm(args[0], None, self.shortcut)
        if output is not None:
            return output
    module = self._module()
    if is_traced:
        # After a graph break, all classes would share the few graphs of `call_after_change`.
        if module is not None and self.replacement.max_inputs == 0:
            return self.class_call(module, *args, **kwargs)
    elif (block := self.block_shortcut) and eager.layer.is_bare_block(module, block):
        return block.run(module, *args, **kwargs)
    elif module is not None and self.snapshot(module) == self.last_snapshot:
        return self.class_call(module, *args, **kwargs)
    return self.call_after_change(self.module, args, kwargs)


@functools.lru_cache(_CACHED_CLASSES)
def _guard_for(stock: object) -> types.FunctionType:
    return _copy_function(call, globals())


@functools.lru_cache(_CACHED_CLASSES)
def _forward_for(stock: Callable[..., Tensor]) -> types.FunctionType:
    """Returns the `forward` that we install on the modules whose stock `forward` is `stock`.

    `inspect` and TorchScript must find the source and the globals of `stock` in it. It therefore
    runs with those globals, and its code may name only builtins and the variables of this function.
    """
    names = stock.__code__.co_varnames[1 : stock.__code__.co_argcount]
    resolve = _resolve

    def forward(self: Patch | Module, *args: Any, **kwargs: Any) -> object:
        module, replacement = resolve(self)
        if type(module).forward is not stock and is_outermost(module):
            return type(module).forward(module, *args, **kwargs)
        if replacement is not None and replacement.stock is stock:
            count = len(args) + len(kwargs)
            if 0 < count <= replacement.max_inputs:
                keywords = names[len(args) : count]
                if not kwargs or {*keywords} == {*kwargs}:
                    return replacement.run(module, *args, *[kwargs[name] for name in keywords])
            return replacement.general_forward()(module, *args, **kwargs)
        return stock(module, *args, **kwargs)

    def is_outermost(module: Module) -> bool:
        """Tells whether no wrapper surrounds this function.

        It then hides the class's `forward`, and must follow a change of that. A wrapper, in
        contrast, would have kept calling the old `forward` without us too.
        """
        return getattr(module.__dict__.get("forward"), "__func__", None) is function

    function = _copy_function(forward, stock.__globals__)
    vars(function)["__wrapped__"] = stock
    _FORWARDS.add(function)
    return function


def _copy_function(
    function: Callable[..., object], namespace: dict[str, object]
) -> types.FunctionType:
    """Copies the code object too, because torch.compile keeps only a few graphs for each one."""
    code = function.__code__.replace()
    return types.FunctionType(code, namespace, function.__name__, None, function.__closure__)


def _resolve(owner: Patch | Module) -> tuple[Module, Replacement | None]:
    """Returns the module and its replacement, given the first argument of our `forward`.

    That is usually the patch. But compressed-tensors takes the function out of a bound `forward`,
    and passes it the module.
    """
    if isinstance(owner, Patch):
        patch, module = owner, owner.module
    elif (found := patch_of(owner)) is not None:
        patch, module = found, owner
    else:
        return owner, None
    if patch.is_bypassed and not is_compiling():
        patch.is_bypassed = False
    return module, patch.replacement


def _is_our_forward(module: Module, value: object) -> bool:
    """Tells whether `value` is our `forward` for this module, and not one bound to another."""
    function, owner = wrappers.unbound(value), getattr(value, "__self__", module)
    is_forward = isinstance(function, types.FunctionType) and function in _FORWARDS
    return is_forward and (owner is module or owner is patch_of(module))


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    LOGGER.warning(message)
