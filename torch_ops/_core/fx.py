"""Lets torch.fx record a call of ours as one node."""

import sys
from typing import Any

import torch
from torch.fx import Proxy


def has_proxy(*values: object) -> bool:
    """Whether torch.fx is tracing the call."""
    return any(isinstance(value, Proxy) for value in values)


def record_call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Makes a call of the public function `name` one node of a torch.fx graph."""
    tracer = next(value.tracer for value in args if isinstance(value, Proxy))
    function = getattr(sys.modules["torch_ops"], name)
    return tracer.create_proxy("call_function", function, args, kwargs)


def record_module(module: torch.nn.Module, input: Any) -> Any:
    """The same for a module whose buffers a graph cannot update. None for the traced root."""
    path = input.tracer.path_of_module(module)
    return input.tracer.create_proxy("call_module", path, (input,), {}) if path else None
