"""Translates torch.ao's min/max observers into operands for the observer kernel.

The kernel updates an observer's buffers directly, so the observer's own `forward` is not called.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torch_ops._core import compat
from torch_ops._ops.quant.static import options
from torch_ops._ops.quant.static.options import Observation

if TYPE_CHECKING:
    from torch.ao.quantization import MinMaxObserver

SYMMETRIC_SCHEMES = (torch.per_tensor_symmetric, torch.per_channel_symmetric)

# Torchao's pt2e flow has copies of torch.ao's observers, under the same class names.
_KNOWN_MODULES = ("torch.ao.quantization.observer", "torchao.quantization.pt2e.observer")
_KNOWN_CLASSES = (
    "MinMaxObserver",
    "PerChannelMinMaxObserver",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
)


class Settings(NamedTuple):
    """The fields of an `Observation` that are not tensors, in the same order."""

    axis: int | None
    averaging_constant: float | None
    rule: int
    quant_min: int
    quant_max: int
    symmetric_zero_point: int


def is_known(observer: torch.nn.Module) -> bool:
    """Returns whether the kernel can do this observer's work.

    A subclass does not qualify, because it may compute something else. Nor does an observer with
    forward hooks, because they fire only if the observer is called.
    """
    kind = type(observer)
    is_stock = kind.__name__ in _KNOWN_CLASSES and kind.__module__ in _KNOWN_MODULES
    return is_stock and not compat.may_have_forward_hooks(observer)


def qparams_rule(observer: MinMaxObserver) -> int:
    """Returns the number of the formula by which the observer turns its range into qparams."""
    if observer.qscheme in SYMMETRIC_SCHEMES:
        return options.SYMMETRIC
    if observer.qscheme == torch.per_channel_affine_float_qparams:
        return options.FLOAT_QPARAMS
    return options.AFFINE


def _symmetric_zero_point(observer: MinMaxObserver) -> int:
    """Returns the fixed zero point that torch.ao uses under a symmetric scheme."""
    if observer.dtype in (torch.quint8, torch.uint8):
        middle: int = (observer.quant_min + observer.quant_max) // 2
        return middle if observer.has_customized_qrange else 128
    return 2**15 if observer.dtype == torch.uint16 else 0


def read_settings(observer: MinMaxObserver, rule: int, axis: int | None) -> Settings:
    constant = getattr(observer, "averaging_constant", None)
    return Settings(
        axis,
        None if constant is None else float(constant),
        rule,
        observer.quant_min,
        observer.quant_max,
        _symmetric_zero_point(observer) if rule == options.SYMMETRIC else 0,
    )


def make_step(
    observer: MinMaxObserver,
    rule: int,
    axis: int | None,
    observing: Tensor,
    deriving: Tensor,
    scale: Tensor,
    zero_point: Tensor,
) -> Observation:
    """Collects the operands for one update of the observer's range, `scale` and `zero_point`.

    The range is updated if the switch `observing` is on, and the qparams if `deriving` is on.
    """
    tensors = observing, deriving, observer.eps, observer.min_val, observer.max_val
    return Observation._make((*tensors, scale, zero_point, *read_settings(observer, rule, axis)))
