"""Registers Python functions as ops under `torch.ops.torch_ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ops._core import checks, compat
from torch_ops._core.devices import has_kernels
from torch_ops._core.native import LIBRARY
from torch_ops._core.routing import Route, is_sharded, is_transformed


def define_public_op(schema: str, routed: Callable[..., object]) -> None:
    """Registers a public op that calls `routed` with its arguments and the keyword `route`.

    The op decomposes into private ones, so what those save for the backward pass is free to change.
    """

    def decompose(input: Tensor, *args: object, **kwargs: object) -> object:
        has_op = input is None or input.is_meta or has_kernels(input.device)
        chosen = Route.REGISTERED if has_op and not is_transformed() else Route.REFERENCE
        return routed(input, *args, **kwargs, route=Route.SHARDED if is_sharded(input) else chosen)

    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(schema.partition("(")[0], decompose, "CompositeImplicitAutograd")


def _argument_types(schema: str) -> dict[str, str]:
    arguments = schema.partition("(")[2].partition(" ->")[0].removesuffix(")")
    return {name: kind for kind, name in map(str.split, arguments.split(", "))}


def define_private_op(
    schema: str,
    real: Callable[..., object],
    fake: Callable[..., object],
    explain: Callable[..., None] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> torch.library.CustomOpDef:
    """Registers `real` as an op that is opaque to compilers, which trace `fake` in its place.

    A call that succeeds pays for no checks but those of the native op. After a failure, the
    arguments are checked, and `explain` gets the op's name and the arguments by keyword. It may
    raise an error that names the argument at fault.
    """
    name, types = schema.partition("(")[0], _argument_types(schema)

    def by_name(values: Sequence[object]) -> dict[str, Any]:
        return dict(zip(types, values, strict=True))

    def run(*values: object) -> object:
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

    def trace(*values: object) -> object:
        # The dispatcher also comes here if one tensor among real ones is on the meta device. The
        # caller would then get results that nothing has written.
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


# When an older Inductor fuses CPU loops of different shapes, it forgets which op writes a buffer
# that they read, and may run them before that op.
_ORDERS_WRITES_ON_CPU = torch.__version__ >= "2.16.0a0"


def inline_when_compiled(
    op: torch.library.CustomOpDef, real: Callable[..., object], applies: Callable[..., bool]
) -> None:
    """Makes compilers trace `real` down to its allocations and its native op, where it `applies`.

    An opaque op runs Python in each call, which leaves a compiled model waiting for the host. The
    op is replaced during functionalization, so dispatch modes still see it whole.
    """

    def functionalize(
        mode: Any, overload: object, types: Sequence[type], args: Sequence[object], kwargs: object
    ) -> object:
        is_safe = _ORDERS_WRITES_ON_CPU or not any(
            isinstance(arg, Tensor) and arg.device.type == "cpu" for arg in args
        )
        is_plain = all(kind.__name__ == "FunctionalTensor" for kind in types)
        if not (is_safe and is_plain and applies(*args)):
            return mode.__torch_dispatch__(overload, types, args, kwargs)
        with mode:
            return real(*args)

    if compat.FUNCTIONALIZATION is not None:
        op.register_torch_dispatch(compat.FUNCTIONALIZATION, functionalize)


def define_copy(name: str, *tags: torch.Tag) -> torch.library.CustomOpDef:
    """Registers an op that clones a tensor, and that a compiler does not optimize away."""

    def clone(input: Tensor) -> Tensor:
        checks.check_strided(name, input=input)
        checks.check_allocated(name, input=input)
        return input.clone()

    return define_private_op(f"{name}(Tensor input) -> Tensor", clone, torch.empty_like, tags=tags)


def check_wanted(op: str, wanted: Sequence[bool], count: int = 3) -> None:
    """Checks the flags with which a backward op is told which gradients to compute."""
    if len(wanted) != count:
        checks.reject(
            op, f"wanted must have a flag for each of {count} gradients, got {len(wanted)}"
        )
