"""Implements the `out=` and `stream=` arguments of the functions in `torch_ops.lowlevel`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_ops._core import checks, routing

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def single_pass(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a `lowlevel` function so that dispatch modes do not see the ops inside it.

    Such a function allocates its results and then writes into them. A mode that caches ops, as
    selective checkpointing does, could keep the allocation and skip the write.
    """
    unwatched = routing.unwatched(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not routing.is_watched() or routing.is_dry_run(args[0] if args else None):
            return function(*args, **kwargs)
        out = kwargs.get("out")
        for buffer in out if isinstance(out, tuple | list) else [out]:
            if isinstance(buffer, Tensor) and not buffer.requires_grad:
                buffer.copy_(buffer)  # This moves no data, but shows the mode a write.
        return unwatched(*args, **kwargs)

    return call


@contextlib.contextmanager
def on_stream(op: str, input: Tensor, stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Runs the block's kernels and allocations on `stream`, with gradients disabled."""
    if stream is not None:
        if not isinstance(stream, torch.Stream):
            checks.reject_type(op, "stream", "a torch.cuda.Stream or None", stream)
        if not input.is_cuda or stream.device != input.device:
            checks.reject(
                op,
                f"stream must be a CUDA stream on the input's device, but it is on {stream.device} "
                f"and input is on {input.device}",
            )
    with contextlib.nullcontext() if stream is None else stream, torch.no_grad():
        yield


def take_buffers(
    op: str, out: Sequence[Tensor | None] | None, **allocators: Callable[[], Tensor]
) -> list[Tensor]:
    """Checks the buffers in `out`, and allocates one for each result that has None there.

    `allocators` has the name of each result, in order, with a function that allocates it.
    """
    if out is None:
        out = [None] * len(allocators)
    if not isinstance(out, tuple | list) or len(out) != len(allocators):
        checks.reject_type(op, "out", f"a tuple ({', '.join(allocators)})", out)
    for name, buffer in zip(allocators, out, strict=True):
        if buffer is None:
            continue
        checks.check_tensor(op, name, buffer)
        checks.check_strided(op, **{name: buffer})
        if buffer.requires_grad:
            checks.reject(op, f"{name} requires grad, but nothing here records one: detach it")
        if buffer.is_neg():
            checks.reject(op, f"{name} is a lazily negated view, which cannot be written")
        if buffer.is_inference() and not torch.is_inference_mode_enabled():
            checks.reject(op, f"{name} is an inference tensor, which only inference mode may write")
    return [
        allocate() if buffer is None else buffer
        for allocate, buffer in zip(allocators.values(), out, strict=True)
    ]


def mark_written(buffers: Sequence[Tensor]) -> None:
    """Bumps the buffers' versions, so that autograd notices if it had saved one of them."""
    torch.autograd.graph.increment_version(buffers)
