"""A module's configuration without its state, from which a trial builds modules of its own."""

import copy
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ops._core import compat

ANY_WIDTH = 64
_OF_EVERY_MODULE = frozenset(dir(Module()))


def _names_used_by(kind: type) -> set[str]:
    """In the code of its methods. Strings count too, for the sake of `getattr`."""
    names: set[str] = set()
    for base in set(kind.__mro__) - set(Module.__mro__):
        for method in vars(base).values():
            if isinstance(method, types.FunctionType):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
    return names - _OF_EVERY_MODULE


def _read(module: Any, name: str) -> Any:
    """A parametrization may have state and hooks, so its original stands for its result."""
    if not parametrize.is_parametrized(module, name):
        return getattr(module, name, None)
    originals = module.parametrizations[name]
    return max((*originals.parameters(False), *originals.buffers(False)), key=Tensor.numel)


def _whole_shape(module: Module, tensor: Tensor) -> tuple[int, ...]:
    """DeepSpeed and FSDP leave an empty or a flat part in a parameter's place."""
    if isinstance(module, torch.nn.GroupNorm):
        return (module.num_channels,)
    shape = getattr(module, "normalized_shape", getattr(tensor, "ds_shape", tensor.shape))
    return (ANY_WIDTH,) if 0 in shape else tuple(shape)


class Specimen:
    """What the code of `kind` can see of `module`, with no value of any tensor."""

    def __init__(self, module: Module, kind: type[Module], with_shapes: bool) -> None:
        self.kind = kind
        self.settings: dict[str, Any] = {}
        self.tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self.children: dict[str, Specimen] = {}
        for name in sorted(_names_used_by(kind).intersection(dir(module))):
            if name.startswith("__") or isinstance(getattr(kind, name, None), property):
                continue
            value = _read(module, name)
            if isinstance(value, Tensor):
                shape = _whole_shape(module, value) if with_shapes else (1,)
                self.tensors[name] = shape, value.dtype
            elif isinstance(value, Module):
                self.children[name] = Specimen(value, type(value), with_shapes)
            elif not callable(value):
                self.settings[name] = value

    def key(self) -> tuple[object, ...]:
        """Equal for modules that one trial speaks for."""
        settings = {k: (type(v), getattr(v, "__dict__", v)) for k, v in self.settings.items()}
        children = (child.key() for child in self.children.values())
        return self.kind, repr(settings), repr(self.tensors), *children

    def build(self, dtype: torch.dtype = torch.float32) -> Any:
        """The same each time. Floating tensors are random and of `dtype`, and the others 1."""
        module, generator = object.__new__(self.kind), torch.Generator().manual_seed(0)
        Module.__init__(module)
        state = vars(module)
        state.update({name: copy.copy(value) for name, value in self.settings.items()})
        state.update({name: child.build(dtype) for name, child in self.children.items()})
        for name, (shape, own) in self.tensors.items():
            values = torch.rand(shape, generator=generator, dtype=torch.float32) + 0.5
            state[name] = (
                values.to(dtype) if own.is_floating_point else values.ceil().sign().to(own)
            )
        state[compat.CALL] = module.forward  # which keeps global hooks out too
        # Accelerate's `init_empty_weights` patches the method, to send them to the meta device.
        state["register_parameter"] = state.__setitem__
        return module
