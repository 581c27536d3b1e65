"""Rounds the frozen reference model of a TRL trainer as the trained model is rounded.

Such a trainer loads its reference from the model's folder, where the weights are unrounded. Its
loss would then start from the rounding error, and pull the model towards weights it cannot have.

A model is never told of its trainer. But each trainer of TRL calls the model's `add_model_tags`
after it has built the reference, and before it shards or runs that. So a prepared model has its own
version of that method, which looks at who is calling.
"""

import inspect
import weakref
from typing import Any

from torch.nn import Module

from torch_ops.qat import heads, layers, lora, siblings
from torch_ops.qat.modules import placement, wrappers


def reference_of(holder: object) -> Module | None:
    """Returns the reference model if `holder` is a trainer that has one."""
    reference = None if isinstance(holder, Module) else getattr(holder, "ref_model", None)
    return reference if isinstance(reference, Module) else None


def check_unused(holder: object) -> None:
    """Refuses a trainer that has already run its reference, and has kept only the results."""
    if not isinstance(holder, Module) and getattr(holder, "precompute_ref_logps", False):
        raise ValueError(
            "torch_ops.qat.prepare: model is a trainer whose precompute_ref_log_probs has already "
            "run the unrounded reference: prepare the model before you make the trainer"
        )


def _by_plain_name(model: Module) -> dict[str, Module]:
    """Names the modules of the stock model. Where wrappers share a name, the innermost gets it."""
    named = wrappers.innermost(model).named_modules()
    return {wrappers.plain_name(name): wrappers.innermost(module) for name, module in named}


def _is_twin(other: Module | None, layer: layers.PreparedLayer) -> bool:
    names = layer.weight_names(layer)
    if other is None or layer.weight_names(other) != names:
        return False
    shapes = [[placement.shape_of(getattr(m, name)) for name in names] for m in (layer, other)]
    return shapes[0] == shapes[1]


def round_reference(trainer: Any) -> None:
    """Gives each layer of the reference the recipe that it has in the trainer's model.

    A reference is left alone if it is prepared or quantized already, or is another kind of model.
    """
    reference = reference_of(trainer)
    if reference is None or layers.is_prepared(reference):
        return
    twins = _by_plain_name(reference)
    prepared = [
        (name, layer, preparation)
        for name, layer in _by_plain_name(trainer.model).items()
        if isinstance(layer, layers.PreparedLayer) and (preparation := layers.preparation_of(layer))
    ]
    is_quantized = vars(twins[""]).get("hf_quantizer") is not None
    if is_quantized or not all(_is_twin(twins.get(name), layer) for name, layer, _ in prepared):
        return
    for name, _, preparation in prepared:
        layers.prepare_like(twins[name], preparation, twins[name.rpartition(".")[0]])
    lora.connect_all(reference)
    siblings.link(reference)
    heads.watch(reference)


class _AddModelTags:
    """Stands in for a model's `add_model_tags`. It holds the model weakly, so `del` frees that."""

    def __init__(self, model: Module) -> None:
        self.model = weakref.ref(model)

    def __reduce__(self) -> tuple[object, ...]:
        return _AddModelTags, (self.model(),)

    def __call__(self, tags: list[str] | str) -> None:
        model: Any = self.model()
        type(model).add_model_tags(model, tags)
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        del frame  # A frame that holds itself would keep the trainer alive.
        round_reference(caller)


def watch(model: Module) -> None:
    """Has each prepared model of transformers in `model` notice a trainer that takes it later."""
    for part in filter(layers.is_prepared, filter(wrappers.is_pretrained, model.modules())):
        vars(part)["add_model_tags"] = _AddModelTags(part)


def unwatch(model: Module) -> None:
    for part in filter(wrappers.is_pretrained, model.modules()):
        vars(part).pop("add_model_tags", None)
