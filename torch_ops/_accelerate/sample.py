"""Records the configuration of a module, so that verification can build modules like it.

The module itself cannot be run. Its weights may be huge, sharded or on the meta device, and a call
would fire its hooks and move its observers.
"""

import copy
import inspect
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize

from torch_ops._core import compat

# The width to verify with where the module does not fix one.
DEFAULT_WIDTH = 64
_BASE_ATTRIBUTES = frozenset(dir(Module()))


def _names_used_by(cls: type) -> set[str]:
    """Returns the names in the methods of `cls`. Strings count too, as they may go to `getattr`."""
    names: set[str] = set()
    for base in set(cls.__mro__) - set(Module.__mro__):
        for method in vars(base).values():
            if isinstance(method, types.FunctionType):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
    return names - _BASE_ATTRIBUTES


def _read_attribute(module: Any, name: str) -> object:
    """Reads an attribute without running its parametrization, which may have state and hooks."""
    if not parametrize.is_parametrized(module, name):
        return getattr(module, name, None)
    originals = module.parametrizations[name]
    return max((*originals.parameters(False), *originals.buffers(False)), key=Tensor.numel)


def _unsharded_shape(module: Module, tensor: Tensor) -> tuple[int, ...]:
    """Returns a parameter's full shape, even if DeepSpeed or FSDP has emptied or flattened it."""
    if isinstance(module, torch.nn.GroupNorm):
        return (module.num_channels,)
    shape = getattr(module, "normalized_shape", getattr(tensor, "ds_shape", tensor.shape))
    return (DEFAULT_WIDTH,) if 0 in shape else tuple(shape)


class Sample:
    """Holds the attributes of `module` that the code of `cls` names, without any tensor's values.

    Unless `with_shapes` is set, every tensor is recorded as having one element.
    """

    def __init__(self, module: Module, cls: type[Module], with_shapes: bool) -> None:
        self.cls = cls
        # The GPU to use for stock code that cannot run on the CPU.
        self.gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        self.attributes: dict[str, object] = {}
        self.tensors: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        self.children: dict[str, Sample] = {}
        for name in sorted(_names_used_by(cls).intersection(dir(module))):
            if name.startswith("__") or isinstance(getattr(cls, name, None), property):
                continue
            value = _read_attribute(module, name)
            if isinstance(value, Tensor):
                shape = _unsharded_shape(module, value) if with_shapes else (1,)
                self.tensors[name] = shape, value.dtype
                self.gpu = value.get_device() if value.is_cuda else self.gpu
            elif isinstance(value, Module):
                self.children[name] = Sample(value, type(value), with_shapes)
            elif not callable(value):
                self.attributes[name] = value

    def key(self) -> tuple[object, ...]:
        """Returns a value that is equal for all modules that one verification covers."""
        attributes = {k: (type(v), getattr(v, "__dict__", v)) for k, v in self.attributes.items()}
        children = (child.key() for child in self.children.values())
        return self.cls, repr(attributes), repr(self.tensors), *children

    def build(self, dtype: torch.dtype = torch.float32) -> Any:
        """Returns a new instance of `cls` on the CPU, with the same values each time.

        Its floating tensors are random and have `dtype`. Its other tensors are filled with 1.
        """
        module, generator = object.__new__(self.cls), torch.Generator().manual_seed(0)
        Module.__init__(module)
        state = vars(module)
        state.update({name: copy.copy(value) for name, value in self.attributes.items()})
        state.update({name: child.build(dtype) for name, child in self.children.items()})
        for name, (shape, own_dtype) in self.tensors.items():
            values = torch.rand(shape, generator=generator, dtype=torch.float32) + 0.5
            is_floating = own_dtype.is_floating_point
            state[name] = values.to(dtype) if is_floating else torch.ones(shape, dtype=own_dtype)
        # A call goes straight to `forward`, so that global module hooks do not see it.
        state[compat.CALL] = module.forward
        # Accelerate's `init_empty_weights` patches this method, and would move a new parameter to
        # the meta device.
        state["register_parameter"] = state.__setitem__
        return module
