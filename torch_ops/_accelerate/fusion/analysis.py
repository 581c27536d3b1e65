"""Works out the rewritten code of a function and of those that it calls, for one module."""

import ast
import functools
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch.nn import Module

from torch_ops._accelerate.fusion import flow, roles, source, syntax
from torch_ops._accelerate.fusion.roles import Role, Scope
from torch_ops._accelerate.fusion.source import Source
from torch_ops._accelerate.fusion.values import Pattern
from torch_ops._accelerate.replacement import VerificationCache

# The number of calls that are followed from a `forward`.
_DEEPEST = 3
# The experts of transformers pick their implementation at each call, and all of those call this.
_EXPERTS_METHOD = "_apply_gate"


class Rewrite(NamedTuple):
    """Describes the fused form of `function`. It refers to no module."""

    function: Any  # mypy would take a field of FunctionType for a method
    target: Any  # `function` or the one inside its decorators, whose code is replaced
    original: CodeType
    code: CodeType
    takes_norm: bool  # Its first argument may be a deferred norm.
    callees: tuple["Rewrite", ...]


class Found(NamedTuple):
    pattern: Pattern
    callees: Sequence[object]  # all that the norm or the activation in it may be


class Analysis:
    """Looks for `patterns`, and collects in `found` the places where they are."""

    def __init__(self, patterns: frozenset[Pattern], cache: VerificationCache) -> None:
        self.patterns, self.cache = patterns, cache
        self.found: list[Found] = []
        self.failure: str | None = None  # why the outermost function could not be analysed
        self._callers: list[FunctionType] = []

    def rewrite(
        self, callee: object, args: Sequence[object], takes_norm: bool = False
    ) -> Rewrite | None:
        """Returns the rewrite for a call with `args`, of which None stands for an unknown one."""
        function, receivers = unbind(callee)
        if function is None or is_nested(function):
            return None
        if function in self._callers or len(self._callers) > _DEEPEST:
            return None
        self._callers.append(function)
        try:
            for target in _layers(function, takes_norm):
                normed = len(receivers) if takes_norm else None
                if result := self._rewrite(target, (*receivers, *args), normed):
                    return result._replace(function=function)
            return None
        except Exception as error:  # A model's code may be anything, and runs without this.
            self.failure = f"the analysis of its code failed with {error!r}"
            return None
        finally:
            self._callers.pop()

    def _rewrite(
        self, function: FunctionType, args: Sequence[object], normed: int | None
    ) -> Rewrite | None:
        code = source.read(function)
        if code is None:
            if len(self._callers) == 1:
                self.failure = "the source of its forward cannot be read"
            return None
        definition = code.definition
        names = [parameter.arg for parameter in syntax.positional(definition)]
        scope = Scope(function, definition, dict(zip(names, args, strict=False)), self.cache)
        found_roles: dict[str, Role] = {}
        callees: list[Rewrite] = []
        for text, call in syntax.named_calls(definition).items():
            role = scope.role(call)
            if (role in (Role.NONE, Role.OTHER) or Role.ROPE in role) and normed is None:
                role = self._follow(call, scope, role, callees)
            if role:
                found_roles[text] = role
        for text, operand in syntax.named_operands(definition).items():
            if isinstance(scope.resolve(operand), int | float):
                found_roles[text] = Role.NUMBER
        key = tuple(found_roles.items())
        if (compiled := _compile(code, key, self.patterns, normed)) is None:
            return None
        calls = syntax.named_calls(definition)
        for pattern, name in compiled[1]:
            alternatives = scope.alternatives(calls[name].func) if name else [None]
            self.found += [Found(pattern, alternatives)] if alternatives else []
        return Rewrite(
            function, function, function.__code__, compiled[0], normed is not None, tuple(callees)
        )

    def _follow(self, call: ast.Call, scope: Scope, role: Role, callees: list[Rewrite]) -> Role:
        """Looks for fusions inside a callee that is neither a module nor one of torch's."""
        callee = scope.resolve(call.func)
        args = [scope.resolve(argument) for argument in call.args]
        if Role.ROPE in role and not isinstance(callee, MethodType):
            return role
        owners = [*unbind(callee)[1], *args]
        if callee is None and args and isinstance(call.func, ast.Name):
            callee, args = roles.attribute(args[0], _EXPERTS_METHOD), []
        function = unbind(callee)[0]
        if function is None:
            return role & Role.OTHER
        is_nearby = function.__globals__ is scope.globals or "modulat" in function.__name__
        may_modulate = is_nearby and len(args) > 1 and Pattern.MODULATED_NORM in self.patterns
        # What this finds counts only if the caller passes a norm, which the caller's plan tells.
        inner = Analysis(self.patterns, self.cache)
        if may_modulate and (rewrite := inner.rewrite(callee, args, True)):
            callees.append(rewrite)
            return Role.MODULATES | Role.READS
        known = {id(value) for value in scope.bound.values() if value is not None}
        gets_module = not known.isdisjoint(map(id, owners))
        if gets_module and (rewrite := self.rewrite(callee, args)):
            callees.append(rewrite)
            return Role.FUSES_INSIDE
        return Role.OTHER


def unbind(callee: object) -> tuple[FunctionType | None, tuple[object, ...]]:
    """Returns the Python function that a call runs, and the arguments that it gets first."""
    if isinstance(callee, MethodType):
        function, receivers = callee.__func__, (callee.__self__,)
    elif isinstance(callee, FunctionType):
        return callee, ()
    elif isinstance(callee, Module | type) or not callable(callee):
        return None, ()
    else:  # such as an attention processor of diffusers
        function, receivers = type(callee).__call__, (callee,)
    return (function, receivers) if isinstance(function, FunctionType) else (None, ())


def is_nested(function: FunctionType) -> bool:
    """A nested `def` makes a new function each time, so its rewrite could not be remembered."""
    return function.__qualname__.split(".")[-2:-1] == ["<locals>"]


def _layers(function: FunctionType, takes_norm: bool) -> Iterator[FunctionType]:
    """Yields `function` and those inside its decorators, except wrappers that only pass `*args`."""
    layer: FunctionType | None = function
    while layer is not None:
        if layer.__code__.co_argcount:
            yield layer
        layer = None if takes_norm else source.decorated(layer)


@functools.lru_cache(maxsize=1024)
def _compile(
    code: Source,
    found_roles: tuple[tuple[str, Role], ...],
    patterns: frozenset[Pattern],
    normed: int | None,
) -> tuple[CodeType, frozenset[flow.Finding]] | None:
    definition, parameters = code.definition, syntax.positional(code.definition)
    if normed is not None and normed >= len(parameters):
        return None
    parameter = None if normed is None else parameters[normed]
    plan = flow.plan(definition, dict(found_roles), patterns, parameter)
    return plan and (source.rewrite(code, plan.sites, plan.forced), plan.findings)
