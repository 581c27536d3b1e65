"""Decides which expressions of a function go to the `Fuser`, and which of their values may wait.

The analysis begins by assuming that every candidate is deferred. It is repeated with fewer until
each deferred value leads to a fusion, and `statements.py` finds none that could be noticed.
"""

import ast
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch_ops._accelerate.fusion import syntax
from torch_ops._accelerate.fusion.roles import Role
from torch_ops._accelerate.fusion.source import Site
from torch_ops._accelerate.fusion.statements import Flush, Walk
from torch_ops._accelerate.fusion.values import Kind, Pattern, Pending, Value, Variables, either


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

    `normed` is a parameter in which the caller may pass a deferred norm. The function must then
    change no tensor in place.
    """
    active: set[ast.AST] | None = None
    deferred: set[ast.AST] | None = None
    flushes: set[Flush] = set()
    while True:
        run = _Run(definition, roles, patterns, active, deferred, flushes, normed)
        if (run.useful | run.waiting, run.useful_deferred) != (active, deferred):
            active, deferred = run.useful | run.waiting, run.useful_deferred
        elif not run.wanted_flushes <= flushes:
            flushes |= run.wanted_flushes
        elif run.unsafe & run.useful_deferred:
            deferred = run.useful_deferred - run.unsafe
        elif run.sites and (
            normed is None or (normed in run.useful_deferred and not run.has_spoiled)
        ):
            return run.to_plan()
        else:
            return None


class _Run(Walk):
    """Adds the expressions to a `Walk`. Only the `active` sites are rewritten, or all for None."""

    def __init__(
        self,
        definition: ast.FunctionDef,
        roles: Mapping[str, Role],
        patterns: Collection[Pattern],
        active: Collection[ast.AST] | None,
        deferred: Collection[ast.AST] | None,
        flushes: Collection[Flush],
        normed: ast.arg | None,
    ) -> None:
        super().__init__(definition, deferred, flushes)
        self.roles, self.patterns, self.active = roles, patterns, active
        self.findings: set[Finding] = set()
        self.useful: set[ast.AST] = set()
        self.waiting: set[ast.AST] = set()  # sites that only put off computing their first operand
        self.divisions: dict[ast.AST, Site] = {}
        self.useful_deferred: set[ast.AST] = set()
        if normed and normed.arg not in self.opaque_names and self.is_deferred(normed):
            pending = Pending(Kind.NORMED, normed, frozenset({normed}))
            self.variables[normed.arg] = Value(frozenset({pending}))
        self.block(definition.body, self.variables)

    def to_plan(self) -> Plan:
        """Gives the usual sites whose result is needed at once a call that takes less time."""
        sites, forced = self.sites | self.divisions, set(self.forced)
        for node in self.forced.intersection(self.sites):
            site = sites[node]
            if site.method == "norm" or (site.method == "add" and node not in self.useful):
                sites[node] = site._replace(method=f"{site.method}_now")
                forced.remove(node)
        return Plan(sites, forced, frozenset(self.findings))

    def is_active(self, node: ast.AST) -> bool:
        return self.active is None or node in self.active

    def make(
        self,
        kind: Kind,
        node: ast.AST,
        absorbed: Sequence[Pending | None] = (),
        pattern: Pattern | None = None,
        callee: str | None = None,
    ) -> Pending:
        """Returns one thing that the site `node` may compute from the `absorbed` operands."""
        parts = [part for part in absorbed if part is not None]
        earlier = frozenset().union(*(part.chain for part in parts))
        callee = callee or next((part.callee for part in parts if part.callee), None)
        self.variables.change(
            lambda p: any(p.site is part.site for part in parts), is_absorbed=True
        )
        if pattern is not None and pattern in self.patterns:
            self.findings.add(Finding(pattern, callee))
            self.useful |= earlier | {node}
            self.useful_deferred |= earlier
        return Pending(kind, node, earlier | {node}, pattern, callee)

    def finish(
        self, node: ast.AST, site: Site, operands: Sequence[Value], results: Iterable[Pending]
    ) -> Value:
        """Records an active site, and returns its value. Its `results` are what it may defer."""
        self.sites[node] = site
        self.use(pending for operand in operands for pending in operand.pending)
        pending = frozenset(results)
        value = Value(pending, may_be_other=not pending)
        if self.is_deferred(node) and value.pending:
            return value
        self.forced.add(node)
        return self.force(node, value)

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
            if not all(self.only_reads(call) for call in syntax.calls_in(node)):
                self.spoil(node)
            return Value()
        before = Variables(self.variables)
        self.need_children(ast.iter_child_nodes(node))
        if isinstance(node, ast.BoolOp | ast.Compare):  # These may skip their later operands.
            self.go_on_with(before, self.variables)
        return Value()

    def arithmetic(self, node: ast.BinOp) -> Value:
        if self.is_active(node) and (parts := syntax.rotation_operands(node)):
            return self.rope(node, Site("rotate", parts))
        sides = [node.left, node.right]
        numbers = [isinstance(s, ast.Constant) or self.role(s) is Role.NUMBER for s in sides]
        is_add = isinstance(node.op, ast.Add)
        is_one_plus = is_add and any(map(syntax.is_one, sides))
        is_candidate = (is_add or isinstance(node.op, ast.Mult)) and not any(numbers)
        if isinstance(node.op, ast.Div) and isinstance(node.left, ast.BinOp) and numbers[1]:
            self.divisions[node] = Site("divide", sides)
        if not (self.is_active(node) and (is_one_plus or is_candidate)):
            for side in sides:
                self.force(side, self.evaluate(side), escapes=False)
            return Value()
        waiting = self.variables.get(syntax.text(node.left), Value()).pending
        values = self.evaluate_all(sides)
        if any(p.is_absorbed for p in values[0].pending - waiting) and waiting:
            self.waiting.add(node)  # In `x + f(norm(x))`, the first `x` has to wait for the norm.
        if is_one_plus:
            site = Site("one_plus", sides[::-1] if syntax.is_one(node.left) else sides)
            return self.finish(node, site, values, [self.make(Kind.ONE_PLUS, node)])
        combine = self.add if is_add else self.multiply
        results = [*combine(node, values), *combine(node, values[::-1])]
        return self.finish(node, Site(combine.__name__, sides), values, results)

    def add(self, node: ast.BinOp, values: Sequence[Value]) -> Iterable[Pending]:
        first, second = values
        for scaled in first.of_kind(Kind.SCALED):
            yield self.make(Kind.MODULATED, node, [scaled], Pattern.MODULATED_NORM)
        terms = [None, *first.of_kind(Kind.PRODUCT, Kind.WIDENED)]
        for term, residual in itertools.product(terms, [None, *_casts(second)]):
            is_gated = term is not None and term.kind is Kind.PRODUCT
            pattern = Pattern.GATED_ADD if is_gated else None
            yield self.make(Kind.SUM, node, [term, residual], pattern)

    def multiply(self, node: ast.BinOp, values: Sequence[Value]) -> Iterable[Pending]:
        first, second = values
        for activated in first.of_kind(Kind.ACTIVATED):
            for up in [None, *second.of_kind(Kind.HALF)]:
                self.make(Kind.PRODUCT, node, [activated, up], Pattern.GATED_ACTIVATION)
        for normed in first.of_kind(Kind.NORMED):
            yield self.make(Kind.SCALED, node, [normed])
            for scale in second.of_kind(Kind.ONE_PLUS):
                yield self.make(Kind.SCALED, node, [normed, scale], Pattern.MODULATED_NORM)
        if all(v.may_be_other or not v.of_kind(Kind.ACTIVATED, Kind.NORMED) for v in values):
            for factor in [None, *_casts(first)]:
                yield self.make(Kind.PRODUCT, node, [factor])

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
                self.make(Kind.PRODUCT, node, (), Pattern.GATED_ACTIVATION)
                return self.finish(node, site._replace(method="gated_activation"), values, [])
            if Role.MODULATES in role and node.args:
                return self.modulate(node, site._replace(method="modulate"))
            if operands := syntax.cast_operands(node):
                return self.cast(node, operands)
            if operands := syntax.view_operands(node):
                return self.view(node, operands)
        return self.other_call(node, role)

    def only_reads(self, call: ast.Call) -> bool:
        role = self.role(call.func)
        is_known = Role.READS in role or (not role and syntax.is_tensor_method(call))
        return is_known and not syntax.changes_in_place(call)

    def other_call(self, node: ast.Call, role: Role) -> Value:
        self.need(node.func)
        if syntax.last_name(node.func) == "type_as" and syntax.has_plain_arguments(node, 1):
            return self.force(node.args[0], self.evaluate(node.args[0]), escapes=False)
        self.need_children([*node.args, *node.keywords])
        if not self.only_reads(node):
            if Role.FUSES_INSIDE not in role:
                self.flush(node)
            self.spoil(node)
        return Value()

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
                self.make(Kind.ACTIVATED, node, [normed], Pattern.GROUP_NORM_SILU, callee)
            for half in [None, *x.of_kind(Kind.HALF)]:
                results.append(self.make(Kind.ACTIVATED, node, [half], None, callee))
        if Role.GROUP_NORM in role:
            results.append(self.make(Kind.GROUP_NORMED, node, (), None, callee))
        if Role.NORM in role:
            for source in [None, *x.of_kind(Kind.SUM, Kind.WIDENED)]:
                pattern = Pattern.ADD_NORM if source and source.kind is Kind.SUM else None
                results.append(self.make(Kind.NORMED, node, [source], pattern, callee))
        methods = {Role.NORM: "norm", Role.ACTIVATION: "activate"}
        method = methods.get(role & ~(Role.READS | Role.WRITTEN_OUT), "layer")
        if Role.WRITTEN_OUT in role and Pattern.ACTIVATION in self.patterns:
            self.useful.add(node)
            if not self.is_deferred(node):  # No product takes it over.
                self.findings.add(Finding(Pattern.ACTIVATION, callee))
                method = "activate_in_one_op"
        site = Site(method, [node.func, *node.args], node.keywords)
        if not self.only_reads(node):
            self.spoil(node)
        value = self.finish(node, site, [x], results)
        is_needed = method == "norm" and not value.pending
        is_sum = all(pending.kind is Kind.SUM for pending in x.pending)
        if isinstance(node.args[0], ast.Name) and is_needed and is_sum:
            self.compute(node.args[0].id)  # Either the norm's kernel or its module needed it.
        return value

    def operands_of(self, site: Site) -> list[Value]:
        values = self.evaluate_all(site.operands)
        self.need_children(site.keywords)
        return values

    def rope(self, node: ast.expr, site: Site) -> Value:
        values = self.operands_of(site)
        self.make(Kind.PRODUCT, node, (), Pattern.ROPE)
        for value in values:
            for normed in value.of_kind(Kind.NORMED, Kind.VIEWED):
                self.make(Kind.PRODUCT, node, [normed], Pattern.NORM_ROPE)
        return self.finish(node, site, values, [])

    def modulate(self, node: ast.Call, site: Site) -> Value:
        values = self.operands_of(site)
        for normed in values[1].of_kind(Kind.NORMED):
            self.make(Kind.MODULATED, node, [normed], Pattern.MODULATED_NORM)
        return self.finish(node, site, values, [])

    def cast(self, node: ast.Call, operands: Sequence[ast.expr]) -> Value:
        x, *_ = values = self.evaluate_all(operands)
        results = [self.make(Kind.WIDENED, node)]
        for source in x.of_kind(Kind.SUM, Kind.NORMED, Kind.SCALED, Kind.MODULATED):
            results.append(self.make(source.kind, node, [source], source.pattern))
        return self.finish(node, Site("cast", operands), values, results)

    def view(self, node: ast.Call, operands: Sequence[ast.expr]) -> Value:
        x, *_ = values = self.evaluate_all(operands)
        sources = x.of_kind(Kind.NORMED, Kind.VIEWED)
        results = [self.make(Kind.VIEWED, node, [source]) for source in sources]
        return self.finish(node, Site("view", operands), values, results)


def _casts(value: Value) -> list[Pending]:
    return value.of_kind(Kind.WIDENED)
