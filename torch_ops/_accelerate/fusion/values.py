"""What `flow.py` knows about the variables of a function, at one point of its code."""

import ast
import enum
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple


class Pattern(str, enum.Enum):
    """The fusions, under the names that `report` gives them."""

    ROPE = "rope"
    NORM_ROPE = "norm and rope"
    GATED_ACTIVATION = "gated activation"
    ACTIVATION = "written-out activation"
    ADD_NORM = "add and norm"
    GATED_ADD = "gated add"
    MODULATED_NORM = "modulated norm"
    GROUP_NORM_SILU = "group norm and SiLU"


class Kind(enum.Enum):
    """The last step that a deferred value has noted. A cast leaves a value's kind as it is."""

    WIDENED = enum.auto()  # a cast of an ordinary tensor
    PRODUCT = enum.auto()
    SUM = enum.auto()
    NORMED = enum.auto()
    VIEWED = enum.auto()  # a view of a norm's output
    GROUP_NORMED = enum.auto()
    ONE_PLUS = enum.auto()
    SCALED = enum.auto()
    MODULATED = enum.auto()
    ACTIVATED = enum.auto()
    HALF = enum.auto()


class Pending(NamedTuple):
    """A deferred value that a variable may hold."""

    kind: Kind
    site: ast.AST  # the expression that made it
    chain: frozenset[ast.AST]  # that expression, and those of its deferred operands
    pattern: Pattern | None = None  # the fusion that it amounts to already
    callee: str | None = None  # the norm or activation that it stands for, as the code names it
    is_absorbed: bool = False  # It may have become part of a later deferred value.
    # The first code since it was made that may have changed its operands, or torch's modes.
    spoiler: ast.AST | None = None
    is_computed: bool = False


class Value(NamedTuple):
    """All that an expression may evaluate to."""

    pending: frozenset[Pending] = frozenset()
    may_be_other: bool = True  # than one of `pending`
    may_be_unbound: bool = False
    # After `a = b`, both variables have that `b` here, which tells that they hold one object.
    origin: ast.AST | None = None

    def of_kind(self, *kinds: Kind) -> list[Pending]:
        return [
            pending for pending in self.pending if pending.kind in kinds and not pending.is_computed
        ]


_UNBOUND = Value(may_be_other=False, may_be_unbound=True)


def either(values: Iterable[Value]) -> Value:
    """Returns a value that may be any of `values`."""
    pendings, others, unbound, _ = zip(*values, strict=True)
    return Value(frozenset().union(*pendings), any(others), any(unbound))


class Variables(dict[Hashable, Value]):
    """The value of each variable, and of each operand that waits for the rest of its expression."""

    def change(self, applies: Callable[[Pending], bool], **fields: Any) -> None:
        """Sets fields of the deferred values that `applies` picks, wherever they are held."""

        def changed(pending: Pending) -> Pending:
            return pending._replace(**fields) if applies(pending) else pending

        for name, value in self.items():
            if value.pending:
                self[name] = value._replace(pending=frozenset(map(changed, value.pending)))


def merged(*branches: Variables | None) -> Variables | None:
    """Returns the variables where branches meet. None stands for code that is not reached."""
    reached = [branch for branch in branches if branch is not None]
    if not reached:
        return None
    names = {name for branch in reached for name in branch}
    return Variables({name: either(b.get(name, _UNBOUND) for b in reached) for name in names})
