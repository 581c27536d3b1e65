"""Runs transformers' `generate` in a span of `keeping.py`, so that it rounds each weight once."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from torch_ops._core import compat
from torch_ops.qat import keeping
from torch_ops.qat.modules import placement, wrappers


def _objects_in(value: object) -> Iterator[object]:
    """Yields the arguments that are more than data: they can have state, or run code."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _objects_in(item)
    elif not isinstance(value, Tensor | str | int | float | None):
        yield from () if wrappers.is_a(value, "GenerationConfig") else (value,)


def _may_run_users_code(value: object) -> bool:
    """One of transformers' own objects can do so only if it holds a function."""
    is_own = type(value).__module__.startswith("transformers.")
    return not is_own or wrappers.is_a(value, "PrefixConstrainedLogitsProcessor")


def _is_sharded(model: Module) -> bool:
    return placement.is_spread(model) or placement.lacks_its_root(model)


def _resume(*_: object) -> None:
    if not is_compiling() and (span := keeping.thread.span) is not None and span.is_watched:
        span.resume()


def _pause(*_: object) -> None:
    if not is_compiling() and (span := keeping.thread.span) is not None:
        span.is_paused = span.is_watched


@contextlib.contextmanager
def _during(span: keeping.Span, model: Module) -> Iterator[None]:
    outer, keeping.thread.span = keeping.thread.span, span
    try:
        if span.is_watched:
            span.hooks.append(model.register_forward_pre_hook(_resume))
            span.hooks.append(model.register_forward_hook(_pause, always_call=True))
        yield
    finally:
        keeping.thread.span = outer
        span.close()


def generate(model: Module, stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Calls `stock`. If it runs out of memory beside the copies, it starts again without them."""
    if is_compiling() or not wrappers.is_pretrained(model) or compat.is_compiled_in_place(model):
        return stock(*args, **kwargs)
    objects = [*_objects_in((args, kwargs))]
    span = keeping.Span(model, any(map(_may_run_users_code, objects)))
    generators = torch.default_generator, *torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    try:
        with _during(span, model):
            return stock(*args, **kwargs)
    except torch.OutOfMemoryError:
        # A streamer or a cache has seen the first tokens, and other processes would not follow.
        if objects or not span.has_kept or kwargs.get("synced_gpus") or _is_sharded(model):
            raise
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    return stock(*args, **kwargs)


def get_compiled_call(_: Module, stock: Callable[..., object], *args: Any, **kwargs: Any) -> object:
    """`generate` calls this if it is going to compile the model. A graph has no use for copies."""
    if (span := keeping.thread.span) is not None:
        span.close()
    return stock(*args, **kwargs)
