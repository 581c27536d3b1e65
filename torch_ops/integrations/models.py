"""Moves a whole model to the kernels, and back."""

import collections
import logging
import re
from typing import TypeVar

from torch.nn import Module

from torch_ops import _checks, _compat
from torch_ops.integrations import takeover

Model = TypeVar("Model", bound=Module)

_LOGGER = logging.getLogger("torch_ops")
# The names of classes that a user would expect to be taken over.
_CANDIDATE = re.compile(r"(Layer|RMS|Rms)Norm(?![A-Za-z]*Layer)|FakeQuantize(?!d)")


def accelerate(model: Model, *, low_precision_norms: bool = False) -> Model:
    """Moves the norms and the fake quantizers of `model` to torch_ops's kernels, in place.

    Modules keep their class, parameters, buffers and hooks. One whose `forward` is not known is
    left alone. The logger "torch_ops" reports those as warnings, and the changed ones as info.

    Args:
        model: Any module, also on the meta device. A second call takes over modules that were
            added since, and updates the setting below.
        low_precision_norms: Under autocast, norms write the autocast dtype instead of float32.

    Returns:
        `model`.
    """
    _check_model("accelerate", model)
    if not isinstance(low_precision_norms, bool):
        _checks.reject_type("accelerate", "low_precision_norms", "a bool", low_precision_norms)
    outcomes: dict[tuple[str, str | None], list[str]] = collections.defaultdict(list)
    for name, module in model.named_modules():
        kind_names = [base.__name__ for base in type(module).__mro__]
        if isinstance(module, _compat.SCRIPT_MODULES):
            kind_names.insert(0, getattr(module, "original_name", ""))
        if installed := takeover.installed_in(module):
            installed.low_precision = low_precision_norms
        elif any(map(_CANDIDATE.search, kind_names)) and not _is_done(module, low_precision_norms):
            objection = _take_over(module, low_precision_norms)
            outcomes[kind_names[0], objection].append(name or "the model itself")
    for (kind_name, objection), names in outcomes.items():
        listed = f"{len(names)} {kind_name} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        if objection is None:
            _LOGGER.info("torch_ops.accelerate changed %s", listed)
        else:
            _LOGGER.warning("torch_ops.accelerate skipped %s: %s", listed, objection)
    if not outcomes:
        _LOGGER.info("torch_ops.accelerate found nothing to change")
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns `model`."""
    _check_model("restore", model)
    for module in model.modules():
        takeover.uninstall(module)
    return model


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, Module):
        _checks.reject_type(op, "model", "a torch.nn.Module", model)


def _is_done(module: Module, low_precision: bool) -> bool:
    """Our own modules are, apart from norms that must write another dtype."""
    if isinstance(module, _compat.SCRIPT_MODULES):
        return False
    is_ours = takeover.qualified(type(module).forward).startswith("torch_ops.")
    return is_ours and not (low_precision and takeover.find(type(module)))


def _take_over(module: Module, low_precision: bool) -> str | None:
    """Returns the reason, if it does not."""
    if isinstance(module, _compat.SCRIPT_MODULES):
        return "it is compiled to TorchScript"
    if "forward" in vars(module):
        return "something has replaced its forward already; call accelerate before that"
    try:
        found = takeover.find(type(module))
    except ImportError as error:
        return f"the installed version of its library is not known ({error})"
    if found is None:
        return "its forward is not one that torch_ops knows"
    objection = found.objection(module)
    if objection is None:
        found(module, low_precision).install()
    return objection
