"""`prepare`, which makes a model train against its rounding, and `set_enabled`."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from torch import nn

from torch_ops._core import checks
from torch_ops.qat import (
    adapter_files,
    additions,
    arguments,
    heads,
    layers,
    lora,
    planning,
    recording,
    references,
    select,
    siblings,
)
from torch_ops.qat.arguments import refuse
from torch_ops.qat.modules import wrappers
from torch_ops.qat.recipes import Recipe
from torch_ops.qat.select import Weight

Model = TypeVar("Model")

# `prepare` warns of a weight that it cannot round if that has this share of the parameters.
_LARGE_SHARE = 0.001


def check_unquantized(model: nn.Module, op: str) -> None:
    for name, module in model.named_modules():
        if layers.preparation_of(module):
            refuse(op, name, "it is prepared already: go on training, or call qat.bake first")
        is_marked = any(
            vars(module).get(mark) is not None for mark in ("hf_quantizer", "quantization_scheme")
        )
        is_fake = re.search("FakeQuantiz|^TensorQuantizer$", type(module).__name__)
        is_stored = any(
            p.ndim > 1
            and (p.dtype not in checks.FLOATING_DTYPES or type(p).__module__.startswith("torchao"))
            for p in module.parameters(recurse=False)
        )
        if is_marked or is_fake or is_stored:
            refuse(op, name, "it is quantized already: start from the model in floating point")


def _wrapper_of(model: nn.Module, weight: Weight) -> nn.Module | None:
    """Returns PEFT's wrapper around the weight's layer, if there is one."""
    path, _, child = weight.layer.rpartition(".")
    parent = model.get_submodule(path)
    return parent if child == "base_layer" and wrappers.is_adapter(parent) else None


def _kind_of(weight: Weight) -> type[layers.PreparedLayer]:
    kind = layers.kind_of(weight.module)
    assert kind is not None, "select.weights gives such a weight a reason"
    return kind


def check_fit(model: nn.Module, weight: Weight, recipe: Recipe) -> None:
    """Refuses a weight that the recipe's groups do not divide, or whose adapters are unsuitable."""
    width = weight.shape[-2 if _kind_of(weight).stores_transposed(weight.module) else -1]
    for scheme in filter(None, (recipe.weights, recipe.activations)):
        spec = scheme._spec()
        if spec.group_size and spec.tile_rows is None and width % spec.group_size:
            refuse(
                "prepare",
                weight.name,
                f"it has {width} inputs, which blocks of {spec.group_size} do not divide: add "
                f"{wrappers.plain_name(weight.layer)!r} to ignore, or choose another recipe",
            )
    if (wrapper := _wrapper_of(model, weight)) and (objection := lora.rounding_objection(wrapper)):
        refuse("prepare", weight.layer, objection)


def _select(model: nn.Module, rules: planning.Rules, ignore: Sequence[str]) -> planning.Plan:
    """Returns what to round, once it is sure that all of that can be. It changes nothing."""
    check_unquantized(model, "prepare")
    plan = planning.plan(model, rules, ignore)
    for weight, recipe in plan.chosen:
        check_fit(model, weight, recipe)
    arguments.check_mergeable("prepare", model)
    return plan


def install(model: nn.Module, chosen: list[planning.Choice]) -> None:
    for module, (weight, recipe) in {choice.weight.module: choice for choice in chosen}.items():
        name, (parent, _) = wrappers.plain_name(weight.layer), select.parent_of(model, weight.layer)
        _kind_of(weight).install(module, recipe, name, parent).watch = additions.watch()
    lora.connect_all(model)
    siblings.link(model)
    heads.watch(model)
    recording.start(model)
    references.watch(model)
    for tuner in [*filter(wrappers.is_tuner, model.modules())]:
        adapter_files.save_state_with(tuner, tuner.get_submodule("model"))


def _warn_of_large_weights(model: nn.Module, left: list[Weight]) -> None:
    total = select.count_parameters(model)
    if large := [weight for weight in left if weight.shape.numel() >= _LARGE_SHARE * total]:
        logging.getLogger("torch_ops").warning(
            "torch_ops.qat.prepare left %d large weights unquantized, such as %s: %s. "
            "print(torch_ops.report(model)) lists them",
            len(large),
            large[0].name,
            large[0].reason,
        )


def prepare(
    model: Model,
    recipe: Recipe | str | Mapping[str, Recipe | str | None],
    *,
    ignore: Iterable[str] | None = None,
) -> Model:
    """Has the linear layers and the experts of `model` compute with rounded weights, in place.

    A prepared layer computes `linear(Qa(input), Qw(weight), bias)`, where `Qw` and `Qa` round to
    the recipe's formats. The gradient passes straight through the rounding to the float weight.
    Parameters keep their identity, their shapes and their keys. `torch_ops.report` lists what is
    rounded.

    Args:
        model: Any module in floating point, or a `Trainer` or a pipeline of transformers that holds
            one. PEFT's LoRA may be added before or after this call.
        recipe: A `Recipe`, or "w2a16", "w3a16", "w4a16", "w8a16", "w4a8", "w4afp8", "w8a8", "fp8",
            "fp8-block", "mxfp8", "nvfp4a16", "mxfp4a16", "nvfp4", "mxfp4" or "q4_0". For mixed
            precision, pass a dict from patterns to those. The first pattern that matches a layer
            decides, None leaves a layer alone, and "*" stands for the usual layers. Embeddings
            and the output layer of a transformers model are rounded only if a pattern names them.
        ignore: Patterns of modules to leave out. A pattern is a name or whole parts of one, a glob,
            or a regular expression after "re:". Routers are always left out.

    Returns:
        `model`.

    Example:
        >>> import torch, torch_ops
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 8))
        >>> model = torch_ops.qat.prepare(model, "w4a16", ignore=["1"])
        >>> torch_ops.report(model).quantized
        ['0.weight']
    """
    root = arguments.model_in("prepare", model)
    rules, ignored = planning.rules_of(root, recipe), planning.ignored_by(root, ignore)
    chosen, left = _select(root, rules, ignored)
    references.check_unused(model)
    install(root, chosen)
    references.round_reference(model)
    _warn_of_large_weights(root, left)
    return model


def set_enabled(model: object, enabled: bool) -> None:
    """Switches the rounding of all prepared layers in `model`. `export` and `bake` always round.

    Args:
        model: A prepared model, a part of one, or a `Trainer` that holds one.
        enabled: With False, the layers compute with their weights and inputs as they are.

    Example:
        >>> import torch
        >>> from torch_ops import qat
        >>> layer, x = qat.prepare(torch.nn.Linear(64, 8), "w4a16"), torch.randn(2, 64)
        >>> qat.set_enabled(layer, False)
        >>> torch.equal(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
        True
    """
    root = arguments.prepared_model_in("set_enabled", model)
    if not isinstance(enabled, bool):
        checks.reject_type("qat.set_enabled", "enabled", "a bool", enabled)
    for part in (root, references.reference_of(model)):
        for _, preparation in () if part is None else layers.prepared_in(part):
            preparation.enabled = enabled
