"""The forward passes of `FakeQuantize` and `FusedMovingAvgObsFakeQuantize`.

Each updates the observer and then quantizes the input. They are functions of a module, so that they
serve both our subclasses and the stock modules that `accelerate` has patched.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ops._core import compat, eager, routing
from torch_ops._core.sharding import unsharded
from torch_ops._ops.quant.static import checks, observer_reference, op, options
from torch_ops._torch_ao import channels, frozen, observer_step, observers, recomputation, switches
from torch_ops._torch_ao.recomputation import CallContext

if TYPE_CHECKING:
    from torch.ao.quantization import FakeQuantize, FusedMovingAvgObsFakeQuantize


def forward(module: FakeQuantize, input: Tensor) -> Tensor:
    """Runs the forward pass of a `FakeQuantize`."""
    context = recomputation.locate(module, input)
    if (output := _try_eager_layer(module, input, context)) is not None:
        return output
    checks.check_input(input)
    axis = channels.channel_axis(module, input)
    if (output := _try_constants(module, input, axis)) is not None:
        return output
    observer = module.activation_post_process
    if routing.is_dry_run(input) or _repeats(context):
        pass  # neither kind of call may change the observer
    elif not observers.is_known(observer):
        if is_dynamo_compiling() and not routing.is_exporting():
            if switches.cached_observer_switch(module) is not False:
                torch.compiler.disable(_call_observer_between_graphs)(module, input)
        elif switches.read_observer_switch(module):
            _call_observer(module, input)
    elif input.numel() > 0 and not _skips_observer(module, input):
        _observe(module, input, axis, observers.qparams_rule(observer), module.observer_enabled)
    return _quantize(module, input, axis, context, module.scale, module.zero_point)


def fused_forward(module: FusedMovingAvgObsFakeQuantize, input: Tensor) -> Tensor:
    """Runs the forward pass of a `FusedMovingAvgObsFakeQuantize`.

    As in torch, the qparams are derived from the range whenever fake quantization is enabled, even
    if the observer is frozen.
    """
    rule = options.FUSED_SYMMETRIC if module.is_symmetric_quant else options.FUSED_AFFINE
    context = recomputation.locate(module, input)
    if (output := _try_eager_layer(module, input, context, rule)) is not None:
        return output
    checks.check_input(input)
    axis = channels.channel_axis(module, input)
    if (output := _try_constants(module, input, axis, rule)) is not None:
        return output
    if (routing.is_transformed() or compat.is_jit_tracing()) and _is_frozen(module):
        # Torch.func refuses writes to buffers, so these qparams are used but not stored.
        return _quantize(module, input, axis, context, *_fused_qparams(module, axis, rule))
    if input.numel() > 0 and not (routing.is_dry_run(input) or _repeats(context)):
        _observe(module, input, axis, rule, module.fake_quant_enabled)
    return _quantize(module, input, axis, context, module.scale, module.zero_point)


def _try_eager_layer(
    module: FakeQuantize, input: Tensor, context: CallContext | None, fused_rule: int | None = None
) -> Tensor | None:
    """Observes and quantizes in one call of the C++ eager layer. Returns None if that declines."""
    if is_dynamo_compiling() or _repeats(context) or not eager.layer.takes(input):
        return None
    observer, is_fused = module.activation_post_process, fused_rule is not None
    if not (is_fused or observers.is_known(observer)):
        return None
    rule = observers.qparams_rule(observer) if fused_rule is None else fused_rule
    settings = observers.read_settings(observer, rule, channels.channel_axis(module, input))
    output: Tensor | None = eager.layer.observed(
        input, vars(module), vars(observer), is_fused, settings
    )
    if output is not None and context is not None:
        # This leaves a copy of the new state with the checkpoint, for the recomputation.
        recomputation.pinned(module, context, module.scale, module.zero_point)
    return output


def _try_constants(
    module: FakeQuantize, input: Tensor, axis: int | None, fused_rule: int | None = None
) -> Tensor | None:
    """Quantizes with constant qparams if a frozen module is being exported to ONNX."""
    if not routing.is_exporting_to_onnx():
        return None

    def qparams_of(real: FakeQuantize) -> options.QParams | None:
        if real.observer_enabled or not (fused_rule is None or _is_frozen(real)):
            return None
        scale, zero_point = real.scale, real.zero_point
        if fused_rule is not None:
            scale, zero_point = _fused_qparams(real, axis, fused_rule)
        return _qparams(real, axis, scale, zero_point, real.fake_quant_enabled)

    return frozen.quantize(module, input, qparams_of)


def _fused_qparams(module: FakeQuantize, axis: int | None, rule: int) -> tuple[Tensor, Tensor]:
    """Derives a fused module's scale and zero point from its range, and changes no buffer."""
    step = _make_step(module, axis, rule, module.fake_quant_enabled)
    scale, zero_point = observer_reference.fused_qparams(step.min_val, step.max_val, step)
    return scale, zero_point.int()


def _repeats(context: CallContext | None) -> bool:
    return context is not None and context.repeats


def _is_frozen(module: FakeQuantize) -> bool:
    return channels.is_sized(module.activation_post_process) and not module.observer_enabled


def _skips_observer(module: FakeQuantize, input: Tensor) -> bool:
    """Returns whether to leave out the observer kernel, because the observer is switched off.

    The kernel usually runs in any case, and reads the switch on the device. The host decides in two
    cases: a frozen observer must stay out of an exported graph, and a frozen per-channel observer
    that has never run must keep its empty buffers.
    """
    if channels.is_sized(module.activation_post_process) and not routing.is_exporting():
        return False
    may_be_on = switches.cached_observer_switch(module)
    if may_be_on is None:  # the switch cannot be read while a graph is compiled or captured
        may_be_on = torch.compiler.is_compiling() or (
            not routing.is_exporting() and routing.is_replayed(input)
        )
    return not (may_be_on or switches.read_observer_switch(module))


def _make_step(
    module: FakeQuantize, axis: int | None, rule: int, deriving: Tensor
) -> options.Observation:
    observer, qparams = module.activation_post_process, (module.scale, module.zero_point)
    return observers.make_step(observer, rule, axis, module.observer_enabled, deriving, *qparams)


def _observe(
    module: FakeQuantize, input: Tensor, axis: int | None, rule: int, deriving: Tensor
) -> None:
    """Updates a min/max observer with our kernel, and the qparams too if `deriving` is on."""
    observer = module.activation_post_process
    if axis is not None and observer.min_val.numel() == 0:
        channels.size_observer(observer, input, axis)
        if module.scale.numel() != input.shape[axis]:
            channels.resize_buffers(module, input.shape[axis], scale=1, zero_point=0)
    observer_step.observe(input, _make_step(module, axis, rule, deriving))


@routing.unwatched
def _call_observer(module: FakeQuantize, input: Tensor) -> None:
    """Updates an observer that the kernel does not know, by running the observer's own code."""
    module.activation_post_process(input.detach())
    buffers = module.scale, module.zero_point
    for buffer, values in zip(buffers, module.calculate_qparams(), strict=True):
        if buffer.shape != values.shape:
            buffer.resize_(values.shape)
        buffer.copy_(values)


def _call_observer_between_graphs(module: FakeQuantize, input: Tensor) -> None:
    """Calls the observer at a graph break, where a recomputation can be recognized and skipped."""
    if not _repeats(recomputation.locate(module, input)) and switches.read_observer_switch(module):
        _call_observer(module, input)


def _quantize(
    module: FakeQuantize,
    input: Tensor,
    axis: int | None,
    context: CallContext | None,
    current_scale: Tensor,
    current_zero_point: Tensor,
) -> Tensor:
    """Quantizes with the current qparams, or in a recomputation with those of the original call."""
    observer = module.activation_post_process
    scale, zero_point, enabled = recomputation.pinned(
        module, context, unsharded(current_scale), unsharded(current_zero_point)
    )
    if axis is not None and scale.numel() == 1:
        was_sized_later = current_scale.numel() > 1
        if was_sized_later or not channels.is_sized(observer):
            axis = None  # nothing had been observed, so the initial qparams apply to every channel
    return op.fake_quantize(input, _qparams(module, axis, scale, zero_point, enabled))


def _qparams(
    module: FakeQuantize, axis: int | None, scale: Tensor, zero_point: Tensor, enabled: Tensor
) -> options.QParams:
    observer = module.activation_post_process
    if axis is None:
        checks.check_one_element("scale", scale)
        checks.check_one_element("zero_point", zero_point)
    rounding = checks.torch_rounding(zero_point, axis)
    bounds = observer.quant_min, observer.quant_max
    return options.QParams(scale, zero_point, 0.0, 0.0, axis, *bounds, None, rounding, enabled)
