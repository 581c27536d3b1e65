"""Moves a whole model to the kernels, and back."""

import collections
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from torch_ops._accelerate import match as nomination
from torch_ops._accelerate import patch as takeover
from torch_ops._accelerate import pipelines
from torch_ops._accelerate import verify as trial
from torch_ops._accelerate.candidates import candidates, class_name, delegates
from torch_ops._accelerate.formula import Objection, Settings, defining_forward, qualified
from torch_ops._accelerate.patch import LOGGER
from torch_ops._core import checks

Model = TypeVar("Model")


def accelerate(
    model: Model, *, low_precision_norms: bool = False, save_memory: bool = False
) -> Model:
    """Moves the norms and the fake quantizers of `model` to torch_ops's kernels, in place.

    Modules keep their class, parameters, buffers and hooks. One whose `forward` is not known, or
    differs from ours in a trial, is left alone. `report` tells which, and why.

    Args:
        model: Any module, also on the meta device; or a pipeline of diffusers or transformers, or
            a `Trainer`. A second call takes over modules that were added or lost since, and
            updates the settings below.
        low_precision_norms: Under autocast, norms write the autocast dtype instead of float32.
        save_memory: Layer and RMS norms save their output for the backward pass, and not their
            input. Under autocast that takes `low_precision_norms` too.

    Returns:
        `model`.
    """
    parts = pipelines.models_of("accelerate", model)
    for name, flag in (("low_precision_norms", low_precision_norms), ("save_memory", save_memory)):
        if not isinstance(flag, bool):
            checks.reject_type("accelerate", name, "a bool", flag)
    trial.forget()
    outcomes: dict[tuple[str, Objection | None], list[str]] = collections.defaultdict(list)
    for prefix, part in parts.items():
        is_channels_last = any(map(_is_channels_last, part.parameters()))
        settings = Settings(low_precision_norms, save_memory, is_channels_last)
        for name, module in candidates(part, prefix):
            objection = _take_over(module, settings)
            if objection is None or not delegates(module):
                outcomes[class_name(module), objection].append(name or "the model itself")
    _log(outcomes)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns `model`.

    Args:
        model: Whatever `accelerate` takes. Modules that were not taken over stay as they are.
    """
    for module in pipelines.as_one_model("restore", model).modules():
        takeover.uninstall(module)
    return model


def is_our_own(module: Module) -> bool:
    """Such a module needs a takeover only for the settings."""
    return qualified(vars(defining_forward(type(module)))["forward"]).startswith("torch_ops.")


def _is_channels_last(weight: Tensor) -> bool:
    """A convolution's, as `to(memory_format=...)` leaves it."""
    if is_lazy(weight) or weight.ndim not in (4, 5) or weight.layout is not torch.strided:
        return False
    return weight.stride(1) == 1 and not weight.is_contiguous()


def _take_over(module: Module, settings: Settings) -> Objection | None:
    installed = takeover.installed_in(module)
    if installed is not None and installed.module is not module:
        takeover.uninstall(module)
        installed = None
    if (
        is_our_own(module)
        and installed is None
        and not (settings.low_precision or settings.save_memory)
    ):
        return None
    found = nomination.examine(module)
    if isinstance(found, Objection):
        takeover.uninstall(module)
        return None if is_our_own(module) else found
    if installed is not None:
        installed.adopt(found)
        installed.attach()
    elif objection := takeover.find_slot_objection(module):
        return objection
    else:
        installed = takeover.install(module, found)
    installed.formula.settings = settings
    return installed.why_not()


def _log(outcomes: dict[tuple[str, Objection | None], list[str]]) -> None:
    """It warns where the user can act, and where the call has been in vain."""
    for (kind, objection), names in outcomes.items():
        listed = f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        if objection is None:
            LOGGER.info("torch_ops.accelerate has %s on the kernels", listed)
        else:
            log = LOGGER.info if objection.advice is None else LOGGER.warning
            log("torch_ops.accelerate skipped %s: %s", listed, objection)
    if not outcomes:
        LOGGER.info("torch_ops.accelerate found no norm and no fake quantizer")
    elif all(objection is not None and objection.advice is None for _, objection in outcomes):
        LOGGER.warning(
            "torch_ops.accelerate took nothing over; print(torch_ops.report(model)) says why"
        )
