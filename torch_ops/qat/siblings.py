"""Knows which linear layers a server fuses into one matrix, such as q, k and v.

In a checkpoint, such siblings must be all packed or all unpacked, and share NVFP4's tensor scale.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_ops._core import compat, routing
from torch_ops._ops.quant.dynamic import magnitudes
from torch_ops.qat import layers, lora
from torch_ops.qat.basis import Basis
from torch_ops.qat.modules import wrappers
from torch_ops.qat.modules.placement import Placement
from torch_ops.qat.quantizers import Fetch, WeightQuantizer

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
    """Returns a value that is equal for the names of two layers exactly if they are fused."""
    parent, _, child = layer.rpartition(".")
    return parent, next((names for names in _SIBLINGS if child in names), (child,))


def _gather(parent: Module | None, tensor: Any) -> Tensor:
    """Reads the weight of a sibling that stays offloaded or sharded until it is called itself."""
    if tensor.is_meta and parent is not None:
        return Placement(parent).stored(tensor)
    whole: Tensor = tensor.full_tensor() if routing.is_sharded(tensor) else tensor
    return whole.detach()


class Siblings:
    """Fused layers whose recipe goes by the exact amax, which they must share as they train.

    The layers are looked up in their parent at each call, because PEFT may have wrapped them. The
    reference to the parent is weak, so that a deleted model is freed at once. A layer that outlives
    its parent goes by the parameters that its siblings had.
    """

    def __init__(self, parent: Module, names: Iterable[str]) -> None:
        self.parent, self.names = weakref.ref(parent), tuple(names)
        self.parameters: list[dict[str, Parameter | None]] = []

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"parent": self.parent()}

    def __setstate__(self, state: dict[str, object]) -> None:
        # If the parent is gone, a new module stands in for it, and is gone at once too.
        parent = Module() if state["parent"] is None else state["parent"]
        vars(self).update(state, parent=weakref.ref(parent))

    def amax(self, fetch: Fetch | None) -> Tensor:
        parent = self.parent()
        fetch = functools.partial(_gather, parent) if fetch is None else fetch
        if parent is None:
            weights = [fetch(w) for own in self.parameters if (w := own["weight"]) is not None]
        else:
            weights = [lora.merged_weight(getattr(parent, name), fetch) for name in self.names]
        return torch.stack([magnitudes.amax_of(weight, 0) for weight in weights]).amax()

    def add_to(self, basis: Basis) -> None:
        if (parent := self.parent()) is None:
            basis.is_stable = False
            return
        for name in self.names:
            layer = basis.add_child(parent, name)
            if lora.wraps_linear(layer):
                layer = lora.add_adapters(layer, basis)
            basis.add_parameter(layer, "weight")


def link(model: Module) -> None:
    """Has the prepared siblings in `model` share their amax, if their recipe needs that."""
    for parent in model.modules():
        groups: dict[object, dict[str, tuple[Module, WeightQuantizer]]] = {}
        for name, child in parent.named_children():
            preparation = layers.preparation_of(layer := wrappers.innermost(child))
            quantizer = preparation.weights.get("weight") if preparation else None
            if quantizer is not None and quantizer.headroom == 0:
                groups.setdefault(group_of(name), {})[name] = layer, quantizer
        for group in (group for group in groups.values() if len(group) > 1):
            siblings = Siblings(parent, group)
            for layer, quantizer in group.values():
                siblings.parameters.append(compat.tables_of(layer).parameters)
                quantizer.shared = siblings
