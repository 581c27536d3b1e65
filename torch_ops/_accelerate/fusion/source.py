"""Reads the syntax tree of a function, and compiles a copy with some expressions replaced."""

import __future__

import ast
import functools
import inspect
import linecache
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

# The name under which rewritten code knows its `Fuser`.
_FUSER = "_torch_ops_fuser"
# Its own name would hide a global of that name, once the function is nested in another.
_RENAMED = "_torch_ops_rewritten"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# These would show a function's variables, and so its deferred values, to other code.
_SEES_VARIABLES = frozenset({"locals", "vars", "eval", "exec", "currentframe", "_getframe"})


class Site(NamedTuple):
    """A call of the `Fuser` that stands for an expression. It evaluates the same operands."""

    method: str
    operands: Sequence[ast.expr]
    keywords: Sequence[ast.keyword] = ()


class Source(NamedTuple):
    code: CodeType
    definition: ast.FunctionDef
    # The statement of the file that contains the definition, after the file's imports.
    statements: tuple[ast.stmt, ...]


def read(function: FunctionType) -> Source | None:
    """Returns the source of `function`, or None if there is none that compiles to its code."""
    code = function.__code__
    if code.co_flags & _SUSPENDS or _SEES_VARIABLES.intersection(code.co_names):
        return None
    linecache.lazycache(code.co_filename, function.__globals__)
    return _read(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _read(code: CodeType, filename: str) -> Source | None:
    tree = _parse("".join(linecache.getlines(filename)))
    line = code.co_firstlineno
    outer = next((s for s in tree if _first_line(s) <= line <= (s.end_lineno or 0)), None)
    for node in () if outer is None else ast.walk(outer):
        if outer and isinstance(node, ast.FunctionDef) and _first_line(node) == line:
            # Python compiles a call of an imported name in a special way. A notebook compiles each
            # statement by itself, and so without the imports.
            for statements in ((*_imports(tree), outer), (outer,)):
                if _compile(statements, code, code.co_name) == code:
                    return Source(code, node, statements)
    return None


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):
        return []


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _imports(nodes: Collection[ast.AST]) -> Iterator[ast.stmt]:
    """Yields the imports at the top level of a file, also those inside an `if` or a `try`."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield node
        elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _imports(list(ast.iter_child_nodes(node)))


def _compile(statements: Sequence[ast.stmt], like: CodeType, name: str) -> CodeType | None:
    """Compiles statements without running them, and returns the code that is in `like`'s place."""
    flags = like.co_flags & __future__.annotations.compiler_flag
    try:
        module = ast.Module(list(statements), [])
        found: list[CodeType] = [compile(module, like.co_filename, "exec", flags, True)]
    except SyntaxError:
        return None
    for code in found:  # The list grows during the loop.
        if (code.co_name, code.co_firstlineno) == (name, like.co_firstlineno):
            return code
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return None


def rewrite(source: Source, sites: Mapping[ast.AST, Site], forced: Collection[ast.AST]) -> CodeType:
    """Compiles the function with `sites` replaced, and `Fuser.value` called on all of `forced`."""

    def call(site: Site, place: ast.AST) -> ast.AST:
        method = ast.Attribute(ast.Name(_FUSER, ast.Load()), site.method, ast.Load())
        return ast.copy_location(ast.Call(method, [*site.operands], [*site.keywords]), place)

    def copy(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return [copy(part) for part in node]
        if not isinstance(node, ast.AST):
            return node
        if (site := sites.get(node)) is not None:
            new: Any = call(Site(site.method, copy(site.operands), copy(site.keywords)), node)
        else:
            fields = {name: copy(value) for name, value in ast.iter_fields(node)}
            new = ast.copy_location(type(node)(**fields), node)
        if node is source.definition:
            # An enclosing function makes the fuser a free variable, so that no global is needed.
            outer: Any = ast.parse(f"def _enclosing({_FUSER}): pass").body[0]
            outer.body, new.name = [new], _RENAMED
            return outer
        return call(Site("value", [new]), node) if node in forced else new

    statements = [*source.statements[:-1], ast.fix_missing_locations(copy(source.statements[-1]))]
    code = _compile(statements, source.code, _RENAMED)
    assert code is not None and {*code.co_freevars} <= {_FUSER, *source.code.co_freevars}
    return code.replace(co_name=source.code.co_name)


def with_fuser(function: FunctionType, code: CodeType, fuser: object) -> FunctionType:
    """Returns a function that runs rewritten `code` in the surroundings of `function`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells[_FUSER] = CellType(fuser)
    return _copy(function, code, tuple(cells[name] for name in code.co_freevars))


def decorated(wrapper: FunctionType) -> FunctionType | None:
    """Returns the function that a decorator's `wrapper` calls, if `around` can exchange it."""
    inner = vars(wrapper).get("__wrapped__")
    is_held = any(_holds(cell, inner) for cell in wrapper.__closure__ or ())
    return inner if is_held and isinstance(inner, FunctionType) else None


def around(wrapper: FunctionType, inner: FunctionType) -> FunctionType:
    """Copies a decorator's `wrapper`, so that it calls `inner` instead."""
    old, new = decorated(wrapper), CellType(inner)
    cells = tuple(new if _holds(cell, old) else cell for cell in wrapper.__closure__ or ())
    return _copy(wrapper, wrapper.__code__, cells)


def _holds(cell: CellType, value: object) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _copy(function: FunctionType, code: CodeType, cells: tuple[CellType, ...]) -> FunctionType:
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    new.__kwdefaults__, new.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(new).update(vars(function))
    return new
