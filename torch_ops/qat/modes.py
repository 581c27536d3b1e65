"""Context managers that change how a model runs for a while, and then put everything back."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module

from torch_ops.qat import layers
from torch_ops.qat.modules import wrappers


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Puts `model` in evaluation mode. Afterwards each of its modules has its own mode again."""
    before = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def rounding(model: Module, enabled: bool) -> Iterator[None]:
    """Switches the rounding of all prepared layers. Afterwards each has its own setting again."""
    before = [(preparation, preparation.enabled) for _, preparation in layers.prepared_in(model)]
    for preparation, _ in before:
        preparation.enabled = enabled
    try:
        yield
    finally:
        for preparation, was_enabled in before:
            preparation.enabled = was_enabled


def _is_a_switch(module: Module) -> bool:
    """Tells whether `module` is a wrapper of PEFT that can be told to call only the stock layer."""
    has_flag = hasattr(type(module), "disable_adapters")  # This test is the faster one.
    return has_flag and wrappers.is_from_peft(module)


@contextmanager
def without_adapters(model: Module) -> Iterator[None]:
    """Bypasses PEFT's adapters.

    PEFT's own `disable_adapter` also freezes their parameters meanwhile, which FSDP would remember.
    """
    switches = [vars(module) for module in model.modules() if _is_a_switch(module)]
    before = [switch.get("_disable_adapters", False) for switch in switches]
    for switch in switches:
        switch["_disable_adapters"] = True
    try:
        yield
    finally:
        for switch, was_disabled in zip(switches, before, strict=True):
            switch["_disable_adapters"] = was_disabled
