"""Stores Llama 4's experts as the linear layers that transformers expects beside packed layers."""

from torch import Tensor
from torch.nn import Module

from torch_ops.qat.quantizers import Tensors

_LAYERS = "gate_proj", "up_proj", "down_proj"


def modules_in(model: Module) -> dict[str, Module]:
    """Finds the experts that transformers replaces as it loads a compressed-tensors checkpoint."""
    modules = model.named_modules()
    return {
        name: module for name, module in modules if type(module).__name__ == "Llama4TextExperts"
    }


def layer_names(modules: dict[str, Module]) -> set[str]:
    return {
        f"{name}.{index}.{layer}"
        for name, module in modules.items()
        for index in range(len(module.get_parameter("down_proj")))
        for layer in _LAYERS
    }


def tensors_for(key: str, stack: Tensor) -> Tensors:
    """Cuts one of such a module's two weights, which it stores transposed, into those layers."""
    path, _, name = key.rpartition(".")
    layers = _LAYERS[:2] if name == "gate_up_proj" else _LAYERS[2:]
    return {
        f"{path}.{index}.{layer}.weight": weight
        for index, expert in enumerate(stack)
        for layer, weight in zip(layers, expert.mT.chunk(len(layers)), strict=True)
    }
