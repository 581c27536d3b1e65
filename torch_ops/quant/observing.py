"""The forward passes of torch.ao's observing fake quantizers, for any module with their state.

Our own modules remember their observer's switch in `_was_observing`, for decisions that no kernel
can take. Those that `accelerate` took over do not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import compat, eager, routing
from torch_ops.quant import (
    checks,
    observer_reference,
    observer_step,
    observers,
    op,
    options,
    recomputation,
)


def _step_of(module: Any, axis: int | None, rule: int, deriving: Tensor) -> options.Observation:
    observer, state = module.activation_post_process, (module.scale, module.zero_point)
    return observers.step_of(observer, rule, axis, module.observer_enabled, deriving, *state)


def _observe(module: Any, input: Tensor, axis: int | None, rule: int, deriving: Tensor) -> None:
    observer = module.activation_post_process
    if axis is not None and observer.min_val.numel() == 0:
        observers.make_room(observer, input, axis)
        if module.scale.numel() != input.shape[axis]:
            observers.resize(module, input.shape[axis], scale=1, zero_point=0)
    observer_step.observe(input, _step_of(module, axis, rule, deriving))


def _quantize(
    module: Any, input: Tensor, axis: int | None, scale: Tensor, zero_point: Tensor
) -> Tensor:
    observer = module.activation_post_process
    if axis is not None and scale.numel() == 1 and not observers.has_channels(observer):
        axis = None  # nothing has been observed, so the initial values stand for every channel
    if axis is None:
        checks.check_one_element("scale", scale)
        checks.check_one_element("zero_point", zero_point)
    rounding = checks.torch_rounding(zero_point, axis)
    bounds, enabled = (observer.quant_min, observer.quant_max), module.fake_quant_enabled
    scale, zero_point, enabled = recomputation.pinned(scale, zero_point, enabled)
    qparams = options.QParams(scale, zero_point, 0.0, 0.0, axis, *bounds, None, rounding, enabled)
    return op.fake_quantize(input, qparams)


@routing.unwatched
def read_observer_switch(module: Any) -> bool:
    """It waits for the GPU. A graph cannot, and goes by what the module remembers."""
    remembered: bool | None = getattr(module, "_was_observing", None)
    if module.observer_enabled.is_meta or (
        remembered is not None and torch.compiler.is_compiling()
    ):
        return remembered is not False
    is_on = bool(module.observer_enabled)
    if remembered is not None:
        module._was_observing = is_on
    return is_on


def _is_captured(input: Tensor) -> bool:
    return not routing.is_exporting() and routing.is_replayed(input)


def _skips_observer(module: Any, input: Tensor) -> bool:
    """A frozen observer stays out of exported graphs, and is not sized before it has run."""
    if observers.has_channels(module.activation_post_process) and not routing.is_exporting():
        return False
    # A graph cannot read the switch.
    if getattr(module, "_was_observing", torch.compiler.is_compiling() or _is_captured(input)):
        return False
    return not read_observer_switch(module)


def _is_frozen(module: Any) -> bool:
    return observers.has_channels(module.activation_post_process) and not module.observer_enabled


@routing.unwatched
def _run_own_observer(module: Any, input: Tensor) -> None:
    module.activation_post_process(input.detach())
    buffers = module.scale, module.zero_point
    for buffer, values in zip(buffers, module.calculate_qparams(), strict=True):
        if buffer.shape != values.shape:
            buffer.resize_(values.shape)
        buffer.copy_(values)


def _in_one_step(module: Any, input: Tensor, fused_rule: int | None = None) -> Tensor | None:
    """The usual call, which the eager layer serves from the module's own state."""
    if is_dynamo_compiling() or not eager.layer.takes(input):
        return None
    observer, is_fused = module.activation_post_process, fused_rule is not None
    if not (is_fused or observers.is_known(observer)):
        return None
    rule = observers.rule_of(observer) if fused_rule is None else fused_rule
    numbers = observers.numbers_of(observer, rule, observers.channel_axis(module, input))
    output: Tensor | None = eager.layer.observed(
        input, vars(module), vars(observer), is_fused, numbers
    )
    if output is not None:
        recomputation.count_pass(module.scale, torch.is_grad_enabled())
    return output


def forward(module: Any, input: Tensor) -> Tensor:
    """Of a `FakeQuantize`."""
    if (output := _in_one_step(module, input)) is not None:
        return output
    checks.check_input(input)
    axis = observers.channel_axis(module, input)
    observer = module.activation_post_process
    if routing.is_dry_run(input):
        pass
    elif not observers.is_known(observer):
        if read_observer_switch(module) and not recomputation.repeats(
            module.scale, module.observer_enabled, torch.is_grad_enabled()
        ):
            _run_own_observer(module, input)
    elif input.numel() > 0 and not _skips_observer(module, input):
        _observe(module, input, axis, observers.rule_of(observer), module.observer_enabled)
    return _quantize(module, input, axis, module.scale, module.zero_point)


def fused_forward(module: Any, input: Tensor) -> Tensor:
    """Of a `FusedMovingAvgObsFakeQuantize`."""
    rule = options.FUSED_SYMMETRIC if module.is_symmetric_quant else options.FUSED_AFFINE
    if (output := _in_one_step(module, input, rule)) is not None:
        return output
    checks.check_input(input)
    axis = observers.channel_axis(module, input)
    # Frozen, it still derives its qparams. Torch.func and ONNX refuse the write to its buffers.
    if (routing.is_transformed() or compat.is_jit_tracing()) and _is_frozen(module):
        step = _step_of(module, axis, rule, module.fake_quant_enabled)
        scale, zero_point = observer_reference.fused_qparams(step.min_val, step.max_val, step)
        return _quantize(module, input, axis, scale, zero_point.int())
    if input.numel() > 0 and not routing.is_dry_run(input):
        _observe(module, input, axis, rule, module.fake_quant_enabled)
    return _quantize(module, input, axis, module.scale, module.zero_point)
