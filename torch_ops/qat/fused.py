"""Linear layers that a server multiplies as one matrix. Pickles name `Fused` by this path.

In a checkpoint such siblings must all be packed or all unpacked, and share NVFP4's tensor scale.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import Linear, Module

from torch_ops._ops.quant.dynamic import magnitudes
from torch_ops.qat import lora, wrappers
from torch_ops.qat.rounding import rounding_of

_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def group_of(layer: str) -> tuple[str, tuple[str, ...]]:
    """Returns a value that is equal for the names of layers that are fused, and only for those."""
    parent, _, child = layer.rpartition(".")
    return parent, next((names for names in _SIBLINGS if child in names), (child,))


class Fused:
    """Siblings whose recipe goes by the exact amax, which they must then share as they train.

    This is no module, or `parent` would become its child.
    """

    def __init__(self, parent: Module, names: Sequence[str]) -> None:
        self.parent, self.names = parent, tuple(names)

    def amax(self, fetch: Callable[[Tensor], Tensor]) -> Tensor:
        weights = (lora.weight_of(getattr(self.parent, name), fetch) for name in self.names)
        return torch.stack([magnitudes.amax_of(weight, 0) for weight in weights]).amax()


def link_siblings(model: Module) -> None:
    """Has the prepared siblings in `model` share their amax, if their recipe needs that."""
    for parent in model.modules():
        groups: dict[object, dict[str, Module]] = {}
        for name, child in parent.named_children():
            rounding = rounding_of(layer := wrappers.innermost(child))
            if rounding and isinstance(layer, Linear) and rounding.recipe._weight_headroom() == 0:
                groups.setdefault(group_of(name), {})[name] = layer
        for siblings in (group for group in groups.values() if len(group) > 1):
            shared = Fused(parent, list(siblings))
            for rounding in filter(None, map(rounding_of, siblings.values())):
                rounding.fused = shared
