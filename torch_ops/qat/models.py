"""Puts the rounding into a model, and switches it."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard, TypeVar

from torch import nn

from torch_ops._core import checks
from torch_ops.qat import (
    additions,
    arguments,
    calibration,
    fused,
    installing,
    lora,
    mixins,
    survey,
    wrappers,
)
from torch_ops.qat.arguments import refuse
from torch_ops.qat.recipes import Recipe, recipe_of
from torch_ops.qat.rounding import Rounding, rounding_of
from torch_ops.qat.survey import Weight

Model = TypeVar("Model")

# From this share of the parameters on, a weight that is left out unexpectedly gets a warning.
_LARGE_SHARE = 0.001


def _patterns(model: nn.Module, ignore: object) -> Sequence[str]:
    patterns = [ignore] if isinstance(ignore, str) else () if ignore is None else ignore
    if not isinstance(patterns, Iterable):
        checks.reject_type("qat.prepare", "ignore", "a list of names and patterns", ignore)
    patterns, names = list(patterns), [name for name, _ in model.named_modules()]
    for pattern in patterns:
        if not isinstance(pattern, str):
            checks.reject_type("qat.prepare", "each of ignore", "a string", pattern)
        try:
            is_used = any(survey.matches(pattern, name) for name in names)
        except re.error as error:
            raise ValueError(
                f"torch_ops.qat.prepare: ignore has a bad pattern, {pattern!r}: {error}"
            ) from None
        if not is_used:
            raise ValueError(
                f"torch_ops.qat.prepare: ignore has {pattern!r}, which matches no module. Names "
                f"look like {wrappers.plain_name(names[len(names) // 2])!r}"
            )
    return patterns


def _check_unquantized(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if rounding_of(module):
            refuse(
                "prepare", name, "it is prepared already: go on training, or call qat.bake first"
            )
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
            refuse(
                "prepare", name, "it is quantized already: start from the model in floating point"
            )


def _wrapper_of(model: nn.Module, weight: Weight) -> Any:
    path, _, child = weight.layer.rpartition(".")
    return (
        model.get_submodule(path)
        if child == "base_layer" and wrappers.is_adapter(model.get_submodule(path))
        else None
    )


def _check_fit(model: nn.Module, weight: Weight, recipe: Recipe) -> None:
    width = weight.shape[-2 if getattr(weight.module, "is_transposed", False) else -1]
    for scheme in filter(None, (recipe.weights, recipe.activations)):
        spec = scheme._spec()
        if spec.group_size and spec.tile_rows is None and width % spec.group_size:
            refuse(
                "prepare",
                weight.name,
                f"it has {width} inputs, which blocks of {spec.group_size} do not divide: add "
                f"{wrappers.plain_name(weight.layer)!r} to ignore, or choose another recipe",
            )
    if (wrapper := _wrapper_of(model, weight)) and (objection := lora.objection(wrapper)):
        refuse("prepare", weight.layer, objection)


def _select(
    model: nn.Module, recipe: Recipe, patterns: Sequence[str]
) -> tuple[list[Weight], list[Weight]]:
    """Returns the weights to round, and those that are left out unexpectedly, changing nothing."""
    _check_unquantized(model)
    weights = list(survey.weights(model, patterns))
    spared = {weight.module for weight in weights if weight.reason and len(weight.shape) == 3}
    chosen = [weight for weight in weights if weight.reason is None and weight.module not in spared]
    left = [weight for weight in weights if weight.reason and not weight.is_expected]
    if not chosen:
        example = f" ({left[0].name}: {left[0].reason})" if left else ""
        raise ValueError(
            f"torch_ops.qat.prepare: model has no nn.Linear and no experts to quantize{example}"
        )
    for weight in chosen:
        _check_fit(model, weight, recipe)
    arguments.check_mergeable("prepare", model)
    return chosen, left


def _install(model: nn.Module, recipe: Recipe, chosen: list[Weight]) -> None:
    for module, weight in {weight.module: weight for weight in chosen}.items():
        rounding = Rounding(recipe, wrappers.plain_name(weight.layer))
        installing.install(module, rounding, survey.parent_of(model, weight.layer)[0])
        if lora.wraps_linear(wrapper := _wrapper_of(model, weight)):
            mixins.add(wrapper, lora.MergingLora)
    fused.link_siblings(model)
    additions.watch()
    for tuner in [*filter(wrappers.is_tuner, model.modules())]:
        calibration.save_with_adapters(tuner, tuner.get_submodule("model"))


def _is_unprepared_copy(other: object, model: nn.Module) -> TypeGuard[nn.Module]:
    return (
        isinstance(other, nn.Module)
        and type(wrappers.innermost(other)).__name__.removeprefix("FSDP")
        == type(wrappers.innermost(model)).__name__.removeprefix("FSDP")
        and not survey.is_prepared(other)
    )


def _warn_of_large_weights(model: nn.Module, left: list[Weight]) -> None:
    total = survey.count_parameters(model)
    if large := [weight for weight in left if weight.shape.numel() >= _LARGE_SHARE * total]:
        logging.getLogger("torch_ops").warning(
            "torch_ops.qat.prepare left %d large weights unquantized, such as %s: %s. "
            "print(torch_ops.report(model)) lists them",
            len(large),
            large[0].name,
            large[0].reason,
        )


def prepare(model: Model, recipe: Recipe | str, *, ignore: Iterable[str] | None = None) -> Model:
    """Has the linear layers and the experts of `model` compute with rounded weights, in place.

    Parameters keep their identity and their keys. `torch_ops.report` lists what is rounded.

    Args:
        model: Any module in floating point, or a `Trainer` or a pipeline of transformers that holds
            one. PEFT's LoRA may come before or after.
        recipe: A `Recipe`, or "w4a16", "w8a8", "fp8", "fp8-block", "nvfp4a16", "mxfp4a16",
            "nvfp4", "mxfp4" or "q4_0".
        ignore: Modules to leave out, beside embeddings, routers and the output layer of a
            transformers model: names or parts of names, globs, or regular expressions after "re:".

    Returns:
        `model`.
    """
    root = arguments.model_in("prepare", model)
    recipe, patterns = recipe_of(recipe), _patterns(root, ignore)
    chosen, left = _select(root, recipe, patterns)
    # A trainer of TRL compares the model with a frozen copy, which must be rounded alike.
    reference = None if model is root else getattr(model, "ref_model", None)
    if _is_unprepared_copy(reference, root):
        _install(reference, recipe, _select(reference, recipe, patterns)[0])
    _install(root, recipe, chosen)
    _warn_of_large_weights(root, left)
    return model


def set_enabled(model: object, enabled: bool) -> None:
    """Switches the rounding of all prepared layers in `model`. `export` and `bake` always round.

    Args:
        model: One that is prepared, a part of one, or a `Trainer` that holds one.
        enabled: With False, the layers compute with their weights and inputs as they are.
    """
    root = arguments.prepared_model_in("set_enabled", model)
    if not isinstance(enabled, bool):
        checks.reject_type("qat.set_enabled", "enabled", "a bool", enabled)
    for rounding in filter(None, map(rounding_of, root.modules())):
        rounding.enabled = enabled
