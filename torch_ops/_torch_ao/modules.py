"""Torch.ao's observing fake quantizers, on our kernels. Pickles name them by this path."""

from typing import Any

import torch
from torch import Tensor
from torch.ao import quantization as stock

from torch_ops._core import compat, fx
from torch_ops._core.scripting import scripted_like
from torch_ops._torch_ao import observing
from torch_ops._torch_ao.switches import RemembersSwitch


def _trace(module: torch.nn.Module, input: Tensor, stock_forward: Any) -> Any:
    recorded = fx.record_module(module, input)
    return stock_forward(input) if recorded is None else recorded


class FakeQuantize(stock.FakeQuantize, RemembersSwitch):
    """`torch.ao.quantization.FakeQuantize`, with its arguments, buffers and results.

    With torch.ao's min/max and moving-average observers, nothing waits for the GPU. Any other
    observer runs its own code.

    Args:
        args: Torch.ao's: `observer`, `quant_min`, `quant_max` and `is_dynamic`.
        kwargs: The same by name. Any others go to the observer, such as `dtype` and `qscheme`.
    """

    _switch_name = "observer_enabled"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._was_observing = True

    @scripted_like(stock.FakeQuantize.forward)
    def forward(self, X: Tensor) -> Any:
        if fx.has_proxy(X):
            return _trace(self, X, super().forward)
        return observing.forward(self, X)

    # Tracing compiles it as TorchScript, which has no `super`.
    @compat.jit_export
    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled[0] = int(enabled)
        self._was_observing = enabled

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._adopt_switch()
        observing.read_observer_switch(self)


class FusedMovingAvgObsFakeQuantize(stock.FusedMovingAvgObsFakeQuantize):
    """`torch.ao.quantization.FusedMovingAvgObsFakeQuantize`, on any channel axis.

    Args:
        observer: One of torch.ao's two moving-average observer classes.
        quant_min: The lowest code.
        quant_max: The highest code.
        observer_kwargs: Passed on to `observer`.
    """

    @scripted_like(stock.FusedMovingAvgObsFakeQuantize.forward)
    def forward(self, X: Tensor) -> Any:
        if fx.has_proxy(X):
            return _trace(self, X, super().forward)
        return observing.fused_forward(self, X)
