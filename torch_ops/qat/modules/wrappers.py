"""Recognizes the modules that other libraries put around a model or a layer.

Classes are known by their names, so that none of those libraries is ever imported.
"""

import re
from typing import Any

from torch.nn import Module

# The parts of a module's name that wrappers add.
_WRAPPING = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|original_module|modules_to_save\.[^.]+|token_adapter"
    r"|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)"
)
# The attribute in which each kind of wrapper keeps what it wraps.
_WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "PeftModel": "base_model",
    "PeftMixedModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "TrainableTokensWrapper": "token_adapter",
}


def is_a(value: object, name: str) -> bool:
    """Tells whether the class of `value`, or a base of it, has this plain or qualified name."""
    return any(
        name in (kind.__name__, f"{kind.__module__}.{kind.__name__}")
        for kind in type(value).__mro__
    )


def is_pretrained(module: object) -> bool:
    """Tells whether `module` is a model of transformers."""
    return is_a(module, "PreTrainedModel")


def is_adapter(module: object) -> bool:
    """Tells whether `module` is PEFT's wrapper around one layer."""
    return is_a(module, "peft.tuners.tuners_utils.BaseTunerLayer")


def is_tuner(module: object) -> bool:
    """Tells whether `module` is the wrapper that PEFT puts between a `PeftModel` and the model."""
    return is_a(module, "peft.tuners.tuners_utils.BaseTuner")


def is_fsdp(module: object) -> bool:
    return is_a(module, "FullyShardedDataParallel") or is_a(module, "FSDPModule")


def is_from_peft(module: object) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def plain_name(name: str) -> str:
    """Returns a module's name as it would be without adapters and wrappers."""
    return _WRAPPING.sub("", name).rstrip(".")


def wrapped_by(module: Any) -> Module | None:
    """Returns the module that a wrapper calls, or None if `module` is no wrapper."""
    inner: Module | None = None
    if is_a(module, "ModulesToSaveWrapper"):
        active = () if module.disable_adapters else module.active_adapters
        copies = (module.modules_to_save[name] for name in active if name in module.modules_to_save)
        inner = next(copies, module.original_module)
    elif name := next(filter(None, (_WRAPPED.get(k.__name__) for k in type(module).__mro__)), None):
        inner = getattr(module, name, None)
    return inner


def chain_of(module: Module) -> list[Module]:
    """Lists `module` and all that it wraps, from the outside in."""
    inner = wrapped_by(module)
    return [module] if inner is None else [module, *chain_of(inner)]


def innermost(module: Module) -> Module:
    return chain_of(module)[-1]
