"""Subclasses of torch.ao's observing fake quantizers that run on our kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.ao import quantization as stock

from torch_ops._core import compat, fx
from torch_ops._core.scripting import scripted_like
from torch_ops._torch_ao import observing, switches


def _trace(module: torch.nn.Module, input: Tensor, stock_forward: Callable[..., Tensor]) -> Tensor:
    """Records the module as one torch.fx node, or traces torch.ao's code if it is the root."""
    recorded: Tensor | None = fx.record_module(module, input)
    return stock_forward(input) if recorded is None else recorded


class FakeQuantize(stock.FakeQuantize, switches.CachesSwitch):
    """Observes the range of its inputs, and rounds them to an integer grid that covers that range.

    This is a subclass of `torch.ao.quantization.FakeQuantize`, with the same arguments, buffers and
    results. Each call first shows the input to the observer, which sets the buffers `scale` and
    `zero_point`. It then computes

        code = clamp(round(x / scale) + zero_point, quant_min, quant_max)
        y = (code - zero_point) * scale

    The gradient passes straight through where the code was not clamped, and is zero elsewhere.
    `disable_observer` freezes the first step, and `disable_fake_quant` skips the second.

    With torch.ao's min/max and moving-average observers, both steps run on the device and the host
    does not wait for them. Any other observer runs its own code.

    Args:
        args: The arguments of torch.ao's class: `observer`, `quant_min`, `quant_max` and
            `is_dynamic`. The default observer is `MovingAverageMinMaxObserver`.
        kwargs: The same arguments by name. Any others, such as `dtype`, `qscheme` and `ch_axis`,
            are passed to the observer.

    Shape:
        The input has any shape, and the output has the input's shape and dtype. `scale` and
        `zero_point` have shape (1,). Under a per-channel scheme, the first batch resizes them to
        (input.shape[ch_axis],).

    Example:
        >>> import torch, torch_ops
        >>> quantizer = torch_ops.nn.FakeQuantize(quant_min=0, quant_max=8)
        >>> quantizer(torch.tensor([-1.0, 0.3, 3.0])).tolist()
        [-1.0, 0.5, 3.0]
        >>> quantizer.scale.item(), quantizer.zero_point.item()
        (0.5, 2)
    """

    _switch_name = "observer_enabled"

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._was_observing = True

    @scripted_like(stock.FakeQuantize.forward)
    def forward(self, X: Tensor) -> Tensor:
        if fx.has_proxy(X):
            return _trace(self, X, super().forward)
        return observing.forward(self, X)

    # `torch.jit.trace` compiles this method as TorchScript, so it cannot call `super`.
    @compat.jit_export
    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled[0] = int(enabled)
        self._was_observing = enabled

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._adopt_switch()
        switches.read_observer_switch(self)


class FusedMovingAvgObsFakeQuantize(stock.FusedMovingAvgObsFakeQuantize):
    """Tracks a moving average of its inputs' range, and rounds them to a grid that covers it.

    This is a subclass of `torch.ao.quantization.FusedMovingAvgObsFakeQuantize`, with the same
    arguments, buffers and results. Unlike that class, it accepts any `ch_axis`. The first batch
    sets the range. With c the observer's `averaging_constant`, each later call computes

        min_val += c * (min(x) - min_val)
        max_val += c * (max(x) - max_val)
        code = clamp(round(x / scale) + zero_point, quant_min, quant_max)
        y = (code - zero_point) * scale

    `scale` and `zero_point` are derived from the updated range, in the way of
    `torch.fused_moving_avg_obs_fake_quant`. The gradient passes straight through where the code was
    not clamped, and is zero elsewhere.

    Args:
        observer: Torch.ao's `MovingAverageMinMaxObserver`, or its
            `MovingAveragePerChannelMinMaxObserver`.
        quant_min: The lowest code.
        quant_max: The highest code.
        observer_kwargs: Further arguments of `observer`, such as `averaging_constant`.

    Shape:
        The input has any shape, and the output has the input's shape and dtype. `scale` and
        `zero_point` have shape (1,). Under a per-channel scheme, the first batch resizes them to
        (input.shape[ch_axis],).

    Example:
        >>> import torch, torch_ops
        >>> quantizer = torch_ops.nn.FusedMovingAvgObsFakeQuantize(
        ...     quant_min=0, quant_max=8, averaging_constant=0.5
        ... )
        >>> quantizer(torch.tensor([0.0, 1.3, 4.0])).tolist()  # the range is 0 to 4
        [0.0, 1.5, 4.0]
        >>> quantizer(torch.tensor([0.0, 1.3, 12.0])).tolist()  # its upper end moves halfway to 12
        [0.0, 1.0, 8.0]
    """

    @scripted_like(stock.FusedMovingAvgObsFakeQuantize.forward)
    def forward(self, X: Tensor) -> Tensor:
        if fx.has_proxy(X):
            return _trace(self, X, super().forward)
        return observing.fused_forward(self, X)
