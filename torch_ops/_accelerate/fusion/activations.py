"""Finds out which activation a function or a module computes, by running it on test inputs."""

import functools
from collections.abc import Callable, Hashable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from torch_ops._accelerate import compare
from torch_ops._accelerate.fusion import purity
from torch_ops._accelerate.fusion.members import MODULE_STATE
from torch_ops._accelerate.replacement import VerificationCache, qualified_name
from torch_ops._accelerate.verify import in_isolation
from torch_ops._core import compat

DEFINITIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
# The two GELUs differ by up to 5e-4, and their usual spellings by the rounding of a constant.
_TOLERANCE = 1e-5


class Activation(NamedTuple):
    name: str  # as `act_and_mul` takes it
    is_in_place: bool = False
    # Autocast may widen some steps of an activation that is written out, and so its result.
    is_one_op: bool = True


def identify(callee: Any, approximate: str | None, cache: VerificationCache) -> Activation | None:
    """Returns the activation that `callee` computes, or None if there is no kernel for it."""
    key: Hashable
    if isinstance(callee, Module):
        state = callee.__dict__
        if "forward" in state:
            return None
        settings = [_setting(state[name]) for name in _setting_names(tuple(state))]
        key = type(callee), type(callee).forward, *settings
    else:
        key = callee.__func__ if type(callee) is MethodType else callee, approximate
    try:
        known: Activation | None = cache.functions[key]
    except TypeError:  # Something in the key cannot be hashed.
        return None
    except KeyError:
        function = _detached(callee, approximate)
        known = cache.functions[key] = function and in_isolation(lambda: _probe(function))
    return known


@functools.lru_cache(maxsize=256)
def _setting_names(names: tuple[str, ...]) -> list[str]:
    """Returns those of a module's attributes that its own class may have added."""
    return [name for name in names if name not in MODULE_STATE]


def _setting(value: object) -> object:
    """Returns a value that is equal for modules which were built in the same way."""
    if type(value) is functools.partial:
        return value.func, value.args, *value.keywords.items()
    return value.__func__ if type(value) is MethodType else value


def _is_constant(value: object) -> bool:
    """Tells whether a function, or a setting of a module, cannot change unnoticed."""
    if type(value) is functools.partial:
        return all(map(_is_constant, (value.func, *value.args, *value.keywords.values())))
    if type(value) is MethodType:
        return _is_constant(value.__func__)
    if isinstance(value, FunctionType):
        is_stateless = qualified_name(value).startswith("torch.") or not purity.has_state(value)
        return is_stateless and not purity.may_be_random(value)
    return value is None or value is functional.gelu or isinstance(value, int | float | str)


def _detached(callee: Any, approximate: str | None) -> Callable[[Tensor], Tensor] | None:
    """Returns `callee` as a function whose call no hook sees, or None if it has state."""
    if not isinstance(callee, Module):
        keywords = {} if approximate is None else {"approximate": approximate}
        # A method that reads its instance fails, and so is not fused.
        call: Any = (callee.__func__, None) if type(callee) is MethodType else (callee,)
        return functools.partial(*call, **keywords) if _is_constant(callee) else None
    cls, tables = type(callee), compat.tables_of(callee)
    settings = {name: vars(callee)[name] for name in _setting_names(tuple(vars(callee)))}
    classes = [base for base in cls.__mro__ if base not in Module.__mro__]
    names, methods = ["forward"], []
    for name in names:  # The list grows during the loop.
        for method in (vars(base).get(name) for base in classes):
            if isinstance(method, FunctionType):
                methods.append(method)
                names += {*method.__code__.co_names} - {*names}
    if tables.parameters or tables.buffers or tables.children:
        return None
    if not all(map(_is_constant, (*settings.values(), *methods))):
        return None
    module = object.__new__(cls)
    Module.__init__(module)
    vars(module).update(settings)
    return functools.partial(cls.forward, module)


def _points() -> Tensor:
    """Returns inputs from all the range of float16, to show an activation that is clipped."""
    large = torch.logspace(3, 15.9, 16, base=2, dtype=torch.float32)
    return torch.cat([-large, torch.linspace(-8, 8, 96, dtype=torch.float32), large]).view(2, -1)


def _agree(ours: compare.Results, stock: compare.Results, x: Tensor) -> bool:
    try:
        compare.check("output", ours.output, stock.output, _TOLERANCE * (1 + x.abs()))
        compare.check("gradient", ours.grad_input, stock.grad_input, 10 * _TOLERANCE)
    except compare.Mismatch:
        return False
    return bool(stock.output.isfinite().all())


def _probe(function: Callable[[Tensor], Tensor]) -> Activation | None:
    try:
        x = _points().requires_grad_().clone()
        output = function(x)
        is_in_place = output is x
        is_one_op = type(output.grad_fn).__name__ in ("SiluBackward0", "GeluBackward0")
        if function(_points().bfloat16()).dtype is not torch.bfloat16:
            return None
        stock = compare.step(lambda _, x: function(x.clone()), None, _points())
        for name, definition in DEFINITIONS.items():
            ours = compare.step(lambda known, x: known(x), definition, _points())
            if _agree(ours, stock, _points()):
                return Activation(name, is_in_place, is_one_op)
    except Exception:  # The callee may be anything.
        return None
    return None


def identify_gated(callee: Any, device: torch.device, cache: VerificationCache) -> str | None:
    """Returns the activation of a function of `gate` and `up` that runs only on `device`."""
    if callee not in cache.functions:
        cache.functions[callee] = in_isolation(lambda: _probe_gated(callee, device))
    name: str | None = cache.functions[callee]
    return name


def _probe_gated(callee: Callable[[Tensor, Tensor], Tensor], device: torch.device) -> str | None:
    def activation(x: Tensor) -> Tensor:
        up = compare.random_rows([1.0, 1.0], x.shape[1:], x.dtype).to(device)
        with torch.cuda.device_of(up):
            return (callee(x.to(device), up.clone()) / up).cpu()

    found = _probe(activation)
    return None if found is None else found.name
