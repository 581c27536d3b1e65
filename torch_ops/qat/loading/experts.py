"""Stacks the experts that a checkpoint holds as linear layers, where transformers would not.

Llm-compressor gives each expert of any architecture a `gate_proj`, an `up_proj` and a `down_proj`.
Transformers knows those names only for the models that are published with them.
"""

from collections.abc import Collection, Mapping
from types import EllipsisType
from typing import Protocol

import torch
from torch import Tensor, nn

from torch_ops.qat import layers
from torch_ops.qat.exporting import conversion
from torch_ops.qat.exporting.conversion import Rows
from torch_ops.qat.modules import wrappers

_FIRST = ".0.down_proj.weight"


class Value(Protocol):
    """A tensor, or something that gives one when transformers asks for `value[...]`."""

    def __getitem__(self, _: EllipsisType, /) -> Tensor: ...


def _rows_of(experts: nn.Module, key: str, shape: torch.Size) -> dict[str, Rows]:
    """Says which rows of a weight or a bias each linear layer has. Its names start at the index."""
    name = key.rpartition(".")[2]
    numbers = torch.arange(shape[0] * shape[1], device="cpu").view(shape[:2])
    if not name.startswith("gate_up_proj"):
        parts = {name.removesuffix("_bias"): numbers}
    elif getattr(experts, "is_concatenated", True):
        parts = dict(zip(("gate_proj", "up_proj"), numbers.chunk(2, 1), strict=True))
    else:
        parts = {"gate_proj": numbers[:, 0::2], "up_proj": numbers[:, 1::2]}
    ending = "bias" if name.endswith("_bias") else "weight"
    return {
        f"{index}.{layer}.{ending}": Rows(key, indices)
        for layer, part in parts.items()
        for index, indices in enumerate(part)
    }


class Stack:
    """A weight or a bias of experts. It is joined from the files' layers once it is indexed."""

    def __init__(self, experts: nn.Module, key: str, path_in_files: str) -> None:
        kind, tensor = layers.kind_of(experts), experts.get_parameter(key.rpartition(".")[2])
        self.is_transposed = tensor.ndim == 3 and bool(kind and kind.stores_transposed(experts))
        self.shape = tensor.mT.shape if self.is_transposed else tensor.shape
        rows = _rows_of(experts, key, self.shape)
        self.rows = {f"{path_in_files}.{name}": own for name, own in rows.items()}
        self.parts: Mapping[str, Value] = {}

    def __getitem__(self, _: EllipsisType) -> Tensor:
        stack = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        for name, rows in self.rows.items():
            stack.flatten(0, 1)[rows.indices] = self.parts[name][...].float()
        return stack.mT.contiguous() if self.is_transposed else stack


def stacks_in(model: nn.Module, names: Collection[str]) -> dict[str, Stack]:
    """Finds the tensors of the model that are to be joined from those with these names."""
    if not wrappers.is_pretrained(model):
        return {}
    modules, loader = dict(model.named_modules()), conversion.Loader(model, model.state_dict())
    found = {}
    for path in (
        n.removesuffix(_FIRST) for n in names if n.endswith(_FIRST) and not loader.loads(n)
    ):
        own_path = loader.destination(f"{path}.down_proj")[0].rpartition(".")[0]
        kind = layers.kind_of(experts := modules.get(own_path, nn.Identity()))
        weights = kind.weight_names(experts) if kind else ()
        for name, _ in experts.named_parameters(recurse=False):
            if name.removesuffix("_bias") in weights:
                found[f"{own_path}.{name}"] = Stack(experts, f"{own_path}.{name}", path)
    return {key: stack for key, stack in found.items() if all(n in names for n in stack.rows)}
