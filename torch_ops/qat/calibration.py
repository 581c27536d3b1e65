"""Saves NVFP4's running maxima with a PEFT adapter. Pickles name `RunningMaxima` by this path."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.qat import fused
from torch_ops.qat.rounding import Prepared, rounding_of


def maxima_of(model: Module) -> list[Tensor]:
    layers = (module for module in model.modules() if isinstance(module, Prepared))
    return [maximum for layer in layers for maximum in layer.running_maxima().values()]


class RunningMaxima(Module):
    """A child of PEFT's tuner, which saves its own children and nothing of the model inside it.

    Its state is a vector if the model trained with the exact amax, as all did in release 0.2, and
    otherwise a matrix of one row. Loading a vector puts the model back under that rule.
    """

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.models = [model]  # in a list, or it would become a child

    def get_extra_state(self) -> Tensor:
        maxima = maxima_of(self.models[0])
        if not maxima:
            return torch.empty(0)
        state = torch.stack([maximum.to(maxima[0].device, torch.float32) for maximum in maxima])
        roundings = filter(None, map(rounding_of, self.models[0].modules()))
        return state if any(rounding.recipe.exact_amax for rounding in roundings) else state[None]

    def set_extra_state(self, state: Tensor) -> None:
        model = self.models[0]
        maxima = maxima_of(model)
        if state.numel() != len(maxima):
            raise ValueError(
                f"torch_ops.qat: the adapter has {state.numel()} running maxima, and the model "
                f"{len(maxima)}: prepare it with the `ignore` that the adapter was trained with"
            )
        for maximum, value in zip(maxima, state.flatten(), strict=True):
            maximum.copy_(value)
        if state.ndim == 1:
            for rounding in filter(None, map(rounding_of, model.modules())):
                rounding.recipe = dataclasses.replace(rounding.recipe, exact_amax=True)
            fused.link_siblings(model)


def save_with_adapters(tuner: Module, model: Module) -> None:
    if maxima_of(model):
        tuner.add_module("running_maxima", RunningMaxima(model))
