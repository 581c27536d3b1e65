"""Stores Llama 4's experts as the linear layers that transformers expects beside packed layers."""

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.qat.exporting.conversion import Group, Rows
from torch_ops.qat.quantizers import Tensors

_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def keys_in(model: Module) -> set[str]:
    """Finds the weights that transformers replaces as it loads a compressed-tensors checkpoint."""
    return {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if type(module).__name__ == "Llama4TextExperts"
        for name in _LAYERS
    }


def _cut(key: str, stack: Tensor) -> Tensors:
    """Cuts a tensor whose first two dimensions run over the experts and over their outputs."""
    path, _, name = key.rpartition(".")
    layers = _LAYERS[name]
    return {
        f"{path}.{index}.{layer}.weight": weight
        for index, expert in enumerate(stack)
        for layer, weight in zip(layers, expert.chunk(len(layers)), strict=True)
    }


def tensors_for(key: str, stack: Tensor) -> Tensors:
    """Cuts such a weight, which the model stores transposed, into those layers."""
    return _cut(key, stack.mT)


def group_for(key: str, stack: Tensor) -> Group:
    shapes = {name: weight.shape for name, weight in tensors_for(key, stack.to("meta")).items()}
    return Group((key,), shapes, is_converted=False)


def rows_for(key: str, shape: torch.Size) -> dict[str, list[Rows]]:
    """Says which rows each layer has, given the weight's shape with its inputs last."""
    numbers = torch.arange(shape[:-1].numel(), device="cpu").view(shape[:-1])
    return {name: [Rows(key, indices)] for name, indices in _cut(key, numbers).items()}
