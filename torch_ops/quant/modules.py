"""Torch.ao's observing fake quantizers, on our kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.ao import quantization as stock

from torch_ops import _routing
from torch_ops.quant import checks, dispatch, observers, options


def _observe(module: Any, input: Tensor, axis: int | None, rule: int, deriving: Tensor) -> None:
    observer = module.activation_post_process
    if axis is not None and observer.min_val.numel() == 0:
        observers.make_room(observer, input.shape[axis])
        if module.scale.numel() != input.shape[axis]:
            observers.resize(module, input.shape[axis], scale=1, zero_point=0)
    step = observers.step_of(
        observer, rule, axis, module.observer_enabled, deriving, module.scale, module.zero_point
    )
    dispatch.observe(input, step)


def _quantize(module: Any, input: Tensor, axis: int | None) -> Tensor:
    observer, scale, zero_point = module.activation_post_process, module.scale, module.zero_point
    if axis is not None and scale.numel() == 1 and not observers.has_channels(observer):
        axis = None  # nothing has been observed, so the initial values stand for every channel
    if axis is None:
        checks.check_one_element("scale", scale)
        checks.check_one_element("zero_point", zero_point)
    rounding = checks.torch_rounding(zero_point, axis)
    bounds, enabled = (observer.quant_min, observer.quant_max), module.fake_quant_enabled
    grids = options.Grids(scale, zero_point, 0.0, 0.0, axis, *bounds, None, rounding, enabled)
    return dispatch.fake_quantize(input, grids)


class FakeQuantize(stock.FakeQuantize):
    """`torch.ao.quantization.FakeQuantize`, with its arguments, buffers and results.

    With torch.ao's min/max and moving-average observers, nothing waits for the GPU. Any other
    observer runs its own code.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # What `observer_enabled` was last seen to be, for decisions that no kernel can take.
        self._was_observing = True

    def forward(self, X: Tensor) -> Tensor:
        checks.check_input(X)
        axis = observers.channel_axis(self, X)
        observer = self.activation_post_process
        if not observers.is_known(observer):
            self._run_own_observer(X)
        elif X.numel() > 0 and not self._skips_observer():
            _observe(self, X, axis, observers.rule_of(observer), self.observer_enabled)
        return _quantize(self, X, axis)

    def _skips_observer(self) -> bool:
        """A frozen observer stays out of exported graphs, and is not sized before it has run."""
        if observers.has_channels(self.activation_post_process) and not _routing.is_exporting():
            return False
        if not self._was_observing:
            self._read_observer_flag()
        return not self._was_observing

    def _run_own_observer(self, input: Tensor) -> None:
        self._read_observer_flag()
        if not self._was_observing:
            return
        self.activation_post_process(input.detach())
        for buffer, values in zip(
            (self.scale, self.zero_point), self.calculate_qparams(), strict=True
        ):
            if buffer.shape != values.shape:
                buffer.resize_(values.shape)
            buffer.copy_(values)

    def _read_observer_flag(self) -> None:
        if not torch.compiler.is_compiling() and not self.observer_enabled.is_meta:
            self._was_observing = bool(self.observer_enabled)

    # Tracing compiles it as TorchScript, which has no `super`.
    @torch.jit.export
    def enable_observer(self, enabled: bool = True) -> None:
        self.observer_enabled[0] = int(enabled)
        self._was_observing = enabled

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._read_observer_flag()


class FusedMovingAvgObsFakeQuantize(stock.FusedMovingAvgObsFakeQuantize):
    """`torch.ao.quantization.FusedMovingAvgObsFakeQuantize`, on any channel axis."""

    def forward(self, X: Tensor) -> Tensor:
        checks.check_input(X)
        axis = observers.channel_axis(self, X)
        if X.numel() > 0:
            rule = options.FUSED_SYMMETRIC if self.is_symmetric_quant else options.FUSED_AFFINE
            _observe(self, X, axis, rule, self.fake_quant_enabled)
        return _quantize(self, X, axis)
