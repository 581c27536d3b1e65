"""Gets NVFP4's running maxima into the files of a PEFT adapter, and out of them again."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.qat import layers, siblings


def _maxima_in(model: Module) -> list[Tensor]:
    return [maximum for layer, _ in layers.prepared_in(model) for maximum in layer.running_maxima()]


class RunningMaxima(Module):
    """Presents all the maxima of a model as its own state.

    It is a child of PEFT's tuner, which saves the state of its children but none of the model's
    buffers. The state is a vector if the model trained with `exact_amax`, as every model of release
    0.2 did, and otherwise a matrix of one row. Loading a vector switches `exact_amax` on.
    """

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.models = [model]  # The list keeps the model from becoming a child.

    def get_extra_state(self) -> Tensor:
        model = self.models[0]
        if not (maxima := _maxima_in(model)):
            return torch.empty(0)
        state = torch.stack([maximum.to(maxima[0].device, torch.float32) for maximum in maxima])
        is_exact = any(each.recipe.exact_amax for _, each in layers.prepared_in(model))
        return state if is_exact else state[None]

    def set_extra_state(self, state: Tensor) -> None:
        model = self.models[0]
        maxima = _maxima_in(model)
        if state.numel() != len(maxima):
            raise ValueError(
                f"torch_ops.qat: the adapter has {state.numel()} running maxima, and the model "
                f"{len(maxima)}: prepare it with the `ignore` that the adapter was trained with"
            )
        for maximum, value in zip(maxima, state.flatten(), strict=True):
            maximum.copy_(value)
        if state.ndim == 1:
            for layer, preparation in layers.prepared_in(model):
                recipe = dataclasses.replace(preparation.recipe, exact_amax=True)
                layer.use_recipe(recipe, preparation.name)
            siblings.link(model)


def save_maxima_with(tuner: Module, model: Module) -> None:
    if _maxima_in(model):
        tuner.add_module("running_maxima", RunningMaxima(model))
