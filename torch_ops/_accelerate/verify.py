"""Step 2: checks a replacement against the stock `forward`, on small tensors on the CPU.

A library may change a formula and keep the name of its class, so a match proves nothing.
Verification must not disturb the caller or any other thread. It works on modules of its own, draws
from its own random generators, and sets no flag of torch.
"""

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.nn import Module

from torch_ops._accelerate.compare import Mismatch
from torch_ops._accelerate.replacement import (
    Replacement,
    Settings,
    SkipReason,
    VerificationCache,
    class_defining_forward,
)
from torch_ops._accelerate.sample import Sample
from torch_ops._accelerate.wrappers import stock_class
from torch_ops._core import eager

Result = TypeVar("Result")


def verify(replacement: Replacement, module: Module) -> SkipReason | None:
    """Returns None if the replacement agrees with the stock `forward` for this module."""
    cls = class_defining_forward(stock_class(type(module)))
    sample = Sample(module, cls, replacement.depends_on_shapes)
    key, cache = (type(replacement), replacement.stock, sample.key()), replacement.cache
    if key not in cache:
        with_defaults = type(replacement)(replacement.stock, Settings(), VerificationCache())
        cache.setdefault(key, in_isolation(lambda: _compare(with_defaults, sample)))
    return cache[key]


def in_isolation(work: Callable[[], Result]) -> Result:
    """Calls `work` outside the caller's autocast, no_grad, default device and other modes.

    Those all belong to a thread, so this starts a new one.
    """
    eager.load()  # in this thread, where its warning is not hidden
    results: list[Result] = []

    def run() -> None:
        with _ignore_warnings_in_this_thread():
            results.append(work())

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return results[0]


def _compare(replacement: Replacement, sample: Sample) -> SkipReason | None:
    try:
        return replacement.compare(sample)
    except Mismatch as mismatch:
        reason = f"in verification, its {mismatch} differed from that of torch_ops"
    except Exception as error:  # another version of a library may differ in any way
        reason = f"its verification failed with {error!r}"
    return SkipReason(reason, replacement.advice)


class _PerThreadPattern(threading.local):
    """Stands for the message pattern of a warning filter. By default it matches no message."""

    match: Callable[[str], object] = re.compile("(?!)").match


@contextlib.contextmanager
def _ignore_warnings_in_this_thread() -> Iterator[None]:
    """Hides the warnings that verification provokes, such as torch's about mixed dtypes.

    `warnings.catch_warnings` would silence all threads, and two overlapping uses of it leave the
    wrong filters behind. So this adds one filter that matches in the current thread alone.
    """
    pattern = _PerThreadPattern()
    pattern.match = re.compile("").match
    filters: Any = warnings.filters
    entry = ("ignore", pattern, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # another thread may have reset the filters
            filters.remove(entry)
