"""A fake quantizer that trains its scale and zero point by learned step size quantization (LSQ)."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.ao.quantization import FakeQuantizeBase, MinMaxObserver
from torch.nn import Parameter
from torch.nn.utils import parametrize

from torch_ops._core import compat, fx, routing
from torch_ops._core.checks import check_shape, is_integer, reject, reject_type
from torch_ops._ops.quant.static import checks, op
from torch_ops._ops.quant.static.options import QParams
from torch_ops._ops.quant.static.reference import movement
from torch_ops._torch_ao import channels, frozen, observer_step, observers, recomputation
from torch_ops._torch_ao.parametrized import assign_parametrized
from torch_ops._torch_ao.switches import CachesSwitch

_OP = "nn.LearnableFakeQuantize"
_SMALLEST_SCALE = torch.finfo(torch.float32).eps
_PER_CHANNEL_SCHEMES = (torch.per_channel_affine, torch.per_channel_symmetric)


def _is_uncalibrated(scale: Tensor, lowest_seen: Tensor | None) -> bool:
    """Returns whether a loaded scale comes from an observer that has not seen any batch."""
    if lowest_seen is None or scale.is_meta:
        return False
    return bool(lowest_seen.isposinf().all() and (scale == 1).all())


def _version_of(switch: Tensor) -> int:
    """Returns the version counter, or 0 for a tensor made in inference mode, which has none."""
    return 0 if switch.is_inference() else compat.version_of(switch)


def _is_deferred(input: Tensor) -> bool:
    """Returns whether this call's writes are only recorded in a graph, and may never be run.

    `torch.jit.trace` runs them as it records, and torch.compile runs its graph straight away.
    """
    return routing.is_replayed(input) and not compat.is_jit_tracing()


class LearnableFakeQuantize(FakeQuantizeBase, CachesSwitch):
    """Rounds its input to an integer grid whose scale and zero point are trainable parameters.

    The observer sees only the first batch, from which it initializes `scale` and `zero_point`.
    After that an optimizer trains them. Each call computes

        code = clamp(round(x / scale) + round(zero_point), quant_min, quant_max)
        y = (code - round(zero_point)) * scale

    The gradients are those of learned step size quantization (LSQ):

                        not clamped       clamped
        dy/dx           1                 0
        dy/dscale       (y - x) / scale   code - zero_point
        dy/dzero_point  0                 -scale

    Args:
        observer: A torch.ao observer class, or the result of its `with_args`. It determines the
            quantized dtype, the scheme and the channel axis. Under a symmetric scheme the zero
            point is a buffer, and is not trained.
        quant_min: The lowest code. The default is the observer's.
        quant_max: The highest code. Give both `quant_min` and `quant_max`, or neither.
        channel_len: The number of channels, for a per-channel scheme. Without it, the first batch
            resizes the parameters.
        use_grad_scaling: Whether to divide the gradients of `scale` and `zero_point` by
            `sqrt(quant_max * n)`, where n is the number of elements that share a scale.
        observer_kwargs: Further arguments of `observer`, such as `dtype`, `qscheme` and `ch_axis`.

    Shape:
        The input has any shape, and the output has the input's shape and dtype. `scale` and
        `zero_point` have shape (1,), or (input.shape[ch_axis],) under a per-channel scheme.

    Example:
        >>> import torch, torch_ops
        >>> quantizer = torch_ops.nn.LearnableFakeQuantize(
        ...     quant_min=0, quant_max=8, use_grad_scaling=False
        ... )
        >>> output = quantizer(torch.tensor([-1.0, 0.375, 3.0]))
        >>> output.tolist(), quantizer.scale.item()
        ([-1.0, 0.5, 3.0], 0.5)
        >>> output.sum().backward()
        >>> quantizer.scale.grad.item()  # (0.5 - 0.375) / 0.5
        0.25
    """

    scale: Tensor
    zero_point: Tensor
    needs_initializing: Tensor
    _switch_name = "needs_initializing"

    def __init__(
        self,
        observer: Callable[..., torch.nn.Module] = MinMaxObserver,
        quant_min: int | None = None,
        quant_max: int | None = None,
        *,
        channel_len: int | None = None,
        use_grad_scaling: bool = True,
        **observer_kwargs: object,
    ) -> None:
        super().__init__()
        if (quant_min is None) != (quant_max is None):
            raise ValueError(f"torch_ops.{_OP}: quant_min and quant_max must be given together")
        if quant_min is not None and quant_max is not None:
            for name, bound in (("quant_min", quant_min), ("quant_max", quant_max)):
                if not is_integer(bound):
                    reject_type(_OP, name, "an integer or None", bound)
            if quant_min >= quant_max:
                raise ValueError(
                    f"torch_ops.{_OP}: quant_min ({quant_min}) must be below "
                    f"quant_max ({quant_max})"
                )
            observer_kwargs.update(quant_min=int(quant_min), quant_max=int(quant_max))
        instance: Any = observer(**observer_kwargs)
        self.activation_post_process = instance
        self.dtype, self.qscheme = instance.dtype, instance.qscheme
        self.quant_min, self.quant_max = instance.quant_min, instance.quant_max
        self.ch_axis = getattr(instance, "ch_axis", -1)
        self.is_per_channel = self.qscheme in _PER_CHANNEL_SCHEMES
        self.channel_len, self.use_grad_scaling = channel_len, use_grad_scaling
        self._check_arguments(channel_len)

        size = int(channel_len or 1)
        self.scale = Parameter(torch.ones(size))
        if self.qscheme in observers.SYMMETRIC_SCHEMES:
            self.register_buffer("zero_point", torch.zeros(size))
        else:
            self.zero_point = Parameter(torch.zeros(size))
        # The kernel reads this switch on the device, so that a captured graph initializes only on
        # its first replay. The attribute is the switch's cached value. It turns False once the
        # module's own buffer has really been cleared, and later calls then skip the observer.
        self.register_buffer("needs_initializing", torch.ones(1, dtype=torch.uint8))
        self._may_need_initializing = True

    def _check_arguments(self, channel_len: int | None) -> None:
        problem, limits = None, torch.iinfo(self.dtype)
        if self.qscheme == torch.per_channel_affine_float_qparams:
            problem = f"qscheme {self.qscheme} has no integer zero point, which LSQ needs"
        elif self.quant_min < limits.min or self.quant_max > limits.max:
            problem = f"range [{self.quant_min}, {self.quant_max}] does not fit dtype {self.dtype}"
        elif channel_len is not None and not self.is_per_channel:
            problem = f"channel_len needs a per-channel qscheme, got {self.qscheme}"
        elif channel_len is not None and not (is_integer(channel_len) and channel_len > 0):
            problem = f"channel_len must be a positive integer, got {channel_len!r}"
        if problem:
            raise ValueError(f"torch_ops.{_OP}: {problem}")

    def forward(self, X: Tensor) -> Tensor:
        if fx.has_proxy(X):
            recorded: Tensor | None = fx.record_module(self, X)
            if recorded is None:
                reject(_OP, "torch.fx can trace it only inside another module")
            return recorded
        checks.check_input(X)
        axis = channels.channel_axis(self, X)
        if X.numel() == 0:
            return X
        if routing.is_exporting_to_onnx():
            output = frozen.quantize(self, X, lambda real: real._final_qparams(axis))
            if output is not None:
                return output
        if not routing.is_dry_run(X):
            if not self._is_surely_initialized(X):
                self._initialize(X, axis)
        elif axis is not None and self.scale.numel() != X.shape[axis]:
            # The parameters are not sized yet. If autograd recorded them here, it would go on
            # expecting gradients of their present shape.
            return X.clone()
        per_scale = X.numel() if axis is None else X.numel() // X.shape[axis]
        factor = (per_scale * max(self.quant_max, 1)) ** -0.5 if self.use_grad_scaling else 1.0
        scale, zero_point, context = self.scale, self.zero_point, recomputation.locate(self, X)
        bounds = self.quant_min, self.quant_max
        # An optimizer's step may have left the scale negative or the zero point out of range.
        if routing.runs_eagerly(X, scale):
            # Autograd may have saved the parameters, and does not notice a write through `.data`.
            scale.data.clamp_(min=_SMALLEST_SCALE)
            zero_point.data.clamp_(*bounds)
            enabled = recomputation.pinned(self, context, scale, zero_point).enabled
            if torch.is_grad_enabled():  # buffers may change before the backward pass reads them
                enabled = enabled.clone()
                zero_point = zero_point if zero_point.requires_grad else zero_point.clone()
        else:
            # A graph cannot write to parameters, so it clamps copies and adds a zero that carries
            # the gradient. The factor multiplies that zero: as an argument of the op, each new
            # value would cause a recompilation.
            state = recomputation.pinned(self, context, scale.detach(), zero_point.detach())
            scale = state.scale.clamp(min=_SMALLEST_SCALE) + movement(scale) * factor
            zero_point = state.zero_point.clamp(*bounds) + movement(zero_point) * factor
            enabled, factor = state.enabled.clone(), 1.0
        qparams = QParams(scale, zero_point, 0.0, 0.0, axis, *bounds, enabled=enabled)
        # Without a gradient factor the qparams get no gradients, and export records torch's own op.
        is_deployed = not self.training and routing.is_exporting()
        return op.fake_quantize(X, qparams, None if is_deployed else factor)

    def _final_qparams(self, axis: int | None) -> QParams | None:
        """Returns the qparams of the next call, or None if that call would calibrate them."""
        if self.needs_initializing and self.observer_enabled:
            return None
        (scale, zero_point), enabled = self.calculate_qparams(), self.fake_quant_enabled
        bounds = self.quant_min, self.quant_max
        return QParams(scale, zero_point, 0.0, 0.0, axis, *bounds, enabled=enabled)

    def _is_surely_initialized(self, input: Tensor) -> bool:
        """Returns True if the host knows that `needs_initializing` is off.

        False is always safe, because `_initialize` changes nothing unless that switch is on.
        """
        switch, own = self.needs_initializing, self._own_switch
        if torch.compiler.is_compiling():  # a graph cannot see whether the buffer was written
            is_known = compat.is_exporting() or switch is own.tensor or routing.is_transformed()
            return is_known and not self._may_need_initializing
        is_cached = switch is own.tensor and not self._may_need_initializing
        if is_cached and (own.version == _version_of(switch) or routing.is_replayed(input)):
            return True
        # Torch.func would refuse even the writes that change nothing, so here the switch is read.
        return compat.is_functorch_active() and not torch.func.debug_unwrap(switch).any()

    @routing.unwatched
    @torch.no_grad()
    def _initialize(self, input: Tensor, axis: int | None) -> None:
        """Sets the qparams from this batch, if `needs_initializing` and the observer are on."""
        observer = self.activation_post_process
        flag = self.needs_initializing * self.observer_enabled
        is_first = self._may_need_initializing and self._has_own_switch()
        if axis is not None:
            if is_first or (self.scale.numel() != input.shape[axis] and self.needs_initializing):
                self._resize(input.shape[axis], input)
            check_shape(checks.OP, "scale", self.scale, (input.shape[axis],))
        state = {"scale": self.scale.detach(), "zero_point": self.zero_point.detach()}
        if not (is_first or torch.compiler.is_compiling() or routing.is_transformed()):
            # The switch is most likely off, so that the values stay the same. Autograd may have
            # saved the parameters, and does not notice a write through `.data`.
            state = {name: tensor.data for name, tensor in state.items()}
        parametrized = [name for name in state if parametrize.is_parametrized(self, name)]
        state.update({name: state[name].clone() for name in parametrized})
        if observers.is_known(observer):
            if axis is not None:
                channels.size_observer(observer, input, axis)
            rule = observers.qparams_rule(observer)
            step = observers.make_step(observer, rule, axis, flag, flag, *state.values())
            observer_step.observe(input, step)
        elif flag:
            observer(input.detach().float())
            for tensor, values in zip(state.values(), observer.calculate_qparams(), strict=True):
                tensor.copy_(values)
        if parametrized and flag:
            for name in parametrized:
                assign_parametrized(_OP, self, name, state[name])
        self.needs_initializing.zero_()
        is_cleared = not (flag.is_meta or routing.is_fake(flag) or _is_deferred(input))
        if is_cleared and self._has_own_switch():
            self._may_need_initializing = False
            if not torch.compiler.is_compiling():
                self._own_switch.version = _version_of(self.needs_initializing)

    def _resize(self, size: int, input: Tensor | None = None) -> None:
        """Resizes the qparams. The Parameter objects are kept, as an optimizer may hold them."""
        if self.channel_len is not None or self.scale.numel() == size:
            return
        if torch.compiler.is_compiling() or (input is not None and routing.is_replayed(input)):
            reject(
                _OP, "a graph cannot resize parameters: pass channel_len, or run one batch first"
            )
        if parametrize.is_parametrized(self):
            reject(_OP, "a parametrized scale cannot be resized: pass channel_len")
        with torch.inference_mode(False):
            self.scale.data = self.scale.new_ones(size)
            self.zero_point.data = self.zero_point.new_zeros(size)

    def calculate_qparams(self, **_: object) -> tuple[Tensor, Tensor]:
        """Returns the scale and the zero point that `forward` uses, for torch.ao's `convert`."""
        zero_point = self.zero_point.detach().round().long().clamp(self.quant_min, self.quant_max)
        return self.scale.detach().clamp(min=_SMALLEST_SCALE).float(), zero_point

    def extra_repr(self) -> str:
        return (
            f"quant_min={self.quant_min}, quant_max={self.quant_max}, dtype={self.dtype}, "
            f"qscheme={self.qscheme}, ch_axis={self.ch_axis}, "
            f"use_grad_scaling={self.use_grad_scaling}"
        )

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, *args: object, **kwargs: object
    ) -> None:
        scale = state_dict.get(prefix + "scale")
        if self.is_per_channel and scale is not None:
            self._resize(scale.numel())
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if scale is not None and prefix + "needs_initializing" not in state_dict:
            # The state comes from another kind of quantizer. Training starts from its scale, unless
            # that quantizer had not seen a batch yet.
            lowest_seen = state_dict.get(prefix + "activation_post_process.min_val")
            self.needs_initializing.fill_(_is_uncalibrated(scale, lowest_seen))
        self._adopt_switch()
        if not self.needs_initializing.is_meta:
            self._may_need_initializing = bool(self.needs_initializing)
