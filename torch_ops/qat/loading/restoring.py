"""Prepares a stock model as the entries of a checkpoint say, and gives it their state."""

from pathlib import Path

from torch import nn

from torch_ops.qat import layers, pieces, planning, preparing, select
from torch_ops.qat.fixed import FixedQuantizer
from torch_ops.qat.loading import files, scales
from torch_ops.qat.records import Entry

Entries = dict[str, Entry]


def trainable(model: nn.Module, entries: Entries) -> Entries:
    """Leaves out what another tool has packed, but `prepare` could not round."""
    weights = [*select.weights(model, named={*model.modules()})]
    recipes: dict[nn.Module, set[object]] = {weight.module: set() for weight in weights}
    for weight in weights:  # Experts have two weights, which must agree.
        is_usable = weight.reason is None and weight.name in entries
        recipes[weight.module].add(entries[weight.name].recipe if is_usable else None)
    whole = {module for module, found in recipes.items() if len(found) == 1 and None not in found}
    return {weight.name: entries[weight.name] for weight in weights if weight.module in whole}


def choices(folder: Path, model: nn.Module, entries: Entries) -> list[planning.Choice]:
    """Finds the weights of `entries` in the model, and checks that they can be prepared."""
    chosen = []
    for key, entry in entries.items():
        layer, _, attribute = key.rpartition(".")
        try:
            module, tensor = model.get_submodule(layer), model.get_parameter(key)
        except AttributeError:
            files.refuse(folder, f"has a recipe for {key}, which the model lacks")
        kind = layers.kind_of(module)
        if kind is None or attribute not in kind.weight_names(module):
            files.refuse(folder, f"has a recipe for {key}, whose layer torch_ops cannot round")
        weight = select.Weight(layer, module, attribute, tensor, None)
        preparing.check_fit(model, weight, entry.recipe)
        expected = entry.recipe.weights._spec().shape_of_scales(scales.turned(model, key))
        if entry.fixed and entry.fixed["scales"].shape != expected:
            files.refuse(folder, f"holds another model: the scales of {key} have another shape")
        *experts, _, width = scales.turned(model, key).shape
        if entry.importance is not None and entry.importance.shape != (*experts, width):
            files.refuse(folder, f"holds another model: the importance of {key} has another shape")
        chosen.append(planning.Choice(weight, entry.recipe))
    return chosen


def _layer_of(model: nn.Module, key: str) -> tuple[layers.PreparedLayer, layers.Preparation, str]:
    layer, _, attribute = key.rpartition(".")
    preparation = layers.preparation_of(module := model.get_submodule(layer))
    assert preparation is not None and isinstance(module, layers.PreparedLayer)
    return module, preparation, attribute


def rounds_to_itself(model: nn.Module, key: str) -> bool:
    _, preparation, attribute = _layer_of(model, key)
    quantizer, weight = preparation.weights[attribute], scales.turned(model, key).detach()
    amax = quantizer.amax_of(weight)
    runs = pieces.rows_of(weight) if quantizer.rounds_rows_alone() else [slice(None)]
    return all(quantizer.round(run := weight[..., rows, :], amax).equal(run) for rows in runs)


def restore(model: nn.Module, entries: Entries, prefers_rule: bool) -> set[str]:
    """Gives prepared layers their state. `prefers_rule` keeps fixed scales only where needed.

    Returns:
        The keys of the weights that got no fixed scales because the rule leaves them as they are.
    """
    by_rule = set()
    for key, entry in entries.items():
        module, preparation, attribute = _layer_of(model, key)
        preparation.enabled = entry.enabled
        module.set_importance(attribute, entry.importance)
        if entry.fixed and prefers_rule and rounds_to_itself(model, key):
            by_rule.add(key)
        elif entry.fixed:
            scheme = entry.recipe.weights
            preparation.weights[attribute] = FixedQuantizer(scheme, None, given=entry.fixed)
        of_input = preparation.inputs.get(attribute)
        if of_input and (maximum := of_input.running_maximum(module)) is not None:
            maximum.fill_(entry.input_amax)
    return by_rule
