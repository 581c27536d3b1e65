"""Context managers that change how a model runs for a while, and then put everything back."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn import Module

from torch_ops.qat import layers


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
