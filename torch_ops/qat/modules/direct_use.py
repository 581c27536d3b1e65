"""Finds the layers whose weight a parent module uses directly, without calling the layer.

`nn.MultiheadAttention` does so with its `out_proj`. Such a layer would train unrounded, and then be
exported rounded. The search reads bytecode and not source, because a class that was defined in a
notebook or a prompt may have no source.
"""

import dis
import inspect
from types import FunctionType

from torch import nn

# If one of these names follows `layer.weight`, the code is not after the weight's values.
_HARMLESS = "dtype", "device", "shape", "size", "Tensor", "torch"


def _forward_methods(parent: type) -> list[FunctionType]:
    """Lists the forward methods of a class, and all the methods that they reach by name."""
    methods = {n: inspect.unwrap(f) for n, f in inspect.getmembers(parent, inspect.isfunction)}
    found = [methods.pop(name) for name in [*methods] if "forward" in name]
    for method in found:  # The list grows during the loop.
        names = getattr(getattr(method, "__code__", None), "co_names", ())
        found += [methods.pop(name) for name in names if name in methods]
    return found


def children_used_directly(parent: type) -> set[str]:
    """Returns each name for which the forward pass of a class evaluates `<name>.weight`."""
    if issubclass(parent, nn.TransformerEncoderLayer):
        return set()  # Only its fast path does, and a prepared layer switches that off.
    found = {"out_proj"} if issubclass(parent, nn.MultiheadAttention) else set()
    for method in _forward_methods(parent):
        loads = [
            step.argval if step.opname.startswith("LOAD_") else None
            for step in dis.get_instructions(method)
        ]
        # From Python 3.13 on, one instruction may load two variables.
        loads = [name[-1] if isinstance(name, tuple) and name else name for name in loads]
        for child, attribute, after in zip(loads, loads[1:], loads[2:], strict=False):
            if attribute == "weight" and isinstance(child, str) and after not in _HARMLESS:
                found.add(child)
    return found


def uses_its_own_weight(layer: type) -> bool:
    """Tells whether the forward pass of a class evaluates `self.weight`."""
    return "self" in children_used_directly(layer)
