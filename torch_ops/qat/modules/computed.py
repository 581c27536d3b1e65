"""Handles the tensors that pruning, a weight norm or a parametrization computes from others."""

from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize

from torch_ops._core import compat
from torch_ops.qat.modules import wrappers

_HOOKS = "BasePruningMethod", "WeightNorm", "SpectralNorm"


def _hooks(module: Module) -> dict[int, Any]:
    """Returns the hooks by which pruning and the older weight norms compute a tensor at a call."""
    hooks = compat.tables_of(module).pre_hooks.items()
    return {handle: hook for handle, hook in hooks if any(wrappers.is_a(hook, k) for k in _HOOKS)}


def _hooked_names(module: Module) -> list[str]:
    return [getattr(hook, "name", None) or hook._tensor_name for hook in _hooks(module).values()]


def _parametrizations(module: Module) -> dict[str, Module]:
    holder = compat.tables_of(module).children.get("parametrizations")
    return {} if holder is None else dict(holder.named_children())


def names_in(module: Module) -> list[str]:
    """Names the tensors of `module` that are computed from others."""
    return [*_hooked_names(module), *_parametrizations(module)]


def values_in(module: Module) -> dict[str, Tensor]:
    """Computes those tensors. Pass a copy of the module, because this writes to its attributes."""
    for part in module.modules():
        part.training = False  # A spectral norm would otherwise take another step.
    for hook in _hooks(module).values():
        hook(module, ())
    found = {name: getattr(module, name) for name in _hooked_names(module)}
    return found | {name: compute() for name, compute in _parametrizations(module).items()}


def replace(module: Module, values: dict[str, Tensor]) -> None:
    """Puts parameters with `values` in the place of those tensors and of their sources."""
    names, prefixes = names_in(module), tuple(f"{name}_" for name in _hooked_names(module))
    tables = compat.tables_of(module)
    for tensors in (tables.parameters, tables.buffers):
        for name in [name for name in tensors if name.startswith(prefixes)]:
            del tensors[name]
    for handle in _hooks(module):
        del tables.pre_hooks[handle]
    tables.children.pop("parametrizations", None)
    # A copy shares the class that `parametrize` made, so that class itself must not be changed.
    if is_made_by_parametrize(type(module)):
        module.__class__ = type(module).__bases__[0]
    for name in names:
        vars(module).pop(name, None)
        tables.parameters[name] = Parameter(values[name].detach().clone())


def is_made_by_parametrize(kind: type) -> bool:
    return kind.__module__ == parametrize.__name__ and kind.__name__.startswith("Parametrized")
