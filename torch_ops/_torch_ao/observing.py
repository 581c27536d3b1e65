"""The forward passes of torch.ao's observing fake quantizers, for any module with their state.

Our own modules remember their observer's switch in `_was_observing`, for decisions that no kernel
can take. Those that `accelerate` took over do not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import compat, eager, routing
from torch_ops._core.sharding import unsharded
from torch_ops._ops.quant.static import checks, observer_reference, op, options
from torch_ops._torch_ao import observer_step, observers, recomputation
from torch_ops._torch_ao.recomputation import Place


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
    module: Any, input: Tensor, axis: int | None, place: Place | None, *current: Tensor
) -> Tensor:
    """`current` has the scale and the zero point, unless this call repeats an earlier one."""
    observer = module.activation_post_process
    scale, zero_point, enabled = recomputation.pinned(module, place, *map(unsharded, current))
    if axis is not None and scale.numel() == 1:
        is_sized_since = current[0].numel() > 1
        if is_sized_since or not observers.has_channels(observer):
            axis = None  # nothing had been observed, so the initial values stand for every channel
    if axis is None:
        checks.check_one_element("scale", scale)
        checks.check_one_element("zero_point", zero_point)
    rounding = checks.torch_rounding(zero_point, axis)
    bounds = observer.quant_min, observer.quant_max
    qparams = options.QParams(scale, zero_point, 0.0, 0.0, axis, *bounds, None, rounding, enabled)
    return op.fake_quantize(input, qparams)


def _remembered_switch(module: Any) -> bool | None:
    """None if the module remembers nothing about the buffer that it has now."""
    remembered: bool | None = getattr(module, "_was_observing", None)
    return remembered if remembered is not None and module._has_own_switch() else None


@routing.unwatched
def read_observer_switch(module: Any) -> bool:
    """It waits for the GPU. A graph cannot, and goes by what the module remembers."""
    remembered = _remembered_switch(module)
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
    may_be_on = _remembered_switch(module)
    if may_be_on is None:  # a graph cannot read the switch
        may_be_on = torch.compiler.is_compiling() or _is_captured(input)
    if may_be_on:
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


def _run_own_observer_between_graphs(module: Any, input: Tensor) -> None:
    """Inside a graph, it could not tell whether it is being recomputed."""
    place = recomputation.locate(module, input)
    if not _repeats(place) and read_observer_switch(module):
        _run_own_observer(module, input)


def _repeats(place: Place | None) -> bool:
    return place is not None and place.repeats


def _in_one_step(
    module: Any, input: Tensor, place: Place | None, fused_rule: int | None = None
) -> Tensor | None:
    """The usual call, which the eager layer serves from the module's own state."""
    if is_dynamo_compiling() or _repeats(place) or not eager.layer.takes(input):
        return None
    observer, is_fused = module.activation_post_process, fused_rule is not None
    if not (is_fused or observers.is_known(observer)):
        return None
    rule = observers.rule_of(observer) if fused_rule is None else fused_rule
    numbers = observers.numbers_of(observer, rule, observers.channel_axis(module, input))
    output: Tensor | None = eager.layer.observed(
        input, vars(module), vars(observer), is_fused, numbers
    )
    if output is not None and place is not None:
        recomputation.pinned(module, place, module.scale, module.zero_point)
    return output


def forward(module: Any, input: Tensor) -> Tensor:
    """Of a `FakeQuantize`."""
    place = recomputation.locate(module, input)
    if (output := _in_one_step(module, input, place)) is not None:
        return output
    checks.check_input(input)
    axis = observers.channel_axis(module, input)
    observer = module.activation_post_process
    if routing.is_dry_run(input) or _repeats(place):
        pass
    elif not observers.is_known(observer):
        if is_dynamo_compiling() and not routing.is_exporting():
            if _remembered_switch(module) is not False:
                torch.compiler.disable(_run_own_observer_between_graphs)(module, input)
        elif read_observer_switch(module):
            _run_own_observer(module, input)
    elif input.numel() > 0 and not _skips_observer(module, input):
        _observe(module, input, axis, observers.rule_of(observer), module.observer_enabled)
    return _quantize(module, input, axis, place, module.scale, module.zero_point)


def fused_forward(module: Any, input: Tensor) -> Tensor:
    """Of a `FusedMovingAvgObsFakeQuantize`."""
    rule = options.FUSED_SYMMETRIC if module.is_symmetric_quant else options.FUSED_AFFINE
    place = recomputation.locate(module, input)
    if (output := _in_one_step(module, input, place, rule)) is not None:
        return output
    checks.check_input(input)
    axis = observers.channel_axis(module, input)
    # Frozen, it still derives its qparams. Torch.func and ONNX refuse the write to its buffers.
    if (routing.is_transformed() or compat.is_jit_tracing()) and _is_frozen(module):
        step = _step_of(module, axis, rule, module.fake_quant_enabled)
        scale, zero_point = observer_reference.fused_qparams(step.min_val, step.max_val, step)
        return _quantize(module, input, axis, place, scale, zero_point.int())
    if input.numel() > 0 and not (routing.is_dry_run(input) or _repeats(place)):
        _observe(module, input, axis, rule, module.fake_quant_enabled)
    return _quantize(module, input, axis, place, module.scale, module.zero_point)
