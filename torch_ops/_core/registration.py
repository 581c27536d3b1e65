"""Offers Python functions as ops under `torch.ops.torch_ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import checks, compat
from torch_ops._core.devices import has_kernels
from torch_ops._core.native import LIBRARY
from torch_ops._core.routing import Route, is_sharded, is_transformed


def define_public_op(schema: str, routed: Callable[..., Any]) -> None:
    """Offers `routed(..., route=...)` as a public op.

    The op decomposes into private ones, so what those save for the backward pass is free to change.
    """

    def decompose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        has_op = input is None or input.is_meta or has_kernels(input.device)
        chosen = Route.REGISTERED if has_op and not is_transformed() else Route.REFERENCE
        return routed(input, *args, **kwargs, route=Route.SHARDED if is_sharded(input) else chosen)

    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], decompose, "CompositeImplicitAutograd")


def argument_types(schema: str) -> dict[str, str]:
    arguments = schema.partition("(")[2].partition(" ->")[0].removesuffix(")")
    return {name: kind for kind, name in map(str.split, arguments.split(", "))}


def define_private_op(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    explain: Callable[..., None] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> torch.library.CustomOpDef:
    """Offers `real` as an op that a compiler does not look into, and traces as `fake`.

    A call that works pays for no checks but the native op's. After a failure, `explain` gets the
    op's name and its arguments by name, to raise a message that names one of those.
    """
    name, types = schema.partition("(")[0], argument_types(schema)

    def by_name(values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(types, values, strict=True))

    def run(*values: Any) -> Any:
        try:
            return real(*values)
        except Exception:
            for argument, value in by_name(values).items():
                if isinstance(value, Tensor) or types[argument].partition("(")[0] == "Tensor":
                    checks.check_tensor(name, argument, value)
                    checks.check_strided(name, **{argument: value})
                elif isinstance(value, torch.dtype):
                    checks.check_floating(name, argument, value)
            if explain is not None:
                explain(name, **by_name(values))
            raise

    def trace(*values: Any) -> Any:
        """One meta tensor among real ones leads here too, and would get results never written."""
        tensors = {key: v for key, v in by_name(values).items() if isinstance(v, Tensor)}
        on_meta = [key for key, tensor in tensors.items() if tensor.is_meta]
        if 0 < len(on_meta) < len(tensors):
            checks.reject(name, f"{on_meta[0]} is on the meta device, where it has no data")
        return fake(*values)

    op = torch.library.custom_op(
        f"torch_ops::{name}",
        run,
        mutates_args=[argument for argument, kind in types.items() if "!" in kind],
        schema=schema.removeprefix(name),
        tags=tags,
    )
    op.register_fake(trace)
    return op


def inline_when_compiled(
    op: torch.library.CustomOpDef, real: Callable[..., Any], applies: Callable[..., bool]
) -> None:
    """Has a compiler trace `real` down to its allocations and its native op, if it `applies`.

    An opaque op runs Python in each call, and leaves a compiled model waiting for the host.
    """

    def functionalize(mode: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not applies(*args) or any(kind.__name__ != "FunctionalTensor" for kind in types):
            return mode.__torch_dispatch__(overload, types, args, kwargs)
        with mode:
            return real(*args)

    if compat.FUNCTIONALIZATION is not None:
        op.register_torch_dispatch(compat.FUNCTIONALIZATION, functionalize)


def define_copy(name: str, *tags: torch.Tag) -> torch.library.CustomOpDef:
    """A clone that a compiler does not optimize away."""

    def clone(input: Tensor) -> Tensor:
        checks.check_strided(name, input=input)
        checks.check_allocated(name, input=input)
        return input.clone()

    return define_private_op(f"{name}(Tensor input) -> Tensor", clone, torch.empty_like, tags=tags)


def check_wanted(op: str, wanted: Sequence[bool]) -> None:
    if len(wanted) != 3:
        checks.reject(op, f"wanted must have a flag for each of 3 gradients, got {len(wanted)}")
