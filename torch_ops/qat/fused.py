"""Linear layers that a server multiplies as one matrix, and that so share NVFP4's tensor scale.

Pickles name `Fused` by this path.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from torch_ops._core import compat, routing
from torch_ops.dynamic import magnitudes
from torch_ops.qat import lora
from torch_ops.qat.rounding import Fetch, Share

SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def _whole(tensor: Any) -> Any:
    """A sibling that FSDP wraps by itself is sharded outside its own call."""
    return (tensor.full_tensor() if routing.is_sharded(tensor) else tensor).detach()


class Fused:
    """The first layer to get an input works out all the shares.

    Each of the others uses its own once, and only for that very input, so that no share outlasts a
    step. This is no module, or `parent` would become its child.
    """

    def __init__(self, parent: Module, names: Sequence[str]) -> None:
        self.parent, self.names = parent, tuple(names)
        self._input: weakref.ref[Tensor] | None = None
        self._waiting: dict[int, tuple[Share, int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_input": None, "_waiting": {}}

    def _weights(self, fetch: Fetch) -> list[Tensor]:
        return [lora.weight_of(getattr(self.parent, name), fetch) for name in self.names]

    def amax(self, fetch: Fetch) -> Tensor:
        return magnitudes.largest(*self._weights(fetch))

    def share_of(self, layer: Any, input: Tensor) -> Share:
        if is_compiling() or not routing.runs_eagerly(input) or input.is_inference():
            return Share(self.amax(_whole))
        share, version = self._waiting.pop(id(layer), (None, None))
        is_same_input = self._input is not None and self._input() is input
        if share is not None and is_same_input and version == self._changes(input):
            return share
        weights, self._input = self._weights(_whole), weakref.ref(input)
        amax, version = magnitudes.largest(*weights), self._changes(input)
        self._waiting = {
            id(sibling): (Share(amax, weight), version)
            for sibling, weight in zip(self._layers(), weights, strict=True)
        }
        return self._waiting.pop(id(layer), (Share(amax), 0))[0]

    def _layers(self) -> list[Any]:
        return [lora.base_of(getattr(self.parent, name)) for name in self.names]

    def _changes(self, input: Tensor) -> int:
        return sum(map(compat.version_of, (input, *(layer.weight for layer in self._layers()))))
