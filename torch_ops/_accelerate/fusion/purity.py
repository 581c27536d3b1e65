"""Tells whether a function's results on test inputs also hold for its later calls."""

import dis
import re
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

# A module or a class from anywhere else may hold a setting.
_LIBRARIES = frozenset({"torch", "math", "functools", "typing", "einops", "liger_kernel"})
_RANDOM = re.compile(r"training|rand|drop|bernoulli|normal_|uniform|noise|rrelu|gumbel")
_WRITES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"})


def with_helpers(function: FunctionType) -> list[FunctionType]:
    """Returns `function`, and the functions of its own file that it calls."""
    found, names = [function], function.__globals__
    for caller in found:  # The list grows during the loop.
        for value in _globals_of(caller):
            if (
                isinstance(value, FunctionType)
                and value.__globals__ is names
                and value not in found
            ):
                found.append(value)
    return found


def has_state(function: FunctionType) -> bool:
    """Tells whether the function or a helper reads a variable outside itself, or sets anything."""
    for part in with_helpers(function):
        if {*part.__code__.co_freevars} - {"__class__"}:
            return True
        if not all(map(_is_stateless, _globals_of(part))):
            return True
        for step in dis.get_instructions(part):
            if step.opname in _WRITES and step.argval not in part.__code__.co_cellvars:
                return True
    return False


def may_be_random(function: FunctionType) -> bool:
    """Such a function must not even be tried, since that would move the caller's random state."""
    names = (name for part in with_helpers(function) for name in part.__code__.co_names)
    return any(map(_RANDOM.search, names))


def constants(function: FunctionType) -> list[object]:
    found = [value for code in _codes(function.__code__) for value in code.co_consts]
    return [v for v in (*found, *(function.__defaults__ or ())) if not isinstance(v, CodeType)]


def _is_stateless(value: object) -> bool:
    if isinstance(value, ModuleType | type):
        name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        return name.partition(".")[0] in _LIBRARIES
    return isinstance(value, FunctionType | BuiltinFunctionType)


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of the comprehensions and functions inside it."""
    yield code
    for constant in code.co_consts:
        yield from _codes(constant) if isinstance(constant, CodeType) else ()


def _globals_of(function: FunctionType) -> list[object]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return [function.__globals__[name] for name in used if name in function.__globals__]
