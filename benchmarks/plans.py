"""Lists the launch plans that a CUDA norm considers, and forces one of them."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch_ops._core import native

_FLOATS = ctypes.POINTER(ctypes.c_float)
# PlanFilter in csrc/core/cuda/plan_choice.h.
_Filter = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_char_p] * 3, _FLOATS, _FLOATS)


@dataclass(frozen=True)
class Plan:
    table: str  # its name in the sources
    shape: str  # such as "packs=4 lanes=128 teams=1 cluster=1"
    # By the name of each term: what the table says that a unit costs, and how much the plan has.
    costs: dict[str, float] = field(default_factory=dict, compare=False)
    amounts: dict[str, float] = field(default_factory=dict, compare=False)


@contextlib.contextmanager
def _filtered(allows: Callable[[Plan], bool]) -> Iterator[None]:
    """It holds for the whole process, autograd's threads included."""

    def see(table: bytes, shape: bytes, terms: bytes, *arrays: list[float]) -> bool:
        names = terms.decode().split(", ")
        costs, amounts = ({name: array[i] for i, name in enumerate(names)} for array in arrays)
        return allows(Plan(table.decode(), shape.decode().strip(), costs, amounts))

    callback = _Filter(see)
    native.CUDA_LIBRARY.torch_ops_set_plan_filter(callback)
    try:
        yield
    finally:
        native.CUDA_LIBRARY.torch_ops_set_plan_filter(None)


def candidates(run: Callable[[], object]) -> list[Plan]:
    """The plans that the norms in `run` choose among, in the order in which they are offered."""
    offered: dict[Plan, None] = {}
    with _filtered(lambda plan: offered.setdefault(plan) is None):
        run()
    return list(offered)


@contextlib.contextmanager
def forced(*plans: Plan) -> Iterator[None]:
    """Lets these be the only candidates of their tables."""
    tables, unused = {plan.table for plan in plans}, set(plans)

    def allows(offered: Plan) -> bool:
        unused.discard(offered)
        return offered.table not in tables or offered in plans

    with _filtered(allows):
        yield
    if unused:
        raise ValueError(f"plans: no norm was offered {sorted(map(str, unused))}")
