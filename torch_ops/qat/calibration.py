"""The running maxima of NVFP4's activations, and what keeps them whole in a checkpoint.

Pickles name `RunningMaxima` by this path.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_ops._core import routing
from torch_ops.qat.rounding import rounding_of

_MODELS: weakref.WeakSet[Module] = weakref.WeakSet()


def maxima_of(model: Module) -> list[Tensor]:
    layers: list[Any] = [module for module in model.modules() if rounding_of(module)]
    found = (getattr(layer, name, None) for layer in layers for name in layer.amax_names())
    return [maximum for maximum in found if maximum is not None]


def _stacked(maxima: list[Tensor]) -> Tensor:
    return torch.stack([maximum.to(maxima[0].device, torch.float32) for maximum in maxima])


def _overwrite(maxima: list[Tensor], values: Tensor) -> None:
    for maximum, value in zip(maxima, values, strict=True):
        maximum.copy_(value)


class RunningMaxima(Module):
    """A child of PEFT's tuner, which saves its own children and nothing of the model inside it."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.models = [model]  # in a list, or it would become a child

    def get_extra_state(self) -> Tensor:
        maxima = maxima_of(self.models[0])
        return _stacked(maxima) if maxima else torch.empty(0)

    def set_extra_state(self, state: Tensor) -> None:
        maxima = maxima_of(self.models[0])
        if state.shape != (len(maxima),):
            raise ValueError(
                f"torch_ops.qat: the adapter has {state.numel()} running maxima, and the model "
                f"{len(maxima)}: prepare it with the `ignore` that the adapter was trained with"
            )
        _overwrite(maxima, state)


def save_with_adapters(tuner: Module, model: Module) -> None:
    if maxima_of(model):
        tuner.add_module("running_maxima", RunningMaxima(model))


def _all_reduce(optimizer: torch.optim.Optimizer, *_: object) -> None:
    first: Any = next((p for group in optimizer.param_groups for p in group["params"]), None)
    if not routing.is_sharded(first):
        return
    for model in _MODELS:
        if any(p is first for p in model.parameters()) and (maxima := maxima_of(model)):
            values = _stacked(maxima)
            for group in first.device_mesh.get_all_groups():
                distributed.all_reduce(values, distributed.ReduceOp.MAX, group)
            _overwrite(maxima, values)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_all_reduce)


def agree_after_each_step(model: Module) -> None:
    """FSDP leaves each process its own buffers, and a checkpoint has those of one.

    After a step all processes are at the same place, and no pass is left to be recomputed.
    """
    if maxima_of(model):
        _MODELS.add(model)
        _watch_optimizers()
