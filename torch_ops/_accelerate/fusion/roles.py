"""Looks up what the names in a function refer to, for one module, without running any of its code.

A role only decides which expressions are rewritten. The rewritten code checks again at each call.
"""

import ast
import enum
import functools
import inspect
import operator
import re
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

from torch.nn import Module, ModuleList, Sequential

from torch_ops._accelerate.fusion import activations, members, syntax
from torch_ops._accelerate.libraries.torch_nn import GroupNorm
from torch_ops._accelerate.replacement import VerificationCache, qualified_name
from torch_ops._core import compat

_ACTIVATION = re.compile(r"(^|_)act(iv|_|\d|$)|nonlin|[gs][ei]lu|swish", re.IGNORECASE)
_ACTIVATION_CLASS = re.compile(r"GELU|SiLU|Swish", re.IGNORECASE)
_ROPE = re.compile(r"appl.*(rot|rope)|(rot|rope).*appl|^_?rope$|liger_rotary", re.IGNORECASE)
# These include the layers of LoRA and of the quantization libraries.
_PROJECTION = re.compile(r"Linear|Conv\d|DropPath")
_BUILTINS = frozenset(
    {
        "len",
        "int",
        "float",
        "bool",
        "min",
        "max",
        "range",
        "tuple",
        "list",
        "isinstance",
        "getattr",
        "hasattr",
    }
)
_LIGER_GATED = re.compile(r"_swiglu_dispatch|Liger(SiLU|GELU)MulFunction\.apply")


class Role(enum.Flag):
    NONE = 0
    NORM = enum.auto()
    GROUP_NORM = enum.auto()
    ACTIVATION = enum.auto()
    LAYER = NORM | GROUP_NORM | ACTIVATION
    OTHER = enum.auto()  # any other module or function
    NUMBER = enum.auto()
    READS = enum.auto()  # It is known to change no tensor in place.
    WRITTEN_OUT = enum.auto()  # an activation of several ops, for which torch has a single one
    ROPE = enum.auto()
    GATED_ACTIVATION = enum.auto()  # another library's kernel
    MODULATES = enum.auto()  # a function that modulates its first argument
    FUSES_INSIDE = enum.auto()  # a function that has fusions of its own


class Scope:
    """The objects that a function can name, given the `bound` values of some of its parameters."""

    def __init__(
        self,
        function: FunctionType,
        definition: ast.FunctionDef,
        bound: Mapping[str, object],
        cache: VerificationCache,
    ) -> None:
        code = function.__code__
        self.globals, self.bound, self.cache = function.__globals__, bound, cache
        self.locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.loops = {
            loop.target.id: loop.iter
            for loop in syntax.loops_in(definition)
            if isinstance(loop.target, ast.Name)
        }

    def resolve(self, node: ast.expr) -> object:
        """Returns the object that a path refers to, or None if that is not known."""
        if isinstance(node, ast.Name):
            is_local = node.id in self.locals
            return (self.bound if is_local else self.globals).get(node.id)
        if isinstance(node, ast.Attribute):
            return attribute(self.resolve(node.value), node.attr)
        return None

    def alternatives(self, node: ast.expr) -> list[object]:
        """Returns all that a callee may be. None stands for an unknown one.

        An item of a list of modules may be any of them. A missing attribute can be nothing.
        """
        container = None
        if isinstance(node, ast.Subscript):
            container = self.resolve(node.value)
        elif isinstance(node, ast.Name) and node.id in self.loops:
            container = self.resolve(self.loops[node.id])
        if not isinstance(container, Sequential | ModuleList):
            found = self.resolve(node)
            is_known = isinstance(node, ast.Attribute) and self.resolve(node.value) is not None
            return [] if found is None and is_known else [found]
        children: list[object] = [*compat.tables_of(container).children.values()]
        index = getattr(getattr(node, "slice", None), "value", None)
        return children[index : index + 1] if type(index) is int else children

    def role(self, call: ast.Call) -> Role:
        name, callees = syntax.last_name(call.func), self.alternatives(call.func)
        if _LIGER_GATED.fullmatch(syntax.text(call.func)):
            return Role.GATED_ACTIVATION | Role.READS
        is_function = not isinstance(members.function_of(next(iter(callees), None)), Module)
        if _ROPE.search(name) and is_function and len(call.args) + len(call.keywords) > 1:
            return Role.ROPE | Role.READS
        if "norm" in name and callees in ([], [None]):  # It may be any norm, or never be called.
            return Role.NORM | Role.READS
        if callees == [None] and syntax.text(call.func) in _BUILTINS - self.locals:
            return Role.READS
        role = functools.reduce(operator.or_, (_role_of(c, name) for c in callees), Role.NONE)
        reads = callees and all(self.only_reads(c, name, len(call.args)) for c in callees)
        if role is Role.ACTIVATION and all(map(self.is_written_out, callees)):
            role |= Role.WRITTEN_OUT
        return role | Role.READS if reads else role

    def is_written_out(self, callee: object) -> bool:
        activation = activations.identify(callee, None, self.cache)
        return activation is not None and not (activation.is_one_op or activation.is_in_place)

    def only_reads(self, callee: object, name: str, arguments: int) -> bool:
        """Tells whether a call with that many positional `arguments` changes no tensor in place."""
        if isinstance(callee, Module):
            if members.replacement_of(callee) or _PROJECTION.search(type(callee).__name__):
                return True
            if qualified_name(type(callee).forward).startswith("torch.nn."):
                inner = (self.only_reads(child, "", 1) for child in callee.children())
                return not getattr(callee, "inplace", False) and all(inner)
        elif str(getattr(callee, "__module__", "")).partition(".")[0] in ("torch", "math"):
            code = getattr(callee, "__code__", None)
            return code is None or "inplace" not in code.co_varnames[:arguments]
        if _role_of(callee, name) is not Role.ACTIVATION:
            return False
        activation = activations.identify(callee, None, self.cache)
        return activation is not None and not activation.is_in_place


def attribute(owner: object, name: str) -> object:
    """Reads an attribute, unless that would run a property or a parametrization."""
    if owner is None or isinstance(owner, ModuleType):
        return vars(owner).get(name) if owner else None
    if isinstance(owner, Module) and name in (children := compat.tables_of(owner).children):
        return children[name]
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, staticmethod):
        return found.__func__
    is_method = isinstance(found, FunctionType) and name not in getattr(owner, "__dict__", ())
    return MethodType(found, owner) if is_method and not isinstance(owner, type) else found


def _role_of(callee: object, name: str) -> Role:
    if isinstance(callee, Module):
        if (norm := members.replacement_of(callee)) is not None:
            return Role.GROUP_NORM if isinstance(norm, GroupNorm) else Role.NORM
        tables = compat.tables_of(callee)
        is_named = _ACTIVATION.search(name) or _ACTIVATION_CLASS.search(type(callee).__name__)
        is_stateless = not (tables.children or tables.parameters) and "dropout" not in name
        return Role.ACTIVATION if is_named and is_stateless else Role.OTHER
    if not isinstance(callee, FunctionType | BuiltinFunctionType | MethodType):
        return Role.NONE if callee is None else Role.OTHER
    is_named = _ACTIVATION.search(name) or _ACTIVATION_CLASS.search(callee.__name__)
    return Role.ACTIVATION if is_named else Role.OTHER
