"""Gives a prepared model a subclass, whose `save_pretrained` also writes how it was prepared.

Its `generate` goes through `generating.py`.
"""

import abc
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


def _save_torch_weights(
    module: Module, stock: Callable[..., object], /, output_path: str, *args: Any, **kwargs: Any
) -> object:
    """Sentence-transformers refuses keys that it does not know, so only the record gets ours."""

    def drop_our_keys(_: Module, state: dict[str, object], *__: object) -> None:
        for key in [*filter(layers.STATE_KEY.fullmatch, state)]:
            del state[key]

    with module.register_state_dict_post_hook(drop_our_keys):
        result = stock(output_path, *args, **kwargs)
    if layers.is_prepared(module):
        records.write(record_of(module), Path(output_path))
    return result


class _Around:
    """Stands for a stock method, and hands it and the model to a function that calls it.

    It keeps the method's signature, which a pipeline of diffusers reads. If the model's class lacks
    the method, the model still does.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function

    def __set_name__(self, mixin: Any, name: str) -> None:
        self.mixin, self.name = mixin, name

    def __get__(self, model: Any, owner: type["Recording"]) -> Callable[..., object]:
        bound_to = owner if model is None else model
        stock: Callable[..., object] = getattr(super(self.mixin, bound_to), self.name)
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


class RecordingModule(abc.ABC, Recording):
    """Serves a module of sentence-transformers, whose first base is `ABC` too.

    Python gives an object another class only if the first bases of the two classes are alike.
    """

    save_torch_weights = _Around(_save_torch_weights)


def _is_plain_module_of_sentence_transformers(module: Module) -> bool:
    kind: Any = type(module)
    while kind not in (abc.ABC, object):
        kind = kind.__base__
    is_theirs = kind is abc.ABC and hasattr(type(module), "save_torch_weights")
    return is_theirs and not any(map(_saves_itself, module.modules()))


def _saves_itself(module: Module) -> bool:
    return any(wrappers.is_a(module, name) for name in ("PreTrainedModel", "ModelMixin"))


def start(module: Module) -> None:
    """Has `module`, or the outermost models in it, record their prepared layers."""
    saves = _saves_itself(module) or wrappers.is_a(module, "PeftModel")
    if not isinstance(module, Recording):
        if saves:
            subclassing.add(module, Recording)
        elif _is_plain_module_of_sentence_transformers(module):
            subclassing.add(module, RecordingModule)
    if not _saves_itself(module):
        for child in filter(layers.is_prepared, module.children()):
            start(child)


def stop(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, Recording):
            subclassing.remove(module)
