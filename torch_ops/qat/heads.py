"""Stops a training whose loss bypasses a rounded output layer.

The fused losses of TRL and Liger multiply by that layer's weight themselves. It would then train
unrounded, and be exported rounded. They replace the model's `forward` at any time, so only running
the model shows this: its base model is called again and again, and the output layer never.
"""

from typing import Any

import torch
from torch.nn import Module

from torch_ops._core import compat
from torch_ops.qat import layers
from torch_ops.qat.modules import wrappers

_MOST_PASSES = 2  # of the base model in a row, since a loss may collect a few of them first


class _Passes:
    """Counts the base model's training passes since the last call of the output layer."""

    def __init__(self) -> None:
        self.count = 0

    def __deepcopy__(self, _: object) -> "_Passes":
        return self  # PEFT's `modules_to_save` calls a copy of the output layer.

    def after_base_model(self, module: Module, *_: object) -> None:
        if not (module.training and torch.is_grad_enabled()):
            return
        self.count += 1
        if self.count > _MOST_PASSES:
            raise RuntimeError(
                "torch_ops.qat: the output layer is prepared, but the loss never calls it, so it "
                "would train unrounded. The fused losses of TRL and Liger use its weight directly: "
                "leave the output layer out of the recipe, or train with the model's own loss"
            )

    def after_head(self, *_: object) -> None:
        self.count = 0


def watch(model: Module) -> None:
    """Starts counting in each model of transformers whose output layer is prepared."""
    part: Any
    for part in filter(wrappers.is_pretrained, model.modules()):
        prepared = [c for c in part.children() if layers.preparation_of(wrappers.innermost(c))]
        head: Any = part.get_output_embeddings() if prepared else None
        if head in prepared and part.base_model is not part:
            passes = _Passes()
            part.base_model.register_forward_hook(passes.after_base_model)
            for layer, _ in layers.prepared_in(head):
                layer.register_forward_hook(passes.after_head)


def watch_copy(copied: Module, head: Module) -> None:
    """Has a call of `copied` count as one of `head`, if that is a watched output layer."""
    for hook in compat.forward_hooks_of(head).values():
        if isinstance(getattr(hook, "__self__", None), _Passes):
            copied.register_forward_hook(hook)


def unwatch(model: Module) -> None:
    for module in model.modules():
        hooks = compat.forward_hooks_of(module)
        for key, hook in [*hooks.items()]:
            if isinstance(getattr(hook, "__self__", None), _Passes):
                del hooks[key]
