"""Follows deferred values through the statements of a function, in the order of execution.

It finds the values of which someone could tell that they were deferred. There are two cases:

- The value is used after its operands may have been changed in place, or after a `with` block has
  begun or ended. If a call is the cause, it is enough to compute the value just before that call.
- The value is handed to other code after it went into a fusion. A gradient with respect to it would
  then lack the part that flows through that fusion.
"""

import ast
from collections.abc import Collection, Iterable, Sequence

from torch_ops._accelerate.fusion import syntax
from torch_ops._accelerate.fusion.source import Site
from torch_ops._accelerate.fusion.values import Kind, Pending, Value, Variables, merged

# A call, and the site of a deferred value that has to be computed before it.
Flush = tuple[ast.AST, ast.AST]


class Walk:
    """One pass over a function, given the sites that are `deferred`. None stands for all."""

    def __init__(
        self,
        definition: ast.FunctionDef,
        deferred: Collection[ast.AST] | None,
        flushes: Collection[Flush],
    ) -> None:
        self.deferred, self.flushes = deferred, flushes
        self.opaque_names = syntax.opaque_names(definition)
        self.sites: dict[ast.AST, Site] = {}
        self.forced: set[ast.AST] = set()
        self.unsafe: set[ast.AST] = set()
        self.wanted_flushes: set[Flush] = set()
        self.has_spoiled = False
        self.leaving_loop: list[Variables | None] = []
        parameters = (a.arg for a in ast.walk(definition.args) if isinstance(a, ast.arg))
        self.variables = Variables(dict.fromkeys(parameters, Value()))

    # Statements

    def block(self, body: Sequence[ast.stmt], start: Variables) -> Variables | None:
        """Runs statements, and returns the variables at their end if that can be reached."""
        self.variables = Variables(start)
        return self.variables if all(map(self.statement, body)) else None

    def go_on_with(self, *branches: Variables | None) -> bool:
        variables = merged(*branches)
        self.variables = Variables() if variables is None else variables
        return variables is not None

    def statement(self, node: ast.stmt) -> bool:
        """Runs a statement, and tells whether the next one can be reached."""
        if isinstance(node, ast.Assign) and len(node.targets) == 1:
            self.assign(node.targets[0], node.value)
        elif isinstance(node, ast.If):
            self.need(node.test)
            start = self.variables
            return self.go_on_with(self.block(node.body, start), self.block(node.orelse, start))
        elif isinstance(node, ast.For | ast.While):
            return self.loop(node)
        elif isinstance(node, ast.With):
            self.need_children(node.items)
            self.spoil(node)
            is_reached = self.go_on_with(self.block(node.body, self.variables))
            self.spoil(node)
            return is_reached
        elif isinstance(node, ast.AugAssign):
            self.need_children([node.value, node.target])
            if isinstance(node.target, ast.Name):
                self.unsafe |= {p.site for p in self.variables.get(node.target.id, Value()).pending}
            if not isinstance(node.value, ast.Tuple | ast.List):
                self.spoil(node)
        elif isinstance(node, ast.Break | ast.Continue):
            self.spoil(node)  # It may leave a `with` block.
            self.leaving_loop.append(self.variables)
            return False
        elif isinstance(node, ast.Assign):
            value = self.need(node.value)
            for target in node.targets:
                self.store(target, value)
        elif isinstance(node, ast.AnnAssign):
            if node.value is not None:
                self.assign(node.target, node.value)
        elif syntax.is_opaque(node):
            if not isinstance(node, ast.FunctionDef):
                self.spoil(node)
        elif isinstance(node, ast.Delete):
            self.need_children(
                target for target in node.targets if not isinstance(target, ast.Name)
            )
            for target in node.targets:
                self.variables.pop(syntax.text(target), None)
        else:
            self.need_children(ast.iter_child_nodes(node))
        return not isinstance(node, ast.Return | ast.Raise)

    def loop(self, node: ast.For | ast.While) -> bool:
        if isinstance(node, ast.For):
            self.need(node.iter)
        outer, self.leaving_loop = self.leaving_loop, []
        before = None
        while self.variables != before:
            before = Variables(self.variables)
            if isinstance(node, ast.For):
                self.store(node.target, Value())
            else:
                self.need(node.test)
            self.go_on_with(before, self.block(node.body, self.variables), *self.leaving_loop)
        self.leaving_loop, end = outer, self.variables
        return self.go_on_with(end, self.block(node.orelse, end))

    def assign(self, target: ast.expr, source: ast.expr) -> None:
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        if not all(isinstance(n, ast.Name) and n.id not in self.opaque_names for n in names):
            self.store(target, self.need(source))
        elif isinstance(target, ast.Name):
            value = self.evaluate(source)
            if isinstance(source, ast.Name) and value.pending:
                value = self.variables[source.id] = value._replace(origin=value.origin or source)
            self.store(target, value)
        elif isinstance(source, ast.Tuple) and len(source.elts) == len(names):
            for name, value in zip(names, self.evaluate_all(source.elts), strict=True):
                self.store(name, value)
        elif len(names) == 2 and (x := syntax.halved_tensor(source)) and self.is_deferred(source):
            self.need(x)
            self.sites[source] = Site("halves", [x])
            half = Pending(Kind.HALF, source, frozenset({source}))
            self.store(target, Value(frozenset({half})))
        else:
            self.store(target, self.need(source))

    def store(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self.store(part, value)
        elif isinstance(target, ast.Starred):
            self.store(target.value, value)
        else:
            self.need_children(ast.iter_child_nodes(target))
            if isinstance(target, ast.Subscript) or syntax.last_name(target) == "data":
                self.spoil(target)

    # What happens to deferred values

    def spoil(self, node: ast.AST) -> None:
        """Notes that `node` may change any tensor, since any two may share their memory."""
        self.has_spoiled = True
        self.variables.change(lambda p: not p.is_computed and p.spoiler is None, spoiler=node)

    def use(self, pendings: Iterable[Pending]) -> None:
        for pending in pendings:
            if pending.spoiler is not None:
                self.unsafe.add(pending.site)
                self.wanted_flushes.add((pending.spoiler, pending.site))

    def flush(self, call: ast.Call) -> None:
        """Has `call` compute the variables that it would spoil, once it has all its arguments."""
        names: list[ast.expr] = []
        for name, value in list(self.variables.items()):
            is_wanted = any((call, pending.site) in self.flushes for pending in value.pending)
            if is_wanted and isinstance(name, str) and not value.may_be_unbound:
                self.use(value.pending)
                self.compute(name)
                names.append(ast.Name(name, ast.Load()))
        if names:
            operands = [ast.Tuple(names, ast.Load()), call.func, *call.args]
            self.sites[call] = Site("compute_and_call", operands, call.keywords)

    def compute(self, name: str) -> None:
        """Notes that whichever deferred value the variable holds has been computed."""
        origin = self.variables.get(name, Value()).origin
        for key, value in self.variables.items():
            is_alias = origin is not None and value.origin is origin
            if is_alias or name == (key.id if isinstance(key, ast.Name) else key):
                computed = frozenset(p._replace(is_computed=True) for p in value.pending)
                self.variables[key] = value._replace(pending=computed)

    def force(self, node: ast.AST, value: Value, escapes: bool = True) -> Value:
        """Has the value of `node` computed. If it `escapes`, other code can keep the tensor."""
        if value.pending:
            self.forced.add(node)
        self.use(value.pending)
        self.unsafe |= {p.site for p in value.pending if escapes and p.is_absorbed}
        if len({pending.site for pending in value.pending}) == 1 and not value.may_be_other:
            site = next(iter(value.pending)).site
            chain = frozenset.intersection(*(pending.chain for pending in value.pending))
            self.variables.change(
                lambda p: p.site is site or (p.kind is Kind.SUM and p.site in chain),
                is_computed=True,
            )
        if isinstance(node, ast.Name) and value.pending:
            self.compute(node.id)
        return Value()

    def is_deferred(self, node: ast.AST) -> bool:
        return self.deferred is None or node in self.deferred

    # Expressions

    def need(self, node: ast.expr) -> Value:
        """Evaluates an expression whose value goes to code that needs a real tensor."""
        return self.force(node, self.evaluate(node))

    def need_children(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            if isinstance(node, ast.expr):
                self.need(node)
            else:
                self.need_children(ast.iter_child_nodes(node))

    def evaluate_all(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Evaluates in order. The later expressions can spoil the values of the earlier ones."""
        for node in nodes:
            value = self.evaluate(node)
            self.variables[node] = value
        return [self.variables.pop(node) for node in nodes]

    def evaluate(self, node: ast.expr) -> Value:
        raise NotImplementedError
