"""Has the first process write a model that all processes hold together, and all fail alike."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import distributed
from torch.nn import Module

from torch_ops.qat.exporting import snapshot
from torch_ops.qat.modules import placement

Target = TypeVar("Target")


@contextlib.contextmanager
def _failing_together(op: str, is_spread: bool) -> Iterator[None]:
    """Has all processes wait for the first one, and raise if it does."""
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    messages = [None if failure is None else f"{type(failure).__name__}: {failure}"]
    if is_spread:
        distributed.broadcast_object_list(messages, 0)
    if failure is not None:
        raise failure
    if messages[0] is not None:
        raise RuntimeError(f"torch_ops.qat.{op} failed in the first process. {messages[0]}")


def write_in_first(
    op: str,
    model: Module,
    claim: contextlib.AbstractContextManager[Target],
    write: Callable[[snapshot.Snapshot, Target], list[str]],
) -> list[str]:
    """Returns the result of `write`, which is what the user must be told, or [] in other processes.

    The first process enters `claim` before the snapshot is taken, so that a bad target is refused
    before any work is done. It leaves `claim` after `write`.
    """
    is_spread = placement.is_spread(model)
    has_peers = distributed.is_available() and distributed.is_initialized()
    writes = not has_peers or distributed.get_rank() == 0
    if not (writes or is_spread):
        return []
    notes = []
    with torch.no_grad(), contextlib.ExitStack() as stack:
        with _failing_together(op, is_spread):
            target = stack.enter_context(claim) if writes else None
        taken = snapshot.take(model, writes, op)
        with _failing_together(op, is_spread), stack:
            if target is not None:
                notes = write(taken, target)
    return notes
