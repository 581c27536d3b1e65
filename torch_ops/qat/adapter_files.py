"""Gets running maxima and importances into the files of a PEFT adapter, and out of them again."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from torch_ops.qat import layers, siblings


def _maxima_in(model: Module) -> list[Tensor]:
    return [maximum for layer, _ in layers.prepared_in(model) for maximum in layer.running_maxima()]


def _is_exact(model: Module) -> bool:
    return any(each.recipe.exact_amax for _, each in layers.prepared_in(model))


class RunningMaxima(Module):
    """Presents all the maxima of a model as its own state.

    It is a child of PEFT's tuner, which saves the state of its children but none of the model's
    buffers. The state is a vector if the model trained with `exact_amax`, as every model of release
    0.2 did, and otherwise a matrix of one row. Loading a vector into a model without `exact_amax`
    gives it the rule of 0.2, which has that option on and the search off.
    """

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.models = [model]  # The list keeps the model from becoming a child.

    def get_extra_state(self) -> Tensor:
        model = self.models[0]
        if not (maxima := _maxima_in(model)):
            return torch.empty(0)
        state = torch.stack([maximum.to(maxima[0].device, torch.float32) for maximum in maxima])
        return state if _is_exact(model) else state[None]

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
        if state.ndim == 1 and not _is_exact(model):
            for layer, preparation in layers.prepared_in(model):
                weights: Any = preparation.recipe.weights
                if weights._spec().search:
                    weights = dataclasses.replace(weights, search=False)
                recipe = dataclasses.replace(preparation.recipe, weights=weights, exact_amax=True)
                layer.use_recipe(recipe, preparation.name)
            siblings.link(model)


class _Searched(NamedTuple):
    """A weight whose scales are searched."""

    copies: list[layers.PreparedLayer]  # its layer, and those that `modules_to_save` has made of it
    name: str
    shape: tuple[int, ...]


def _searched_in(model: Module) -> list[_Searched]:
    return [
        _Searched([layer for layer, _ in copies], name, shape)
        for copies in layers.prepared_by_name(model).values()
        for name, shape in copies[-1][1].importance_shapes.items()
    ]


class Importances(Module):
    """Presents all the importances of a model as its own state, as `RunningMaxima` does its part.

    The state is one vector, with NaN for a weight whose importance is uniform. If all are, there is
    no state, and the adapter's file is a stock one.
    """

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.models = [model]

    def get_extra_state(self) -> Tensor:
        parts = []
        for copies, name, shape in _searched_in(self.models[0]):
            found = copies[-1].importances().get(name)
            uniform = torch.full(shape, torch.nan, dtype=torch.float32, device="cpu")
            parts.append((uniform if found is None else found.cpu()).flatten())
        return torch.cat(parts)

    def set_extra_state(self, state: Tensor) -> None:
        searched = _searched_in(self.models[0])
        sizes = [math.prod(each.shape) for each in searched]
        if state.shape != (sum(sizes),):
            raise ValueError(
                f"torch_ops.qat: the adapter has importances for {state.numel()} inputs, and the "
                f"model takes {sum(sizes)}: prepare it as it was for the adapter's training"
            )
        for (copies, name, shape), part in zip(searched, state.split(sizes), strict=True):
            for layer in copies:
                layer.set_importance(name, None if part.isnan().any() else part.view(shape))

    def _save_to_state_dict(self, *args: Any) -> None:
        if any(layer.importances() for layer, _ in layers.prepared_in(self.models[0])):
            super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            super()._load_from_state_dict(state, prefix, *args)


def save_state_with(tuner: Module, model: Module) -> None:
    if _searched_in(model):
        tuner.add_module("importances", Importances(model))
    if _maxima_in(model):
        tuner.add_module("running_maxima", RunningMaxima(model))
