"""Recognizes the spellings of the expressions that can be part of a fusion."""

import ast
import functools
import re
from collections.abc import Iterator

from torch import Tensor

# Reading these needs no values, so a deferred tensor answers them itself.
METADATA = frozenset({"shape", "ndim", "dtype", "device", "size", "dim"})
_VIEWS = frozenset({"view", "reshape", "unflatten", "transpose", "permute"})
_ROTATE = re.compile(r"(^|_)rot(ate|$)")
# The analysis does not look inside these, so the variables that they name are never deferred.
_OPAQUE = (
    *(ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.NamedExpr),
    *(ast.Try, getattr(ast, "TryStar", ast.Try), ast.Match, ast.Global, ast.Nonlocal),
)


def is_opaque(node: ast.AST) -> bool:
    return isinstance(node, _OPAQUE)


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes below `node`, including the opaque ones but not what is inside them."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not is_opaque(child):
            yield from walk(child)


def opaque_names(definition: ast.FunctionDef) -> set[str]:
    """Returns the variables that code other than the function's plain statements can reach."""
    names: set[str] = set()
    for node in filter(is_opaque, walk(definition)):
        inner = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            defaults = (default for default in ast.walk(node.args) if isinstance(default, ast.Name))
            inner -= {a.arg for a in node.args.args} - {default.id for default in defaults}
        names |= inner | {*getattr(node, "names", ())}
    return names


def text(node: ast.expr) -> str:
    """Returns the source of a path such as `a.b[0]`, and "" for any other expression."""
    if isinstance(node, ast.Attribute) and (owner := text(node.value)):
        return f"{owner}.{node.attr}"
    if isinstance(node, ast.Subscript) and (owner := text(node.value)):
        return f"{owner}[{ast.unparse(node.slice)}]"
    return node.id if isinstance(node, ast.Name) else ""


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


def positional(definition: ast.FunctionDef) -> list[ast.arg]:
    return [*definition.args.posonlyargs, *definition.args.args]


@functools.lru_cache(maxsize=512)
def named_calls(definition: ast.FunctionDef) -> dict[str, ast.Call]:
    """Returns the longest call of each callee that has a path, by the text of that path."""
    calls = sorted(calls_in(definition), key=lambda call: len(call.args))
    return {text(call.func): call for call in calls if text(call.func)}


@functools.lru_cache(maxsize=512)
def named_operands(definition: ast.FunctionDef) -> dict[str, ast.expr]:
    """Returns the attributes that are operands of arithmetic, by the text of their path."""
    sums = (node for node in walk(definition) if isinstance(node, ast.BinOp))
    sides = (side for node in sums for side in (node.left, node.right))
    return {text(side): side for side in sides if isinstance(side, ast.Attribute) and text(side)}


@functools.lru_cache(maxsize=512)
def loops_in(definition: ast.FunctionDef) -> list[ast.For]:
    return [node for node in walk(definition) if isinstance(node, ast.For)]


def last_name(node: ast.expr) -> str:
    """Returns "c" for `a.b.c`, for `c` and for `c[0]`."""
    if isinstance(node, ast.Subscript):
        return last_name(node.value)
    return getattr(node, "attr", getattr(node, "id", ""))


def has_plain_arguments(call: ast.Call, count: int) -> bool:
    """Tells whether a call has exactly `count` positional arguments, and nothing else."""
    is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    return len(call.args) == count and not call.keywords and not is_starred


def changes_in_place(call: ast.Call) -> bool:
    """Tells whether a call follows a convention of torch for changing a tensor or a mode."""
    keywords = {keyword.arg for keyword in call.keywords}
    name = last_name(call.func)
    return name.endswith("_") or name.startswith("set_") or bool(keywords & {"out", "inplace"})


def is_tensor_method(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and hasattr(Tensor, call.func.attr)


def is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value == 1


def cast_operands(call: ast.Call) -> list[ast.expr] | None:
    """Returns the tensor, the method's name and its argument for `.float`, `.to` and `.type_as`."""
    if not isinstance(call.func, ast.Attribute):
        return None
    start, method = [call.func.value, ast.Constant(call.func.attr)], call.func.attr
    if method in ("float", "to", "type_as") and has_plain_arguments(call, int(method != "float")):
        return [*start, *call.args]
    if method == "to" and not call.args and [k.arg for k in call.keywords] == ["dtype"]:
        return [*start, call.keywords[0].value]
    return None


def view_operands(call: ast.Call) -> list[ast.expr] | None:
    """Returns the tensor, the method's name and its arguments for a reshape or a transpose."""
    if isinstance(call.func, ast.Attribute) and call.func.attr in _VIEWS and not call.keywords:
        return [call.func.value, ast.Constant(call.func.attr), *call.args]
    return None


def halved_tensor(node: ast.expr) -> ast.expr | None:
    """Returns `x` for `x.chunk(2, dim=-1)` and for `torch.chunk(x, 2, dim=-1)`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    is_function = ast.unparse(node.func) == "torch.chunk"
    operands = [*([] if is_function else [node.func.value]), *node.args, *node.keywords]
    rest = ", ".join(map(ast.unparse, operands[1:]))
    is_halved = node.func.attr == "chunk" and rest in ("2, -1", "2, dim=-1", "chunks=2, dim=-1")
    return operands[0] if is_halved and isinstance(operands[0], ast.expr) else None


def rotation_operands(node: ast.BinOp) -> list[ast.expr] | None:
    """Returns `x`, `cos`, `rotate` and `sin` for `x * cos + rotate(x) * sin`."""
    first, second = node.left, node.right
    if not (isinstance(first, ast.BinOp) and isinstance(second, ast.BinOp)):
        return None
    if [type(part.op) for part in (first, node, second)] != [ast.Mult, ast.Add, ast.Mult]:
        return None
    x, rotated = first.left, second.left
    if not (isinstance(x, ast.Name) and isinstance(rotated, ast.Call)):
        return None
    is_rotation = _ROTATE.search(last_name(rotated.func)) and has_plain_arguments(rotated, 1)
    if not is_rotation or ast.unparse(rotated.args[0]) != x.id:
        return None
    return [x, first.right, rotated.func, second.right]
