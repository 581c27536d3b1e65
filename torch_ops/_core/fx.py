"""Lets torch.fx record a call of one of this package's functions or modules as one node."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy


def has_proxy(*values: object) -> bool:
    """Tells whether torch.fx is tracing a call that has these arguments."""
    return any(isinstance(value, Proxy) for value in values)


def record(function: object, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    """Makes a call of `function` one node of a torch.fx graph. An argument must be a proxy."""
    tracer: Any = next(v.tracer for v in (*args, *kwargs.values()) if isinstance(v, Proxy))
    return tracer.create_proxy("call_function", function, args, kwargs)


def record_call(name: str, *args: object, **kwargs: Any) -> Any:
    """Makes a call of the public function `name` one node of a torch.fx graph."""
    return record(getattr(sys.modules["torch_ops"], name), args, kwargs)


def record_or_serve(
    function: Callable[..., Tensor], serve: Callable[..., Tensor], args: tuple[object, ...]
) -> Tensor:
    """Returns `serve(*args)`, or if torch.fx is tracing, records a call of a private `function`."""
    output: Tensor = record(function, args, {}) if has_proxy(*args) else serve(*args)
    return output


def record_module(module: torch.nn.Module, input: Any) -> Any:
    """Makes a call of `module` one node of the graph, which could not update the module's buffers.

    Returns None if `module` is the root of the trace, which cannot be a node of its own graph.
    """
    path = input.tracer.path_of_module(module)
    return input.tracer.create_proxy("call_module", path, (input,), {}) if path else None
