"""Lists the launch plans that a CUDA norm considers, and forces one of them."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch_ops._core import native

_FLOATS = ctypes.POINTER(ctypes.c_float)
# This is the type `PlanFilter` of csrc/core/cuda/plan_choice.h.
_Filter = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_char_p] * 3, _FLOATS, _FLOATS)


@dataclass(frozen=True)
class Plan:
    """One way to launch a kernel. Its estimated cost is the sum of `costs * amounts`."""

    table: str  # the name of its cost table in the C++ sources
    shape: str  # such as "packs=4 lanes=128 teams=1 cluster=1"
    # For each term of the table, by name: the cost of one unit, and how many units this plan has.
    costs: dict[str, float] = field(default_factory=dict, compare=False)
    amounts: dict[str, float] = field(default_factory=dict, compare=False)


@contextlib.contextmanager
def _filtered(allows: Callable[[Plan], bool]) -> Iterator[None]:
    """Limits the planners to the plans that `allows` accepts, in every thread of the process."""

    def see(table: bytes, shape: bytes, terms: bytes, *arrays: list[float]) -> bool:
        names = terms.decode().split(", ")
        costs, amounts = ({name: array[i] for i, name in enumerate(names)} for array in arrays)
        return allows(Plan(table.decode(), shape.decode().strip(), costs, amounts))

    library, callback = native.CUDA_LIBRARY, _Filter(see)
    assert library is not None, "torch_ops was built without its CUDA kernels"
    library.torch_ops_set_plan_filter(callback)
    try:
        yield
    finally:
        library.torch_ops_set_plan_filter(None)


def candidates(run: Callable[[], object]) -> list[Plan]:
    """Returns the plans that the norms in `run` choose from, in the order they are considered."""
    offered: dict[Plan, None] = {}
    with _filtered(lambda plan: offered.setdefault(plan) is None):
        run()
    return list(offered)


@contextlib.contextmanager
def forced(*plans: Plan) -> Iterator[None]:
    """Makes these plans the only candidates of their tables, and raises if one never comes up."""
    tables, unused = {plan.table for plan in plans}, set(plans)

    def allows(offered: Plan) -> bool:
        unused.discard(offered)
        return offered.table not in tables or offered in plans

    with _filtered(allows):
        yield
    if unused:
        raise ValueError(f"plans: no norm was offered {sorted(map(str, unused))}")
