"""Gives a prepared model a subclass, whose `save_pretrained` also writes how it was prepared.

Its `generate` goes through `generating.py`.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.nn import Module

from torch_ops.qat import generating, layers, records
from torch_ops.qat.fixed import FixedQuantizer
from torch_ops.qat.modules import subclassing, wrappers


def record_of(holder: Module) -> records.Record:
    model, weights = wrappers.innermost(holder), {}
    for name, module in model.named_modules():
        if (preparation := layers.preparation_of(module)) is None:
            continue
        for attribute, quantizer in preparation.weights.items():
            of_input = preparation.inputs.get(attribute)
            maximum = None if of_input is None else of_input.running_maximum(module)
            weights[f"{wrappers.plain_name(name)}.{attribute}"] = records.Entry(
                preparation.recipe,
                0.0 if maximum is None or maximum.is_meta else float(maximum),
                preparation.enabled,
                quantizer.given if isinstance(quantizer, FixedQuantizer) else None,
                quantizer.importance,
            )
    kind = next(k for k in type(model).__mro__ if not k.__name__.startswith("FSDP"))
    return records.Record(weights, False, kind.__name__, getattr(model, "dtype", None))


def _save_pretrained(
    model: Any, stock: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    result = stock(*args, **kwargs)
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    folder = Path(given["save_directory"])
    # Each process of a pipeline-parallel model knows only its own layers.
    if layers.is_prepared(model) and "_pp_stage" not in vars(wrappers.innermost(model)):
        record = record_of(model)
        # PEFT gives each adapter but the default one a folder of its own.
        others = getattr(model, "peft_config", ()) if wrappers.is_from_peft(model) else ()
        for place in (folder, *(folder / name for name in others)):
            if place.is_dir() and given.get("is_main_process", True):
                records.write(record, place)
    return result


class _Around:
    """Stands for a stock method, and hands it and the model to a function that calls it.

    It keeps the method's signature, which a pipeline of diffusers reads. If the model's class lacks
    the method, the model still does.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type["Recording"]) -> Callable[..., object]:
        bound_to = owner if model is None else model
        stock: Callable[..., object] = getattr(super(Recording, bound_to), self.name)
        if model is None:
            return stock

        @functools.wraps(stock)
        def method(*args: object, **kwargs: object) -> object:
            return self.function(model, stock, *args, **kwargs)

        return method


class Recording(subclassing.Mixin):
    """Goes in front of a model's class. An attribute of the model would form a reference cycle."""

    save_pretrained = _Around(_save_pretrained)
    generate = _Around(generating.generate)
    get_compiled_call = _Around(generating.get_compiled_call)

    def __init_subclass__(cls, **options: object) -> None:
        # Transformers, PEFT and diffusers look many things up by the module and name of a class.
        if "_mixed" in vars(cls):
            own = cls._mixed[1]
            cls.__module__, cls.__qualname__ = own.__module__, own.__qualname__
        super().__init_subclass__(**options)


def _saves_itself(module: Module) -> bool:
    return any(wrappers.is_a(module, name) for name in ("PreTrainedModel", "ModelMixin"))


def start(module: Module) -> None:
    """Has `module`, or the outermost models in it, record their prepared layers."""
    saves = _saves_itself(module) or wrappers.is_a(module, "PeftModel")
    if saves and not isinstance(module, Recording):
        subclassing.add(module, Recording)
    if not _saves_itself(module):
        for child in filter(layers.is_prepared, module.children()):
            start(child)


def stop(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, Recording):
            subclassing.remove(module)
