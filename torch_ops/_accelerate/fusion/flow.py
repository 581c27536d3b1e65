"""Decides which expressions of a function go to the `Fuser`, and which of their values may wait.

The analysis runs through the syntax tree in the order of execution. It begins by assuming that
every candidate is deferred, and is repeated with fewer until two conditions hold. Each deferred
value leads to a fusion. And nobody can tell that it was deferred, which rules out two cases:

- It is used after its operands may have been changed in place, or after a `with` block has begun
  or ended. If a call is the cause, it is enough to compute the value just before that call.
- It is handed to other code after it went into a fusion. A gradient with respect to it would then
  lack the part that flows through that fusion.
"""

import ast
import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch_ops._accelerate.fusion import syntax
from torch_ops._accelerate.fusion.roles import Role
from torch_ops._accelerate.fusion.source import Site
from torch_ops._accelerate.fusion.values import (
    Kind,
    Pattern,
    Pending,
    Value,
    Variables,
    either,
    merged,
)

# A call, and the site of a deferred value that has to be computed before it.
_Flush = tuple[ast.AST, ast.AST]
_READS_ONLY = Role.NORM | Role.GROUP_NORM | Role.ROPE | Role.READS


class Finding(NamedTuple):
    pattern: Pattern
    callee: str | None  # the norm or activation in it, as the code names it


class Plan(NamedTuple):
    sites: Mapping[ast.AST, Site]
    forced: Collection[ast.AST]  # the expressions that may be deferred where a tensor is needed
    findings: frozenset[Finding]


def plan(
    definition: ast.FunctionDef,
    roles: Mapping[str, Role],
    patterns: Collection[Pattern],
    normed: ast.arg | None = None,
) -> Plan | None:
    """Returns how to rewrite a function for `patterns`, or None if it has none of them.

    `normed` is a parameter in which the caller may pass a deferred norm.
    """
    active: set[ast.AST] | None = None
    deferred: set[ast.AST] | None = None
    flushes: set[_Flush] = set()
    while True:
        run = _Run(definition, roles, patterns, active, deferred, flushes, normed)
        if (run.useful, run.useful_deferred) != (active, deferred):
            active, deferred = run.useful, run.useful_deferred
        elif not run.wanted_flushes <= flushes:
            flushes |= run.wanted_flushes
        elif run.unsafe & run.useful_deferred:
            deferred = run.useful_deferred - run.unsafe
        elif run.sites and (normed is None or normed in run.useful_deferred):
            at_once = {n for n in run.forced if n in run.sites and run.sites[n].method == "norm"}
            sites = run.sites | {n: run.sites[n]._replace(method="norm_now") for n in at_once}
            return Plan(sites, run.forced - at_once, frozenset(run.findings))
        else:
            return None


class _Run:
    """One pass over a function, given the `active` sites and those of them that are `deferred`."""

    def __init__(
        self,
        definition: ast.FunctionDef,
        roles: Mapping[str, Role],
        patterns: Collection[Pattern],
        active: Collection[ast.AST] | None,
        deferred: Collection[ast.AST] | None,
        flushes: Collection[_Flush],
        normed: ast.arg | None,
    ) -> None:
        self.roles, self.patterns, self.active, self.deferred = roles, patterns, active, deferred
        self.opaque_names = syntax.opaque_names(definition)
        self.sites: dict[ast.AST, Site] = {}
        self.forced: set[ast.AST] = set()
        self.findings: set[Finding] = set()
        self.useful: set[ast.AST] = set()
        self.useful_deferred: set[ast.AST] = set()
        self.unsafe: set[ast.AST] = set()
        self.flushes = flushes
        self.wanted_flushes: set[_Flush] = set()
        self.leaving_loop: list[Variables | None] = []
        parameters = (a.arg for a in ast.walk(definition.args) if isinstance(a, ast.arg))
        self.variables = Variables({name: Value(frozenset({name})) for name in parameters})
        if normed and normed.arg not in self.opaque_names and (not deferred or normed in deferred):
            memory = frozenset({normed.arg})
            pending = Pending(Kind.NORMED, normed, frozenset({normed}), memory)
            self.variables[normed.arg] = Value(memory, frozenset({pending}))
        self.block(definition.body, self.variables)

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
        items = self.need(node.iter) if isinstance(node, ast.For) else Value()
        outer, self.leaving_loop = self.leaving_loop, []
        before = None
        while self.variables != before:
            before = Variables(self.variables)
            if isinstance(node, ast.For):
                self.store(node.target, items)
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
            self.store(target, self.evaluate(source))
        elif isinstance(source, ast.Tuple) and len(source.elts) == len(names):
            for name, value in zip(names, self.evaluate_all(source.elts), strict=True):
                self.store(name, value)
        elif len(names) == 2 and (x := syntax.halved_tensor(source)) and self.is_deferred(source):
            whole = self.need(x)
            self.sites[source] = Site("halves", [x])
            half = Pending(Kind.HALF, source, frozenset({source}), whole.memory)
            self.store(target, Value(whole.memory, frozenset({half})))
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
            if isinstance(target, ast.Subscript):
                self.spoil(target)

    # What happens to deferred values

    def spoil(self, node: ast.AST, memory: frozenset[Hashable] | None = None) -> None:
        """Notes that `node` may change `memory`, or by default anything."""

        def is_hit(p: Pending) -> bool:
            is_waiting = not p.is_computed and p.spoiler is None
            return is_waiting and (memory is None or bool(p.reads & memory))

        self.variables.change(is_hit, spoiler=node)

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
        value = self.variables[name]
        computed = frozenset(pending._replace(is_computed=True) for pending in value.pending)
        self.variables[name] = value._replace(pending=computed)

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
        return Value(value.memory)

    def is_active(self, node: ast.AST) -> bool:
        return self.active is None or node in self.active

    def is_deferred(self, node: ast.AST) -> bool:
        return self.deferred is None or node in self.deferred

    def make(
        self,
        kind: Kind,
        node: ast.AST,
        operands: Sequence[Value],
        absorbed: Sequence[Pending | None] = (),
        pattern: Pattern | None = None,
        callee: str | None = None,
    ) -> Pending:
        """Returns one thing that the site `node` may compute from the `absorbed` operands."""
        parts = [part for part in absorbed if part is not None]
        earlier = frozenset().union(*(part.chain for part in parts))
        reads = frozenset().union(*(v.memory for v in operands), *(part.reads for part in parts))
        callee = callee or next((part.callee for part in parts if part.callee), None)
        self.variables.change(
            lambda p: any(p.site is part.site for part in parts), is_absorbed=True
        )
        if pattern is not None and pattern in self.patterns:
            self.findings.add(Finding(pattern, callee))
            self.useful |= earlier | {node}
            self.useful_deferred |= earlier
        return Pending(kind, node, earlier | {node}, reads, pattern, callee)

    def finish(
        self, node: ast.AST, site: Site, operands: Sequence[Value], results: Iterable[Pending]
    ) -> Value:
        """Records an active site, and returns its value. Its `results` are what it may defer."""
        self.sites[node] = site
        self.use(pending for operand in operands for pending in operand.pending)
        is_view = site.method in ("cast", "view")
        value = Value(operands[0].memory if is_view else frozenset({node}), frozenset(results))
        value = value._replace(may_be_other=False) if value.pending else value
        if self.is_deferred(node) and value.pending:
            return value
        self.forced.add(node)
        return self.force(node, value)

    # Expressions

    def need(self, node: ast.expr) -> Value:
        """Evaluates an expression whose value goes to code that needs a real tensor."""
        return self.force(node, self.evaluate(node))

    def need_children(self, nodes: Iterable[ast.AST]) -> Value:
        values = [Value()]
        for node in nodes:
            if isinstance(node, ast.expr):
                values.append(self.need(node))
            else:
                values.append(self.need_children(ast.iter_child_nodes(node)))
        return either(values)

    def evaluate_all(self, nodes: Sequence[ast.expr]) -> list[Value]:
        """Evaluates in order. The later expressions can spoil the values of the earlier ones."""
        for node in nodes:
            value = self.evaluate(node)
            self.variables[node] = value
        return [self.variables.pop(node) for node in nodes]

    def evaluate(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name):
            return self.variables.get(node.id, Value())
        if isinstance(node, ast.Attribute) and node.attr in syntax.METADATA:
            value = self.evaluate(node.value)
            if value.of_kind(Kind.HALF) or not isinstance(node.value, ast.Name):
                self.force(node.value, value, escapes=False)
            return Value()
        if isinstance(node, ast.BinOp):
            return self.arithmetic(node)
        if isinstance(node, ast.Call):
            return self.call(node)
        if isinstance(node, ast.IfExp):
            self.need(node.test)
            before, first = Variables(self.variables), self.evaluate(node.body)
            after_first, self.variables = self.variables, before
            second = self.evaluate(node.orelse)
            self.go_on_with(after_first, self.variables)
            return either([first, second])
        if syntax.is_opaque(node):
            if any(map(syntax.changes_in_place, syntax.calls_in(node))):
                self.spoil(node)
            return Value()
        before = Variables(self.variables)
        value = self.need_children(ast.iter_child_nodes(node))
        if isinstance(node, ast.BoolOp | ast.Compare):  # These may skip their later operands.
            self.go_on_with(before, self.variables)
        return value

    def arithmetic(self, node: ast.BinOp) -> Value:
        if self.is_active(node) and (parts := syntax.rotation_operands(node)):
            return self.rope(node, Site("rotate", parts))
        sides = [node.left, node.right]
        numbers = [isinstance(s, ast.Constant) or self.role(s) is Role.NUMBER for s in sides]
        is_add = isinstance(node.op, ast.Add)
        is_one_plus = is_add and any(map(syntax.is_one, sides))
        is_candidate = (is_add or isinstance(node.op, ast.Mult)) and not any(numbers)
        if not (self.is_active(node) and (is_one_plus or is_candidate)):
            for side in sides:
                self.force(side, self.evaluate(side), escapes=False)
            return Value(frozenset({node}))
        waiting = self.variables.get(syntax.text(node.left), Value()).pending
        values = self.evaluate_all(sides)
        if any(p.is_absorbed for p in values[0].pending - waiting) and waiting:
            self.useful.add(node)  # In `x + f(norm(x))`, the first `x` has to wait for the norm.
        if is_one_plus:
            site = Site("one_plus", sides[::-1] if syntax.is_one(node.left) else sides)
            return self.finish(node, site, values, [self.make(Kind.ONE_PLUS, node, values)])
        combine = self.add if is_add else self.multiply
        results = [*combine(node, values), *combine(node, values[::-1])]
        return self.finish(node, Site(combine.__name__, sides), values, results)

    def add(self, node: ast.BinOp, values: Sequence[Value]) -> Iterable[Pending]:
        first, second = values
        for scaled in first.of_kind(Kind.SCALED):
            yield self.make(Kind.MODULATED, node, values, [scaled], Pattern.MODULATED_NORM)
        terms = [None, *first.of_kind(Kind.PRODUCT, Kind.WIDENED)]
        for term, residual in itertools.product(terms, [None, *_casts(second)]):
            is_gated = term is not None and term.kind is Kind.PRODUCT
            pattern = Pattern.GATED_ADD if is_gated else None
            yield self.make(Kind.SUM, node, values, [term, residual], pattern)

    def multiply(self, node: ast.BinOp, values: Sequence[Value]) -> Iterable[Pending]:
        first, second = values
        for activated in first.of_kind(Kind.ACTIVATED):
            for up in [None, *second.of_kind(Kind.HALF)]:
                self.make(Kind.PRODUCT, node, values, [activated, up], Pattern.GATED_ACTIVATION)
        for normed in first.of_kind(Kind.NORMED):
            yield self.make(Kind.SCALED, node, values, [normed])
            for scale in second.of_kind(Kind.ONE_PLUS):
                yield self.make(Kind.SCALED, node, values, [normed, scale], Pattern.MODULATED_NORM)
        if all(v.may_be_other or not v.of_kind(Kind.ACTIVATED, Kind.NORMED) for v in values):
            for factor in [None, *_casts(first)]:
                yield self.make(Kind.PRODUCT, node, values, [factor])

    def role(self, node: ast.expr) -> Role:
        return self.roles.get(syntax.text(node), Role.NONE)

    def call(self, node: ast.Call) -> Value:
        role = self.role(node.func)
        if Role.FUSES_INSIDE in role:
            self.sites[node] = Site("follow", [node.func, *node.args], node.keywords)
        elif self.is_active(node):
            site = Site("", [node.func, *node.args], node.keywords)
            has_one_input = len(node.args) == 1 and not isinstance(node.args[0], ast.Starred)
            if Role.ROPE in role:
                return self.rope(node, site._replace(method="rope"))
            if role & Role.LAYER and has_one_input and (value := self.layer(node, role)):
                return value
            if Role.GATED_ACTIVATION in role and syntax.has_plain_arguments(node, 2):
                values = [self.need(operand) for operand in site.operands]
                self.make(Kind.PRODUCT, node, values, (), Pattern.GATED_ACTIVATION)
                return self.finish(node, site._replace(method="gated_activation"), values, [])
            if Role.MODULATES in role and node.args:
                return self.modulate(node, site._replace(method="modulate"))
            if operands := syntax.cast_operands(node):
                return self.cast(node, operands)
            if operands := syntax.view_operands(node):
                return self.view(node, operands)
        return self.other_call(node, role)

    def other_call(self, node: ast.Call, role: Role) -> Value:
        receiver = self.need(node.func)
        if syntax.last_name(node.func) == "type_as" and syntax.has_plain_arguments(node, 1):
            self.force(node.args[0], self.evaluate(node.args[0]), escapes=False)
            return receiver
        arguments = self.need_children([*node.args, *node.keywords])
        if node not in self.sites or self.sites[node].method != "follow":
            self.flush(node)
        if syntax.changes_in_place(node):
            self.spoil(node)
        elif not (role & _READS_ONLY or (not role and syntax.is_tensor_method(node))):
            self.spoil(node, arguments.memory)
        # A function or a tensor's method may return a view. A module is taken to return new memory.
        if role & (Role.MODULE | Role.LAYER):
            return Value(frozenset({node}))
        return Value(receiver.memory | arguments.memory | {node})

    def layer(self, node: ast.Call, role: Role) -> Value | None:
        """Handles a call of a norm or an activation. In a loop, it may be either."""
        callee = syntax.text(node.func)
        if node.keywords:  # Only the functional GELU has a keyword that we know.
            is_known = [k.arg for k in node.keywords] == ["approximate"]
            if role & Role.LAYER is not Role.ACTIVATION or not is_known:
                return None
            self.need_children(node.keywords)
        self.need(node.func)
        x, results = self.evaluate(node.args[0]), []
        if Role.ACTIVATION in role:
            for normed in x.of_kind(Kind.GROUP_NORMED):
                self.make(Kind.ACTIVATED, node, [x], [normed], Pattern.GROUP_NORM_SILU, callee)
            for half in [None, *x.of_kind(Kind.HALF)]:
                results.append(self.make(Kind.ACTIVATED, node, [x], [half], None, callee))
        if Role.GROUP_NORM in role:
            results.append(self.make(Kind.GROUP_NORMED, node, [x], (), None, callee))
        if Role.NORM in role:
            for source in [None, *x.of_kind(Kind.SUM, Kind.WIDENED)]:
                pattern = Pattern.ADD_NORM if source and source.kind is Kind.SUM else None
                results.append(self.make(Kind.NORMED, node, [x], [source], pattern, callee))
        methods = {Role.NORM: "norm", Role.ACTIVATION: "activate"}
        method = methods.get(role & ~Role.MODULE, "layer")
        site = Site(method, [node.func, *node.args], node.keywords)
        if Role.OTHER in role:  # Any other module in its place may work in place.
            self.spoil(node, x.memory)
        return self.finish(node, site, [x], results)

    def operands_of(self, site: Site) -> list[Value]:
        values = self.evaluate_all(site.operands)
        self.need_children(site.keywords)
        return values

    def rope(self, node: ast.expr, site: Site) -> Value:
        values = self.operands_of(site)
        self.make(Kind.PRODUCT, node, values, (), Pattern.ROPE)
        for value in values:
            for normed in value.of_kind(Kind.NORMED, Kind.VIEWED):
                self.make(Kind.PRODUCT, node, values, [normed], Pattern.NORM_ROPE)
        return self.finish(node, site, values, [])

    def modulate(self, node: ast.Call, site: Site) -> Value:
        values = self.operands_of(site)
        for normed in values[1].of_kind(Kind.NORMED):
            self.make(Kind.MODULATED, node, values, [normed], Pattern.MODULATED_NORM)
        value = self.finish(node, site, values, [])
        self.spoil(node, either(values[2:] or [Value()]).memory)
        return value

    def cast(self, node: ast.Call, operands: Sequence[ast.expr]) -> Value:
        x, *_ = values = self.evaluate_all(operands)
        results = [self.make(Kind.WIDENED, node, [x])]
        for source in x.of_kind(Kind.SUM, Kind.NORMED, Kind.SCALED, Kind.MODULATED):
            results.append(self.make(source.kind, node, [x], [source], source.pattern))
        return self.finish(node, Site("cast", operands), values, results)

    def view(self, node: ast.Call, operands: Sequence[ast.expr]) -> Value:
        x, *_ = values = self.evaluate_all(operands)
        sources = x.of_kind(Kind.NORMED, Kind.VIEWED)
        results = [self.make(Kind.VIEWED, node, [x], [source]) for source in sources]
        return self.finish(node, Site("view", operands), values, results)


def _casts(value: Value) -> list[Pending]:
    return value.of_kind(Kind.WIDENED)
