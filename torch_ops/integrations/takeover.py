"""What `accelerate` puts in the place of a module's `forward`.

It lives on the instance. The module keeps its class, which torch.ao's `convert`, torch.fx,
parametrizations and FSDP all go by.
"""

import functools
import importlib
import types
import weakref
from typing import Any

from torch import Tensor
from torch.nn import Module

# By the package that a `forward` comes from. Each of these modules has a `find`, and loads only
# once a module of its library has turned up.
_INTEGRATIONS = {
    "torch.nn": "torch_nn",
    "torch.ao": "torch_ao",
    "torch_ops": "torch_nn",
    "torchao": "torchao",
    "timm": "timm",
    "torchvision": "torchvision",
    "transformers": "transformers",
    "transformers_modules": "transformers",  # code that came with a checkpoint
}
# DataParallel's replicas copy a module's attributes, and would all run the original.
_REPLICATE = "_replicate_for_data_parallel"


def _forward(self: "Takeover", *args: Any, **kwargs: Any) -> Tensor:
    """It runs with another module's globals, and so may name nothing but built-ins."""
    module = self.module
    if type(module).forward is self.replaces:  # which a later patch or `restore` ends
        if len(args) == 1 and not kwargs:
            return self.run(module, args[0])
        if not args and (self.input_name(),) == (*kwargs,):
            return self.run(module, kwargs[self.input_name()])
    return self.stock(*args, **kwargs)


@functools.cache
def _dressed_as(stock: types.FunctionType) -> types.FunctionType:
    """`_forward`, in which `inspect` and TorchScript find the source and globals of `stock`."""
    code = _forward.__code__.replace()  # torch.compile keeps its graphs by code object
    function = types.FunctionType(code, stock.__globals__, "forward")
    vars(function)["__wrapped__"] = stock
    return function


class Takeover:
    """Subclasses override `run`, and leave to `stock` what they cannot do or would not gain by."""

    def __init__(self, module: Module, low_precision: bool) -> None:
        self.module, self.low_precision = module, low_precision
        self.replaces: object = type(module).forward

    @classmethod
    def objection(cls, module: Any) -> str | None:
        """Why this module must be left alone, although its class is known."""
        return None

    def run(self, module: Any, x: Tensor) -> Tensor:
        return self.stock(x)

    def stock(self, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = type(self.module).forward(self.module, *args, **kwargs)
        return output

    def input_name(self) -> str:
        return type(self.module).forward.__code__.co_varnames[1]

    @property
    def forward(self) -> types.MethodType:
        """A method, since torch.compile would compile anew for each callable object."""
        return types.MethodType(_dressed_as(type(self.module).forward), self)

    def __reduce__(self) -> tuple[Any, ...]:
        return revive, (self.module, self.low_precision)

    def install(self) -> None:
        vars(self.module).update({"forward": self.forward, _REPLICATE: self.replicate})

    def replicate(self) -> Module:
        replica: Module = getattr(type(self.module), _REPLICATE)(self.module)
        if "forward" in _holders(replica, self):
            type(self)(replica, self.low_precision).install()
        return replica


class WeakTakeover(Takeover):
    """For modules with large tensors, which a cycle would keep until the collector runs."""

    @property
    def module(self) -> Module:
        module = self._module()
        if module is None:
            raise ReferenceError("torch_ops: this forward has outlived its accelerated module")
        return module

    @module.setter
    def module(self, module: Module) -> None:
        self._module = weakref.ref(module)


def _holders(module: Module, takeover: Takeover) -> list[str]:
    """A hook that wraps `forward` keeps the old one under another name."""
    return [
        name
        for name, value in vars(module).items()
        if isinstance(value, types.MethodType) and value.__self__ is takeover and name != _REPLICATE
    ]


def installed_in(module: Module) -> Takeover | None:
    owner = getattr(vars(module).get(_REPLICATE), "__self__", None)
    return owner if isinstance(owner, Takeover) else None


def uninstall(module: Module) -> None:
    takeover = installed_in(module)
    if takeover is None:
        return
    del vars(module)[_REPLICATE]
    if takeover.module is module:  # and not the original of a shallow copy
        takeover.replaces = None  # for a wrapper that keeps it out of reach
    for name in _holders(module, takeover):
        del vars(module)[name]
        if name != "forward":
            vars(module)[name] = types.MethodType(type(module).forward, module)


def qualified(function: Any) -> str:
    """Where a function was written, which a wrapper cannot claim as it can `__module__`."""
    if not isinstance(function, types.FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


def find(kind: type[Module]) -> type[Takeover] | None:
    """What can stand in for the `forward` of this class."""
    name = qualified(kind.forward)
    for package, integration in _INTEGRATIONS.items():
        if name.startswith(f"{package}."):
            found: type[Takeover] | None = importlib.import_module(
                f"torch_ops.integrations.{integration}"
            ).find(kind)
            return found
    return None


def revive(module: Module, low_precision: bool) -> Takeover:
    """Pickles name this function, and a takeover's `forward` and `replicate`.

    `module` has no state yet. If its library has changed the class since, the stock `forward` runs.
    """
    try:
        found = find(type(module))
    except ImportError:
        found = None
    return (found or Takeover)(module, low_precision)
