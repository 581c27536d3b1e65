"""Reads torch.ao's min/max observers, whose steps the kernels take in their place."""

from typing import Any

import torch
from torch import Tensor

from torch_ops._core import compat, routing
from torch_ops._core.checks import reject
from torch_ops._core.registration import define_copy
from torch_ops._ops.quant.static import checks, options
from torch_ops._ops.quant.static.options import Observation

SYMMETRIC_SCHEMES = (torch.per_tensor_symmetric, torch.per_channel_symmetric)

# Torchao's pt2e flow has copies of torch.ao's observers.
_MODULES = ("torch.ao.quantization.observer", "torchao.quantization.pt2e.observer")
_AVERAGING = ("MovingAverageMinMaxObserver", "MovingAveragePerChannelMinMaxObserver")
_KNOWN = ("MinMaxObserver", "PerChannelMinMaxObserver", *_AVERAGING)


def is_known(observer: torch.nn.Module) -> bool:
    """A subclass may compute something else, and hooks expect a call, so neither is."""
    kind = type(observer)
    is_stock = kind.__name__ in _KNOWN and kind.__module__ in _MODULES
    return is_stock and not compat.may_have_forward_hooks(observer)


def channel_axis(quantizer: Any, input: Tensor) -> int | None:
    if not quantizer.is_per_channel:
        return None
    return checks.resolve_axis(input, quantizer.ch_axis, "ch_axis")


def check_can_resize(input: Tensor) -> None:
    """A graph would set the new state again each time that it runs."""
    if routing.is_replayed(input):
        reject(
            checks.OP,
            "a per-channel module must see one batch before it is exported, traced or captured in "
            "a CUDA graph: warm it up first",
        )


# What a CUDA graph of Inductor's allocates is overwritten in the next step.
_outside_cuda_graphs = define_copy("_keep", torch.Tag.cudagraph_unsafe)


@routing.unwatched
def resize(module: torch.nn.Module, size: int, **values: float) -> None:
    """Gives each named buffer `size` elements of its value."""
    for name, value in values.items():
        buffer = getattr(module, name)
        if torch.compiler.is_compiling():
            setattr(module, name, _outside_cuda_graphs(buffer.new_full((size,), value)))
        else:  # in place, or a first call in inference mode would leave buffers that cannot train
            buffer.resize_(size).fill_(value)


def has_channels(observer: Any) -> bool:
    return hasattr(observer, "min_val") and observer.min_val.numel() > 0


def make_room(observer: Any, input: Tensor, axis: int) -> None:
    """A per-channel observer's statistics are empty until its first batch."""
    if observer.min_val.numel() == 0:
        check_can_resize(input)
        resize(observer, input.shape[axis], min_val=torch.inf, max_val=-torch.inf)


def rule_of(observer: Any) -> int:
    if observer.qscheme in SYMMETRIC_SCHEMES:
        return options.SYMMETRIC
    if observer.qscheme == torch.per_channel_affine_float_qparams:
        return options.FLOAT_QPARAMS
    return options.AFFINE


def symmetric_zero_point(observer: Any) -> int:
    if observer.dtype in (torch.quint8, torch.uint8):
        middle: int = (observer.quant_min + observer.quant_max) // 2
        return middle if observer.has_customized_qrange else 128
    return 2**15 if observer.dtype == torch.uint16 else 0


def numbers_of(observer: Any, rule: int, axis: int | None) -> tuple[Any, ...]:
    """The last fields of an Observation."""
    constant = (
        float(observer.averaging_constant) if hasattr(observer, "averaging_constant") else None
    )
    bounds = observer.quant_min, observer.quant_max
    return axis, constant, rule, *bounds, symmetric_zero_point(observer)


def step_of(observer: Any, rule: int, axis: int | None, *tensors: Tensor) -> Observation:
    """`tensors` are the two switches, the scale and the zero point."""
    state = observer.eps, observer.min_val, observer.max_val, *tensors[2:]
    return Observation._make((*tensors[:2], *state, *numbers_of(observer, rule, axis)))
