"""Puts the rounding into a model, switches it, and writes it into the weights."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from torch_ops._core import checks, routing
from torch_ops.integrations.takeover import LOGGER
from torch_ops.qat import calibration, caveats, fused, lora, mixins, survey, trained
from torch_ops.qat.experts import PreparedExperts
from torch_ops.qat.linear import PreparedLinear
from torch_ops.qat.recipes import Recipe, recipe_of
from torch_ops.qat.rounding import Rounding, rounded_weight, rounding_of
from torch_ops.qat.survey import Weight
from torch_ops.qat.trained import refuse
from torch_ops.schemes import NVFP4

Model = TypeVar("Model", bound=nn.Module)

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
                f"look like {survey.plain_name(names[len(names) // 2])!r}"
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
        if child == "base_layer" and lora.is_wrapper(model.get_submodule(path))
        else None
    )


def _check_fit(model: nn.Module, weight: Weight, recipe: Recipe) -> None:
    width = weight.tensor.shape[-2 if getattr(weight.module, "is_transposed", False) else -1]
    for scheme in filter(None, (recipe.weights, recipe.activations)):
        spec = scheme._spec()
        if spec.group_size and spec.tile_rows is None and width % spec.group_size:
            refuse(
                "prepare",
                weight.name,
                f"it has {width} inputs, which blocks of {spec.group_size} do not divide: add "
                f"{survey.plain_name(weight.layer)!r} to ignore, or choose another recipe",
            )
    if (wrapper := _wrapper_of(model, weight)) and (objection := lora.training_objection(wrapper)):
        refuse("prepare", weight.layer, objection)


def _keep_calling(*_: object) -> None:
    """A hook on one of its layers keeps a TransformerEncoderLayer off its fused path."""


def _install(model: nn.Module, weight: Weight, recipe: Recipe, chosen: set[nn.Module]) -> None:
    module: Any = weight.module
    parent, child = survey.parent_of(model, weight.layer)
    rounding = Rounding(recipe, survey.plain_name(weight.layer))
    if isinstance(module, nn.Linear) and isinstance(recipe.weights, NVFP4):
        names = next((names for names in fused.SIBLINGS if child in names), ())
        siblings = {name: getattr(parent, name, None) for name in names}
        siblings = {name: getattr(layer, "base_layer", layer) for name, layer in siblings.items()}
        siblings = {name: layer for name, layer in siblings.items() if layer in chosen}
        if parent is not None and len(siblings) > 1:
            made = (other.fused for other in map(rounding_of, siblings.values()) if other)
            rounding.fused = next(made, None) or fused.Fused(parent, list(siblings))
    mixins.add(module, PreparedLinear if isinstance(module, nn.Linear) else PreparedExperts)
    module._rounding = rounding
    if isinstance(recipe.activations, NVFP4):
        for name in module.amax_names():
            module.register_buffer(
                name, torch.zeros((), dtype=torch.float32, device=weight.tensor.device)
            )
    if lora.wraps_linear(wrapper := _wrapper_of(model, weight)):
        mixins.add(wrapper, lora.MergingLora)
    if isinstance(parent, nn.TransformerEncoderLayer):
        rounding.hook = module.register_forward_pre_hook(_keep_calling)


def prepare(model: Model, recipe: Recipe | str, *, ignore: Iterable[str] | None = None) -> Model:
    """Has the linear layers and the experts of `model` compute with rounded weights, in place.

    Parameters keep their identity and their keys. `torch_ops.report` lists what is rounded.

    Args:
        model: Any module in floating point. PEFT's LoRA may come before or after.
        recipe: A `Recipe`, or "w4a16", "w8a8", "fp8", "fp8-block", "nvfp4a16", "mxfp4a16",
            "nvfp4", "mxfp4" or "q4_0".
        ignore: Modules to leave out, beside embeddings, routers and the output layer of a
            transformers model: names or parts of names, globs, or regular expressions after "re:".

    Returns:
        `model`.
    """
    trained.check_model("prepare", model)
    recipe = recipe_of(recipe)
    _check_unquantized(model)
    weights = list(survey.weights(model, _patterns(model, ignore)))
    spared = {weight.module for weight in weights if weight.reason and weight.tensor.ndim == 3}
    chosen = [weight for weight in weights if weight.reason is None and weight.module not in spared]
    left = [weight for weight in weights if weight.reason and not weight.is_expected]
    if not chosen:
        example = f" ({left[0].name}: {left[0].reason})" if left else ""
        raise ValueError(
            f"torch_ops.qat.prepare: model has no nn.Linear and no experts to quantize{example}"
        )
    for weight in chosen:
        _check_fit(model, weight, recipe)
    modules = {weight.module: weight for weight in chosen}
    for weight in modules.values():
        _install(model, weight, recipe, set(modules))
    lora.watch_for_adapters()
    for tuner in [*filter(lora.is_tuner, model.modules())]:
        calibration.save_with_adapters(tuner, tuner.get_submodule("model"))
    calibration.agree_after_each_step(model)
    total = sum(p.numel() for p in model.parameters())
    if large := [weight for weight in left if weight.tensor.numel() >= _LARGE_SHARE * total]:
        LOGGER.warning(
            "torch_ops.qat.prepare left %d large weights unquantized, such as %s: %s. "
            "print(torch_ops.report(model)) lists them",
            len(large),
            large[0].name,
            large[0].reason,
        )
    return model


def set_enabled(model: nn.Module, enabled: bool) -> None:
    """Switches the rounding of all prepared layers in `model`. `export` and `bake` always round.

    Args:
        model: One that is prepared, or a part of one.
        enabled: With False, the layers compute with their weights and inputs as they are.
    """
    trained.check_prepared("set_enabled", model)
    if not isinstance(enabled, bool):
        checks.reject_type("qat.set_enabled", "enabled", "a bool", enabled)
    for rounding in filter(None, map(rounding_of, model.modules())):
        rounding.enabled = enabled


def _overwrite(parameter: Any, values: torch.Tensor) -> None:
    if routing.is_sharded(parameter):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(
            values.contiguous(), parameter.device_mesh, parameter.placements, src_data_rank=None
        )
    parameter.copy_(values)


def _uninstall(module: Any) -> None:
    for name in module.amax_names():
        if hasattr(module, name):
            delattr(module, name)
    if hook := vars(module).pop("_rounding").hook:
        hook.remove()
    mixins.remove(module)


@torch.no_grad()
def bake(model: nn.Module) -> nn.Module:
    """Merges the adapters, writes the rounded weights into the parameters, and ends the rounding.

    The result rounds no activations.

    Args:
        model: One that is prepared. It is changed in place.

    Returns:
        `model`, or for a `PeftModel` the model inside it.
    """
    trained.check_prepared("bake", model)
    trained.check_no_prompt("bake", model)
    layers = trained.layers("bake", model)
    caveats.warn("bake", caveats.of_baking(layers))
    amaxes = [layer.shared_amax() for layer in layers]  # before any sibling changes
    for layer, shared_amax in zip(layers, amaxes, strict=True):
        for name in layer.weight_names():
            weight, amax = layer.operands(name, shared_amax)
            if layer.recipe:
                weight = rounded_weight(weight, layer.recipe._weight_spec(), amax)
                weight = weight.mT if getattr(layer.module, "is_transposed", False) else weight
            _overwrite(getattr(layer.module, name), weight)
        if layer.recipe:
            _uninstall(layer.module)
        if layer.wrappers:
            model.set_submodule(layer.name, layer.module)
    if vars(model).get("_hf_peft_config_loaded"):  # or transformers would save only adapters
        vars(model)["_hf_peft_config_loaded"] = False
    if not type(model).__module__.startswith("peft."):
        return model
    inner: nn.Module = model.merge_and_unload()  # type: ignore[operator]
    return inner
